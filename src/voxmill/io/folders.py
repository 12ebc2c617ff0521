"""Resolving a path as the user wrote it, which may be a folder or a pattern, to the files that it stands for."""

import glob
import itertools
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from voxmill.errors import UserError, suggest
from voxmill.io.formats import BY_ENDING, extension, format_of, is_store
from voxmill.io.readers import ArrayLocation

MOST_FILES = 100_000
# Besides hidden files, these are left by viewers, operating systems, archivers and file servers.
_LITTER = ("zarr.json", "__MACOSX", "@eaDir", "$RECYCLE.BIN")
# Such files often lie among images without being any. They count only where there is nothing else.
_COMPANIONS = ("_seg.npy", "_flows.tif", ".mat", ".xml", ".ome", ".roi", ".zip", ".json", ".geojson", ".geojson.gz")
# The endings of images that voxmill cannot read.
_UNREAD_IMAGES = (
    *(".bif", ".dcm", ".dm3", ".dm4", ".dv", ".emd", ".gif", ".ics", ".img", ".jp2", ".jxl", ".lof", ".mgz", ".mha"),
    *(
        ".mhd",
        ".mrxs",
        ".nrrd",
        ".oib",
        ".oif",
        ".oir",
        ".pgm",
        ".ppm",
        ".scn",
        ".ser",
        ".stk",
        ".vsi",
        ".webp",
        ".zvi",
    ),
)


class Member(NamedTuple):
    """One image of a listing: a file, and the name of the array within it."""

    file: Path
    array: str

    def __str__(self) -> str:
        return str(self.file / self.array)


@dataclass(frozen=True)
class Listing:
    """The files that a path stands for, and the name of the array within each."""

    files: tuple[Path, ...]
    """The files, in natural order."""
    array: str
    many: bool
    """Whether a folder or a pattern named the files, even if there is only one."""
    passed_over: tuple[Path, ...] = ()
    """The files beside them that voxmill could read, but that seem to be no images."""
    arrays: tuple[str, ...] = ()
    """A name for each entry of `files` in place of `array`, if files hold several images. Those occur once for each."""
    name_ending: str = ""
    """What all files' stems end in, and what is no part of their items' names."""
    url: str = ""
    """The address of a remote store, whose metadata the only file mirrors."""

    @cached_property
    def members(self) -> list[Member]:
        """Each file with the name of its array."""
        return list(map(Member, self.files, self.arrays or itertools.repeat(self.array)))

    def only(self, numbers: Sequence[int]) -> "Listing":
        """Return the listing of only the members with those numbers."""
        arrays = tuple(self.arrays[number] for number in numbers) if self.arrays else ()
        return replace(self, files=tuple(self.files[number] for number in numbers), arrays=arrays)

    def location(self, number: int) -> ArrayLocation:
        """Return where one member's array is."""
        file, array = self.members[number]
        return ArrayLocation((file,), array)


def list_files(path: Path) -> Listing:
    """Return the files that a path of the form FILE, FILE/ARRAY, FOLDER, PATTERN or PATTERN/ARRAY stands for."""
    current = Path()
    for depth, part in enumerate(path.parts):
        rest = path.parts[depth + 1 :]
        entry = _entry(current, part)
        if entry is None and glob.has_magic(part):
            return _matching(current, (part, *rest))
        if entry is None:
            raise UserError(_absence(current / part, path))
        current = entry
        if current.is_file() or is_store(current):
            return Listing((current,), "/".join(rest), many=False)
    listing = _images(current.iterdir(), current, _COMPANIONS)
    if listing.files:
        return listing
    folders = sorted(entry.name for entry in current.iterdir() if entry.is_dir() and not _is_litter(entry.name))
    way_out = f"It reads {', '.join(BY_ENDING)}."
    if folders:
        way_out = f"Name one of its folders: {', '.join(folders[:8])}. For all of them, write {path / '*/*'}."
    raise UserError(f"{path} holds no file that voxmill reads. {way_out}")


