"""Which files make up each item of a dataset. A folder is one stack of sections, or a collection of images."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from voxmill.config.images.datasets import ImageDataset, SourceConfig
from voxmill.errors import UserError, error_prefix
from voxmill.planning.downloads import fetch
from voxmill.planning.identity import HashCache
from voxmill.planning.images.pairing import item_names, pair
from voxmill.planning.images.plan import LABELLING, kind_of, setting_of
from voxmill.volumes.readers import READERS, ArrayLocation
from voxmill.volumes.readers.listing import (
    Listing,
    expanded,
    list_files,
    section_numbers,
    series_fault,
    skipped_section,
)
from voxmill.volumes.readers.sections import is_flat

CTC_TRACKS, CTC_LABELS = "man_track.txt", ("man_track", "man_seg")


def find_locations(
    name: str, dataset: ImageDataset, downloads: Path, hashes: HashCache, likely_axes: str | None = None
) -> tuple[dict[str, dict[str, ArrayLocation]], list[str]]:
    """By item and role, with notes. The only item of a dataset that is no collection has no name."""
    listings = {}
    for role, source in dataset.sources().items():
        with error_prefix(f"datasets.{name}.{setting_of(role)}"):
            listings[role] = _list(source, downloads, hashes)
    is_video = "t" in (dataset.axes or likely_axes or "").lower()
    if "raw" in listings and listings["raw"].many:
        # Masks often lie beside their images, where a pattern for those matches them too.
        others = {(file, found.array) for role, found in listings.items() if role != "raw" for file in found.files}
        own = tuple(file for file in listings["raw"].files if (file, listings["raw"].array) not in others)
        listings["raw"] = replace(listings["raw"], files=own or listings["raw"].files)
        if not dataset.axes and "labels" in listings and listings["labels"].files[0].with_name(CTC_TRACKS).exists():
            is_video, likely_axes = True, "tyx"
        with error_prefix(f"datasets.{name}.raw"):
            are_sections = _are_sections(dataset, listings, likely_axes)
        in_folders = 1 < len({file.parent for file in listings["raw"].files}) <= len(listings["raw"].files) // 2
        if not are_sections:
            items, notes = _collection(name, listings, dataset.partial_role)
            unsure = in_folders and not dataset.axes
            return items, notes + [
                "each file is read on its own. If each folder is a video, give `axes: tyx`."
            ] * unsure
        if in_folders:
            return _collection(name, listings, dataset.partial_role, "t" if is_video else "z")
    return {"": _stacks(name, listings, dataset.partial_role, "t" if is_video else "z")}, []


def _stacks(name: str, listings: dict[str, Listing], partial_role: str | None, axis: str) -> dict[str, ArrayLocation]:
    """Return the arrays of one item. Those of several files are stacked along that axis.

    The labels of `partial_role` may have files for only some sections.
    """
    origins, part = {}, "frame" if axis == "t" else "section"
    sections = listings["raw"].files if "raw" in listings else ()
    for role, found in listings.items():
        stacked = axis if len(found.files) > 1 else ""
        origins[role] = ArrayLocation(found.files, found.array, stacked, as_ids=kind_of(role) in LABELLING)
        with error_prefix(f"datasets.{name}.{setting_of(role)}"):
            if stacked and (fault := series_fault(found.files, part)):
                raise UserError(f"in {found.files[0].parent}, {fault}")
            if role == partial_role and found.many and len(found.files) < len(sections):
                places = _places_among(found.files, sections, part)
                origins[role] = replace(origins[role], stacked=axis, places=places, length=len(sections))
            elif stacked and (gap := skipped_section(found.files)):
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
    """As many labels as sections, but of every second one, would seem to fit. Frames are never placed by an offset."""
    numbers = {role: section_numbers(origin.files) for role, origin in origins.items() if origin.is_whole_stack}
    for role, own in numbers.items():
        raw, origin = numbers.get("raw", own), origins[role]
        is_video, as_many = origin.stacked == "t", len(own) == len(raw)
        by_number = is_video and (not as_many or origin.files[0].name.startswith(CTC_LABELS))
        other_steps = (as_many or is_video) and own[1] - own[0] != raw[1] - raw[0]
        if other_steps or (by_number and own[0] != raw[0]):
            cause, parts = (
                "in other steps" if other_steps else "from another start",
                "frames" if is_video else "sections",
            )
            raise UserError(
                f"datasets.{name}.{setting_of(role)}: {origin} are numbered {cause} than "
                f"{origins['raw']}. Give patterns that match the same {parts}, or number them alike."
                f"{_if_partial(role, parts)}"
            )


def _list(source: SourceConfig, downloads: Path, hashes: HashCache) -> Listing:
    if source.url and source.sha256:
        return Listing((fetch(source.url, source.sha256, downloads, hashes),), source.array or "", many=False)
    found = list_files(expanded(source.path or ""))
    return _one_of_each_set(replace(found, array=source.array or found.array))


def _one_of_each_set(found: Listing) -> Listing:
    """Each file of an OME-TIFF in several files opens all of it."""
    if not found.many or READERS.get(found.files[0].suffix.lower()) != "tiff":
        return found
    files: list[Path] = []
    covered: set[Path] = set()
    for file in found.files:
        if file.resolve() not in covered:
            with ArrayLocation((file,), found.array).open() as stored:
                if not files and len(stored.content) == 1:
                    return found
                covered.update(part.resolve() for part in stored.content)
            files.append(file)
    return Listing(tuple(files), found.array, many=len(files) > 1)


def _are_sections(dataset: ImageDataset, listings: dict[str, Listing], likely_axes: str | None) -> bool:
    raw = listings["raw"]
    if dataset.axes and dataset.axes[0] in "ztZT" and len(raw.files) > 1:
        with ArrayLocation(raw.files[:1], raw.array).open() as first:
            if len(dataset.axes) == len(first.data.shape) + 1:
                return True
    all_are_many = all(found.many for found in listings.values())
    if len(raw.files) == 1:
        return not all_are_many
    if not (shape := _shape(raw, 0)):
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
        f"{raw.files[0].parent} holds {len(raw.files)} images of one size. Give `axes: zyx` if they are sections, "
        "`axes: tyx` if they are frames in time, or `axes: yx` if they are separate images."
    )


def _shape(listing: Listing, number: int) -> list[int] | None:
    """Of that file's image, without its channels, or `None` if it is a volume."""
    with ArrayLocation((listing.files[number],), listing.array).open() as stored:
        axes = stored.axes or "?" * len(stored.data.shape)
        return [n for axis, n in zip(axes, stored.data.shape) if axis != "c" and n > 1] if is_flat(stored) else None


