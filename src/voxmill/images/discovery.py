"""Finding the files that make up each item of a dataset, and a video's table of tracks.

A folder of files is either one stack of sections or frames, or a collection of separate images. In a collection, the
names of the files tell which labels belong to which image.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

from voxmill.errors import UserError, error_prefix, format_value, mention
from voxmill.images.dataset_config import ImageDataset, SourceConfig
from voxmill.images.plan import LABELLING, Span, kind_of, setting_of
from voxmill.io.folders import Listing, expanded, list_files, section_numbers, series_fault, skipped_section, stem
from voxmill.io.readers import READERS, ArrayLocation, is_flat
from voxmill.pipeline.downloads import fetch
from voxmill.pipeline.hashing import HashCache
from voxmill.volumes.geometry import Geometry

# The Cell Tracking Challenge's names for its table of tracks, and for the start of its files of labels.
CTC_TRACKS = "man_track.txt"
CTC_LABELS = ("man_track", "man_seg")
Words = tuple[str | int, ...]
"""A name as its words and numbers, or a path as its parts."""
LARGEST_TABLE = 2**26
COLUMNS = "Each line has a track's id, its first frame, its last frame, and its parent or 0. There is no header."


def find_locations(
    name: str, dataset: ImageDataset, downloads: Path, hashes: HashCache, likely_axes: str | None = None
) -> tuple[dict[str, dict[str, ArrayLocation]], list[str]]:
    """Return where a dataset's arrays are, by item and role, and notes on what was assumed.

    A dataset that is no collection has a single item, whose name is empty.
    """
    listings = {}
    for role, source in dataset.sources().items():
        with error_prefix(key=f"datasets.{name}.{setting_of(role)}"):
            listings[role] = _list(source, downloads, hashes)
    is_video = "t" in (dataset.axes or likely_axes or "").lower()
    if "raw" in listings and listings["raw"].many:
        raw = listings["raw"] = _raw_without_other_roles(listings)
        if not dataset.axes and "labels" in listings and listings["labels"].files[0].with_name(CTC_TRACKS).exists():
            is_video = True
            likely_axes = "tyx"
        with error_prefix(key=f"datasets.{name}.raw"):
            are_sections = _are_sections(dataset, listings, likely_axes)
        in_folders = 1 < len({file.parent for file in raw.files}) <= len(raw.files) // 2
        if not are_sections:
            items, notes = _collection(name, listings, dataset.partial_role)
            if in_folders and not dataset.axes:
                notes.append(f"each file is read on its own. If each folder is a video, give {mention('axes', 'tyx')}.")
            return items, notes
        if in_folders:
            return _collection(name, listings, dataset.partial_role, "t" if is_video else "z")
    return {"": _stacks(name, listings, dataset.partial_role, "t" if is_video else "z")}, []


def _raw_without_other_roles(listings: dict[str, Listing]) -> Listing:
    """Return raw's listing without the files that have another role, unless none would be left.

    Masks often lie beside their images, where a pattern for the images matches them too.
    """
    raw = listings["raw"]
    others = {(file, listing.array) for role, listing in listings.items() if role != "raw" for file in listing.files}
    images = tuple(file for file in raw.files if (file, raw.array) not in others)
    return replace(raw, files=images or raw.files)


def _stacks(name: str, listings: dict[str, Listing], partial_role: str | None, axis: str) -> dict[str, ArrayLocation]:
    """Return the arrays of one item. Those of several files are stacked along that axis.

    The labels of `partial_role` may have files for only some sections.
    """
    origins = {}
    part = "frame" if axis == "t" else "section"
    sections = listings["raw"].files if "raw" in listings else ()
    for role, listing in listings.items():
        stacked = axis if len(listing.files) > 1 else ""
        origins[role] = ArrayLocation(listing.files, listing.array, stacked, as_ids=kind_of(role) in LABELLING)
        with error_prefix(key=f"datasets.{name}.{setting_of(role)}"):
            if stacked and (fault := series_fault(listing.files, part)):
                raise UserError(f"in {listing.files[0].parent}, {fault}")
            if role == partial_role and listing.many and len(listing.files) < len(sections):
                places = _places_among(listing.files, sections, part)
                origins[role] = replace(origins[role], stacked=axis, places=places, length=len(sections))
            elif stacked and (gap := skipped_section(listing.files)):
                way_out = "Put it back, or a copy of a neighbour."
                if kind_of(role) == "labels" and len(sections) == 1:
                    way_out = f"Save the labels as one stack, with 0 in the {part}s that lack any."
                elif kind_of(role) in LABELLING:
                    way_out = "Put it back."
                raise UserError(
                    f"in {gap[0].parent}, a {part} is missing between {gap[0].name} and {gap[1].name}. "
                    f"{way_out}{_if_partial(role, f'{part}s')}"
                )
    _check_in_step(name, origins)
    return origins


def _places_among(labels: Sequence[Path], sections: Sequence[Path], part: str) -> tuple[int, ...]:
    """Return the place of each file of labels among raw's sections: that of the section with its number."""
    places = {number: place for place, number in enumerate(section_numbers(sections))}
    for file, number in zip(labels, section_numbers(labels)):
        if number not in places:
            raise UserError(
                f"no {part} from {sections[0]} to {sections[-1].name} has the number of {file}. "
                f"Give each file of labels the number of its {part}."
            )
    return tuple(places[number] for number in section_numbers(labels))