def list_images(listing: Listing) -> Listing:
    """Return a listing with an entry for each image in its files: each position, scene, well or match of a pattern.

    Of a TIFF that is spread over several files, only one is kept, since each of them opens all of it.
    """
    members = []
    covered: set[Path] = set()
    may_be_spread = len(listing.files) > 1
    for file in listing.files:
        if file.resolve() in covered:
            continue
        file_format = format_of(file)
        arrays = [listing.array]
        # A file that cannot be read stays listed, and is refused when its turn comes.
        with suppress(UserError) if len(listing.files) > 1 else nullcontext():
            if file_format.holds == "several images":
                arrays = sorted(file_format.reader().find_images(file, listing.array), key=natural)
            if may_be_spread and file_format.name == "TIFF":
                for array in arrays:
                    with ArrayLocation((file,), array).open() as stored:
                        covered.update(part.resolve() for part in stored.content)
                may_be_spread = len(covered) > 1
        members += [Member(file, array) for array in arrays]
        if len(members) > MOST_FILES:
            raise UserError(f"{file} brings the images to more than {MOST_FILES:,}, which is the limit. Name fewer.")
    files, names = zip(*members)
    if len(set(files)) == len(files) and len(set(names)) == 1:
        is_one_set = len(files) == 1 < len(listing.files)
        return replace(listing, files=files, array=names[0], many=listing.many and not is_one_set)
    return replace(listing, files=files, arrays=names, many=True)


def expanded(path: str) -> Path:
    """Expand a leading `~` in a path, or a leading environment variable that names a folder."""
    variable = re.fullmatch(r"\$(?:(\w+)|\{(\w+)\})/(.*)", path)
    if not variable or Path(path.partition("/")[0]).exists():
        return Path(path).expanduser()
    name = variable[1] or variable[2]
    folder = os.environ.get(name)
    if not folder:
        raise UserError(f"the variable {name} is not set. Set it to the folder that holds {variable[3]}.")
    return Path(f"{folder}/{variable[3]}").expanduser()


def natural(text: str) -> list[str | int]:
    """Return the key that sorts text in natural order: numbers by their value, and letters whatever their case.

    >>> sorted(["z10", "Z2", "z1"], key=natural)
    ['z1', 'Z2', 'z10']
    """
    parts = re.split(r"([0-9]+)", unicodedata.normalize("NFC", text).casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def stem(file: Path) -> str:
    """Return a file's name without its extension, and without `.ome` before that."""
    name = file.name[: len(file.name) - len(extension(file))]
    return unicodedata.normalize("NFC", re.sub(r"\.ome$", "", name, flags=re.IGNORECASE))


def series_fault(files: Sequence[Path], part: str = "section") -> str | None:
    """Return a message on what keeps these files from being numbered sections, apart from gaps, or `None`."""
    names = [_name_parts(file) for file in files]
    for (file, name), (other, following) in itertools.pairwise(zip(files, names)):
        if name == following:
            return f"{file.name} and {other.name} are the same {part}. Give a pattern that matches only one kind."
        if name[::2] != following[::2]:
            return f"{file.name} and {other.name} are not numbered alike. Give a pattern that matches only the {part}s."
    varying = {numbers for numbers in zip(*(name[1::2] for name in names)) if len(set(numbers)) > 1}
    if len(varying) > 1:
        return (
            f"more than one number changes from {files[0].name} to {files[-1].name}, as with channels or tiles. "
            f"Give a pattern that leaves only the {part}'s."
        )
    return None


def skipped_section(files: Sequence[Path]) -> tuple[Path, Path] | None:
    """Return the first two files whose numbers are further apart than others are, if there are such."""
    gaps = [after - before for before, after in itertools.pairwise(section_numbers(files))]
    return next((pair for gap, pair in zip(gaps, itertools.pairwise(files)) if gap > min(gaps)), None)


def section_numbers(files: Sequence[Path]) -> list[int]:
    """Return the first number that changes from name to name, or else the last number in each name."""
    columns = [list(map(int, numbers)) for numbers in zip(*(_name_parts(file)[1::2] for file in files))]
    if not columns:
        return [0] * len(files)
    return next((numbers for numbers in columns if len(set(numbers)) > 1), columns[-1])


def _name_parts(file: Path) -> list[str | int]:
    """Split a path, without its extension, into text and numbers in turn."""
    return natural(str(file.with_name(stem(file))))


def _entry(folder: Path, name: str) -> Path | None:
    """Return a folder's entry of that name in any Unicode form, or `None`.

    macOS stores accents in another form than editors type them, and copies keep that.
    """
    forms = dict.fromkeys([name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))])
    return next((folder / form for form in forms if (folder / form).exists()), None)