def _collection(
    name: str, listings: dict[str, Listing], partial_role: str | None, axis: str = ""
) -> tuple[dict[str, dict[str, ArrayLocation]], list[str]]:
    """Each file is an item. With an `axis`, each folder is, and its files lie along that."""
    with error_prefix(f"datasets.{name}.raw"):
        images = {item: files[0] for item, files in _by_item(listings["raw"], bool(axis)).items()}
    items: dict[str, dict[str, Listing]] = {item: {} for item in images}
    notes = [f"each of its {len(images)} folders is read as a volume of its own."] * (axis == "z")
    every_image = dict(images)
    # Images without labels are left out first, so that they need no mask or further array either.
    for role, found in sorted(listings.items(), key=lambda pair: pair[0] != partial_role):
        with error_prefix(f"datasets.{name}.{setting_of(role)}"):
            groups = _by_item(found, bool(axis))
            paired = pair(every_image, {item: files[0] for item, files in groups.items()})
            lonely = [file for item, file in images.items() if item not in paired]
            if lonely and role == partial_role and paired:
                notes.append(f"{len(lonely)} images have no labels and are not used, such as {lonely[0]}.")
                images = {item: file for item, file in images.items() if item in paired}
            elif lonely:
                more = f" and {len(lonely) - 1} more" if len(lonely) > 1 else ""
                raise UserError(
                    f"it has no file for {lonely[0]}{more}; its own are named like {found.files[0].name}. "
                    "Add what is missing, or give `raw` a pattern that leaves such images out."
                    f"{_if_partial(role, 'images') if paired else ''}"
                )
        unused = {files[0]: files for files in groups.values()}
        for item, first in paired.items():
            items[item][role] = replace(found, files=unused.pop(first))
        if unused:
            count = sum(map(len, unused.values()))
            notes.append(f"{count} files of {role} have no image and are not used, such as {min(unused)}.")
    in_order = {item: {role: items[item][role] for role in listings} for item in images}
    return {item: _stacks(name, own, partial_role, axis) for item, own in in_order.items()}, notes


def _by_item(found: Listing, in_folders: bool) -> dict[str, tuple[Path, ...]]:
    folders = defaultdict(list)
    for file in found.files:
        folders[file.parent].append(file)
    if not in_folders or len(folders) == 1:
        return {item: (file,) for item, file in item_names(found.files).items()}
    if lone := [folder for folder, files in folders.items() if len(files) == 1]:
        raise UserError(f"each folder is read as one stack, but {lone[0]} has a single image. Leave it out.")
    # Files of one name are told apart by their folders.
    names = item_names([folder / "frames" for folder in folders])
    return {item: tuple(folders[file.parent]) for item, file in names.items()}
