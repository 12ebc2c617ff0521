"""A path as the user wrote it, to the files that it stands for."""

import glob
import itertools
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from voxmill.errors import UserError, suggest
from voxmill.io.readers import READERS, extension, is_zarr

MOST_FILES = 100_000
# Besides hidden files, these are left by operating systems, archivers and file servers.
_LITTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
# Cellpose leaves these among the images.
_CELLPOSES = ("_seg.npy", "_flows.tif")


@dataclass(frozen=True)
class Listing:
    files: tuple[Path, ...]
    """In natural order."""
    array: str
    many: bool
    """Whether a folder or a pattern named them, even if it has only one."""


def list_files(path: Path) -> Listing:
    """For FILE, FILE/ARRAY, FOLDER, PATTERN or PATTERN/ARRAY."""
    found = Path()
    for depth, part in enumerate(path.parts):
        rest = path.parts[depth + 1 :]
        entry = _entry(found, part)
        if entry is None and glob.has_magic(part):
            return _matching(found, (part, *rest))
        if entry is None:
            raise UserError(_absence(found / part, path))
        found = entry
        if found.is_file() or is_zarr(found):
            return Listing((found,), "/".join(rest), many=False)
    if files := _images((entry for entry in found.iterdir() if not entry.name.endswith(_CELLPOSES)), found):
        return Listing(files, "", many=True)
    folders = sorted(entry.name for entry in found.iterdir() if entry.is_dir() and not _is_litter(entry.name))
    way_out = f"It reads {', '.join(READERS)}."
    if folders:
        way_out = f"Name one of its folders: {', '.join(folders[:8])}. For all of them, write {path / '*/*'}."
    raise UserError(f"{path} holds no file that voxmill reads. {way_out}")


def expanded(path: str) -> Path:
    """It may start with `~`, or with a variable that names a folder."""
    variable = re.fullmatch(r"\$(?:(\w+)|\{(\w+)\})/(.*)", path)
    if not variable or Path(path.partition("/")[0]).exists():
        return Path(path).expanduser()
    if not (folder := os.environ.get(name := variable[1] or variable[2])):
        raise UserError(f"the variable {name} is not set. Set it to the folder that holds {variable[3]}.")
    return Path(f"{folder}/{variable[3]}").expanduser()


def natural(text: str) -> list[str | int]:
    """
    >>> sorted(["z10", "Z2", "z1"], key=natural)
    ['z1', 'Z2', 'z10']
    """
    parts = re.split(r"([0-9]+)", unicodedata.normalize("NFC", text).casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def stem(file: Path) -> str:
    name = file.name[: len(file.name) - len(extension(file))]
    return unicodedata.normalize("NFC", re.sub(r"\.ome$", "", name, flags=re.IGNORECASE))


def series_fault(files: Sequence[Path], part: str = "section") -> str | None:
    """What keeps these from being numbered sections, apart from any gaps."""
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
    steps = [after - before for before, after in itertools.pairwise(section_numbers(files))]
    return next((pair for step, pair in zip(steps, itertools.pairwise(files)) if step > min(steps)), None)


def section_numbers(files: Sequence[Path]) -> list[int]:
    """Return the first number that changes from name to name, or else the last number in each name."""
    columns = [list(map(int, numbers)) for numbers in zip(*(_name_parts(file)[1::2] for file in files))]
    return next((numbers for numbers in columns if len(set(numbers)) > 1), columns[-1] if columns else [0] * len(files))


def _name_parts(file: Path) -> list[str | int]:
    """Text and numbers in turn, without the extension."""
    return natural(str(file.with_name(stem(file))))


def _entry(folder: Path, name: str) -> Path | None:
    """macOS stores accents in another form than editors type them, and copies keep that."""
    forms = dict.fromkeys([name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))])
    return next((folder / form for form in forms if (folder / form).exists()), None)


def _matching(folder: Path, parts: Sequence[str]) -> Listing:
    """Letters in an extension match in either case."""
    containers = (
        place for place, part in enumerate(parts) if READERS.get(Path(part).suffix.lower()) in ("hdf5", "zarr")
    )
    last = next(containers, len(parts) - 1)
    *folders, name = parts[: last + 1]
    if (suffix := extension(Path(name))) in READERS:
        name = name[: -len(suffix)] + re.sub("[A-Za-z]", lambda c: f"[{c[0].lower()}{c[0].upper()}]", suffix)
    matches = glob.iglob(str(Path(*folders, name)), root_dir=folder, recursive=True)  # noqa: PTH207
    if files := _images((folder / match for match in matches), folder):
        return Listing(files, "/".join(parts[last + 1 :]), many=True)
    way_out = f"For the files in folders, end it with /*. Relative paths start at {Path.cwd()}."
    raise UserError(f"{folder.joinpath(*parts)} matches no file that voxmill reads. {way_out}")


def _images(entries: Iterable[Path], folder: Path) -> tuple[Path, ...]:
    wanted = (e for e in entries if extension(e) in READERS and not any(map(_is_litter, e.relative_to(folder).parts)))
    files = list(itertools.islice(wanted, MOST_FILES + 1))
    if len(files) > MOST_FILES:
        raise UserError(f"{folder} holds more than {MOST_FILES:,} such files, which is the limit. Split them up.")
    return tuple(sorted(files, key=lambda file: (_name_parts(file), file)))


def _is_litter(name: str) -> bool:
    return name in _LITTER or (name.startswith(".") and name != "..")


def _absence(file: Path, path: Path) -> str:
    if "\\" in file.name:
        return f"{path} does not exist. Write paths with /."
    if ":" in file.name and file.with_name(file.name.split(":")[0] or "_").exists():
        return f"{path} does not exist. Write {str(path).replace(':', '/', 1)}."
    hint = suggest(file.name, [other.name for other in file.parent.iterdir() if not _is_litter(other.name)])
    where = "Check the path." if file.is_absolute() else f"Relative paths start at {Path.cwd()}."
    return f"{file} does not exist. {hint if hint.startswith('Did') else where}"