def _matching(folder: Path, parts: Sequence[str]) -> Listing:
    """Return the files below a folder that match a pattern. Letters in an extension match in either case."""
    containers = (place for place, part in enumerate(parts) if extension(Path(part)) in BY_ENDING)
    # A folder may be named like a file, as those are that `voxmill predict` writes.
    last = len(parts) - 1 if extension(Path(parts[-1])) in BY_ENDING else next(containers, len(parts) - 1)
    *folders, name = parts[: last + 1]
    suffix = extension(Path(name))
    if suffix in BY_ENDING:
        either_case = re.sub("[A-Za-z]", lambda letter: f"[{letter[0].lower()}{letter[0].upper()}]", suffix)
        name = name[: -len(suffix)] + either_case
    matches = glob.iglob(str(Path(*folders, name)), root_dir=folder, recursive=True)  # noqa: PTH207
    listing = _images((folder / match for match in matches), folder, () if suffix in BY_ENDING else _COMPANIONS)
    if listing.files:
        return replace(listing, array="/".join(parts[last + 1 :]))
    way_out = f"For the files in folders, end it with /*. Relative paths start at {Path.cwd()}."
    raise UserError(f"{folder.joinpath(*parts)} matches no file that voxmill reads. {way_out}")


def _images(entries: Iterable[Path], folder: Path, companions: tuple[str, ...]) -> Listing:
    """Return the entries that voxmill can read, without litter, in natural order.

    Those that end like `companions` are passed over, unless there are no others. An image that voxmill cannot read is
    refused, unless it has been converted to one of the same name.
    """
    wanted = (
        entry
        for entry in entries
        if (extension(entry) in BY_ENDING or extension(entry) in _UNREAD_IMAGES)
        and not any(map(_is_litter, entry.relative_to(folder).parts))
    )
    files = list(itertools.islice(wanted, MOST_FILES + 1))
    if len(files) > MOST_FILES:
        raise UserError(f"{folder} holds more than {MOST_FILES:,} such files, which is the limit. Split them up.")
    files.sort(key=lambda file: (_name_parts(file), file))
    readable = [file for file in files if extension(file) in BY_ENDING]
    images = [file for file in readable if not file.name.lower().endswith(companions)] or readable
    converted = {file.with_name(stem(file)) for file in images}
    unread = [file for file in files if extension(file) in _UNREAD_IMAGES]
    if unread := [file for file in unread if file.with_name(stem(file)) not in converted]:
        pattern = f", or leave such files out with {images[0].with_name(f'*{extension(images[0])}')}" if images else ""
        raise UserError(
            f"{unread[0]} is an image in a format that voxmill does not read. Convert it to OME-TIFF{pattern}."
        )
    used = set(images)
    return Listing(tuple(images), "", many=True, passed_over=tuple(file for file in readable if file not in used))


def _is_litter(name: str) -> bool:
    return name in _LITTER or (name.startswith(".") and name != "..")


def _absence(file: Path, path: Path) -> str:
    """Return the message for a path whose part `file` does not exist, with a hint at the likely mistake."""
    if "\\" in file.name:
        return f"{path} does not exist. Write paths with /."
    if ":" in file.name and file.with_name(file.name.split(":")[0] or "_").exists():
        return f"{path} does not exist. Write {str(path).replace(':', '/', 1)}."
    hint = suggest(file.name, [other.name for other in file.parent.iterdir() if not _is_litter(other.name)])
    where = "Check the path." if file.is_absolute() else f"Relative paths start at {Path.cwd()}."
    return f"{file} does not exist. {hint if hint.startswith('Did') else where}"