def _if_partial(role: str, parts: str) -> str:
    """Return the advice for labels of which files are missing."""
    if kind_of(role) != "labels":
        return ""
    value = "images" if parts == "images" else "sections"
    return f" If only some {parts} are annotated, write `{role.rpartition('.')[2]}: {{path: ..., annotated: {value}}}`."


def _check_in_step(name: str, origins: dict[str, ArrayLocation]) -> None:
    """Refuse a stack whose files are numbered otherwise than raw's.

    Labels of every second section would seem to fit if they were as many as the sections. Frames are never placed by
    an offset.
    """
    numbers_by_role = {role: section_numbers(origin.files) for role, origin in origins.items() if origin.is_whole_stack}
    for role, numbers in numbers_by_role.items():
        raw_numbers = numbers_by_role.get("raw", numbers)
        origin = origins[role]
        is_video = origin.stacked == "t"
        as_many = len(numbers) == len(raw_numbers)
        by_number = is_video and (not as_many or origin.files[0].name.startswith(CTC_LABELS))
        other_steps = (as_many or is_video) and numbers[1] - numbers[0] != raw_numbers[1] - raw_numbers[0]
        if other_steps or (by_number and numbers[0] != raw_numbers[0]):
            cause = "in other steps" if other_steps else "from another start"
            parts = "frames" if is_video else "sections"
            raise UserError(
                f"{origin} are numbered {cause} than "
                f"{origins['raw']}. Give patterns that match the same {parts}, or number them alike."
                f"{_if_partial(role, parts)}",
                key=f"datasets.{name}.{setting_of(role)}",
            )


def _list(source: SourceConfig, downloads: Path, hashes: HashCache) -> Listing:
    """Return the files of one source, after downloading it if it has a URL."""
    if source.url and source.sha256:
        return Listing((fetch(source.url, source.sha256, downloads, hashes),), source.array or "", many=False)
    listing = list_files(expanded(source.path or ""))
    return _one_of_each_set(replace(listing, array=source.array or listing.array))


def _one_of_each_set(listing: Listing) -> Listing:
    """Keep one file of each OME-TIFF that is spread over several, since each of those opens all of it."""
    if not listing.many or READERS.get(listing.files[0].suffix.lower()) != "tiff":
        return listing
    files: list[Path] = []
    covered: set[Path] = set()
    for file in listing.files:
        if file.resolve() not in covered:
            with ArrayLocation((file,), listing.array).open() as stored:
                if not files and len(stored.content) == 1:
                    return listing
                covered.update(part.resolve() for part in stored.content)
            files.append(file)
    return Listing(tuple(files), listing.array, many=len(files) > 1)


def _are_sections(dataset: ImageDataset, listings: dict[str, Listing], likely_axes: str | None) -> bool:
    """Return whether raw's files are the sections or frames of a stack, rather than separate images."""
    raw = listings["raw"]
    if dataset.axes and dataset.axes[0] in "ztZT" and len(raw.files) > 1:
        with ArrayLocation(raw.files[:1], raw.array).open() as first:
            if len(dataset.axes) == len(first.data.shape) + 1:
                return True
    all_are_many = all(listing.many for listing in listings.values())
    if len(raw.files) == 1:
        return not all_are_many
    shape = _shape(raw, 0)
    if not shape:
        return False
    if not all_are_many:
        return True
    if axes := dataset.axes or likely_axes:
        return bool(set(axes.lower()) & set("zt"))
    if len(dataset.voxel_size or ()) == 3:
        return True
    if any(_shape(raw, number) != shape for number in range(1, len(raw.files))):
        return False
    if dataset.voxel_size and (series_fault(raw.files) or skipped_section(raw.files)):
        return False
    raise UserError(
        f"{raw.files[0].parent} holds {len(raw.files)} images of one size. "
        f"Give {mention('axes', 'zyx')} if they are sections, {mention('axes', 'tyx')} if they are frames in time, "
        f"or {mention('axes', 'yx')} if they are separate images."
    )


def _shape(listing: Listing, number: int) -> list[int] | None:
    """Return the shape of the image in one of the files, without its channels, or `None` if it is a volume."""
    with ArrayLocation((listing.files[number],), listing.array).open() as stored:
        if not is_flat(stored):
            return None
        axes = stored.axes or "?" * len(stored.data.shape)
        return [side for axis, side in zip(axes, stored.data.shape) if axis != "c" and side > 1]


def _collection(
    name: str, listings: dict[str, Listing], partial_role: str | None, axis: str = ""
) -> tuple[dict[str, dict[str, ArrayLocation]], list[str]]:
    """Return the arrays of a collection by item and role, and notes on the files that are not used.

    Each file is an item. With an `axis`, each folder is an item, and its files are stacked along that axis.
    """
    with error_prefix(key=f"datasets.{name}.raw"):
        images = {item: files[0] for item, files in _by_item(listings["raw"], bool(axis)).items()}
    items: dict[str, dict[str, Listing]] = {item: {} for item in images}
    notes = []
    if axis == "z":
        notes.append(f"each of its {len(images)} folders is read as a volume of its own.")
    every_image = dict(images)
    # Images without labels are left out first, so that they need no mask or further array either.
    for role, listing in sorted(listings.items(), key=lambda pair: pair[0] != partial_role):
        with error_prefix(key=f"datasets.{name}.{setting_of(role)}"):
            groups = _by_item(listing, bool(axis))
            paired = pair(every_image, {item: files[0] for item, files in groups.items()})
            unpaired = [file for item, file in images.items() if item not in paired]
            if unpaired and role == partial_role and paired:
                notes.append(f"{len(unpaired)} images have no labels and are not used, such as {unpaired[0]}.")
                images = {item: file for item, file in images.items() if item in paired}
            elif unpaired:
                more = f" and {len(unpaired) - 1} more" if len(unpaired) > 1 else ""
                raise UserError(
                    f"it has no file for {unpaired[0]}{more}; its own are named like {listing.files[0].name}. "
                    "Add what is missing, or give `raw` a pattern that leaves such images out."
                    f"{_if_partial(role, 'images') if paired else ''}"
                )
        unused = {files[0]: files for files in groups.values()}
        for item, first in paired.items():
            items[item][role] = replace(listing, files=unused.pop(first))
        if unused:
            count = sum(map(len, unused.values()))
            notes.append(f"{count} files of {role} have no image and are not used, such as {min(unused)}.")
    in_order = {item: {role: items[item][role] for role in listings} for item in images}
    return {item: _stacks(name, by_role, partial_role, axis) for item, by_role in in_order.items()}, notes


def _by_item(listing: Listing, in_folders: bool) -> dict[str, tuple[Path, ...]]:
    """Return the files of each item: a single file, or with `in_folders` all those of a folder."""
    folders = defaultdict(list)
    for file in listing.files:
        folders[file.parent].append(file)
    if not in_folders or len(folders) == 1:
        return {item: (file,) for item, file in item_names(listing.files).items()}
    if lone := [folder for folder, files in folders.items() if len(files) == 1]:
        raise UserError(f"each folder is read as one stack, but {lone[0]} has a single image. Leave it out.")
    # Files of one name are told apart by their folders.
    names = item_names([folder / "frames" for folder in folders])
    return {item: tuple(folders[file.parent]) for item, file in names.items()}


def item_names(files: Sequence[Path]) -> dict[str, Path]:
    """Return the files by the names of their items: their stems, after the names of any folders that tell them apart.

    >>> list(item_names([Path("a/1/image.tif"), Path("a/2/image.tif")])), list(item_names([Path("a/b.ome.tif")]))
    (['1', '2'], ['b'])
    """
    parts = _without_common([(*file.parent.parts, stem(file)) for file in files], [0, -1], lambda part: True)
    stems_suffice = len({stem(file).casefold() for file in files}) == len(files)
    names: dict[str, Path] = {}
    for file, telling_parts in zip(files, parts):
        # Zarr keeps such names for itself.
        name = re.sub(r"^__|^zarr\.json$|\\", "-", stem(file) if stems_suffice else "_".join(map(str, telling_parts)))
        if other := names.get(name):
            raise UserError(f"{other} and {file} have the same name. Give a pattern that matches only one of them.")
        names[name] = file
    return names


def pair(images: dict[str, Path], others: dict[str, Path]) -> dict[str, Path]:
    """Return the other file of each image that has one, by the strictest rule that pairs any.

    A looser rule must not find a mask for an image that lacks its own.

    >>> pair({"t01": Path("a"), "t02": Path("b")}, {"mask_2": Path("d"), "mask_1": Path("c")})
    {'t01': PosixPath('c'), 't02': PosixPath('d')}
    """
    if len(images) == len(others) == 1:
        return dict(zip(images, others.values()))
    paired: dict[str, Path] = {}
    for image_keys, other_keys in _rules(list(images), list(others)):
        files = dict(zip(other_keys, others.values()))
        if len(set(image_keys)) == len(images) and len(files) == len(others):
            paired = paired or {name: files[key] for name, key in zip(images, image_keys) if key in files}
    return paired


def _rules(images: list[str], others: list[str]) -> Iterator[tuple[Sequence, Sequence]]:
    """Yield the keys by which images and other files may be paired, from the strictest rule to the loosest.

    No rule passes over a number in a name, except that of a channel.
    """
    yield images, others
    image_words = list(map(_words, images))
    other_words = list(map(_words, others))
    yield image_words, other_words
    for ends in ([-1], [0], [0, -1]):
        yield image_words, _without_common(other_words, ends, _is_word)
    yield _without_common(image_words, [0, -1], _is_word), _without_common(other_words, [0, -1], _is_word)


def _words(name: str) -> Words:
    """Split a name into words and numbers. A channel's number at the end stays a part of its word.

    >>> _words("Plate07_ch2")
    ('plate', 7, 'ch2')
    """
    words = re.findall(r"(?<![^\W\d_])(?:channel|ch)\d(?!\d)$|\d+|[^\W\d_]+", name.casefold())
    return tuple(int(word) if word.isdecimal() else word for word in words)


def _is_word(part: str | int) -> bool:
    return isinstance(part, str)


def _without_common(names: list[Words], ends: Sequence[int], may_go: Callable[[str | int], bool]) -> list[Words]:
    """Strip the parts that all names have in common at those ends (0 or −1), as long as `may_go` allows it."""
    for end in ends:
        while min(map(len, names)) > 1 and len({name[end] for name in names}) == 1 and may_go(names[0][end]):
            names = [name[:-1] if end else name[1:] for name in names]
    return names


def find_lineage(dataset: ImageDataset, labels: ArrayLocation | None, geometry: Geometry, alone: bool) -> Path | None:
    """Return the file that says which track of a video is whose parent, if there is one.

    `alone` is false for an item of a collection.
    """
    if dataset.lineage:
        if "t" not in geometry.axes:
            raise UserError(f"these data have no time. Remove it, or give {mention('axes', 'tyx')}.")
        if not alone:
            raise UserError(f"one table cannot serve several videos. Put a {CTC_TRACKS} beside the labels of each.")
        return expanded(dataset.lineage)
    if labels and labels.stacked == "t" and not (dataset.labels and dataset.labels.connected):
        beside = labels.files[0].with_name(CTC_TRACKS)
        return beside if beside.exists() else None
    return None


def read_lineage(file: Path) -> dict[int, Span]:
    """Return each track's first frame, last frame and parent, from a table like the Cell Tracking Challenge's."""
    if not file.is_file():
        raise UserError(f"{file} is no file. Relative paths start at {Path.cwd()}.")
    if file.stat().st_size > LARGEST_TABLE:
        raise UserError(f"{file} is larger than {LARGEST_TABLE // 2**20} MiB, which is the limit. Split the video.")
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{file} is no text in UTF-8. Name the table of tracks, saved as that.") from None
    tracks: dict[int, Span] = {}
    for number, line in enumerate(text.splitlines(), start=1):
        cells = [_whole(cell) for cell in re.findall(r'[^\s,;"]+', line)]
        if not cells:
            continue
        if len(cells) != 4 or min(cells) < 0:
            raise UserError(f"{file}, line {number}: {format_value(line)} is not four whole numbers. {COLUMNS}")
        track, first, last, parent = cells
        if track in tracks:
            raise UserError(f"{file}, line {number}: track {track} occurs twice. {COLUMNS}")
        if not track:
            raise UserError(f"{file}, line {number}: track {track} is the background. {COLUMNS}")
        if first > last:
            raise UserError(f"{file}, line {number}: track {track} ends before it begins. {COLUMNS}")
        tracks[track] = Span(first, last, parent)
    if not tracks:
        raise UserError(f"{file} is empty. {COLUMNS}")
    for track, (first, _, parent) in tracks.items():
        if parent and (parent not in tracks or tracks[parent].last >= first):
            cause = "has not ended when it begins" if parent in tracks else "has no line"
            raise UserError(f"{file}: the parent {parent} of track {track} {cause}. {COLUMNS}")
    return tracks


def _whole(cell: str) -> int:
    """Return the whole number in a cell, or −1 if it holds none. NumPy writes whole numbers with an exponent.

    >>> _whole("1.200000000000000000e+01"), _whole("1.5")
    (12, -1)
    """
    number = Decimal(cell) if re.fullmatch(r"[0-9]{1,20}(\.[0-9]{0,20})?([eE]\+?[0-9]{1,2})?", cell) else Decimal(-1)
    return int(number) if number == int(number) else -1
