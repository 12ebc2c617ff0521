"""Delivering results in place of earlier ones, without deleting the user's work.

voxmill deletes only what it wrote, and only if nobody has changed it since.

Each delivery has an inventory, which lists its files with their sizes and hashes. By that list, a plan notices a file
that was purged or cut short, and a later delivery tells its own files from the user's.

A result consists of *units*, which are deleted or kept whole: an image, an array, or a file outside those.
"""

import hashlib
import itertools
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from voxmill.errors import check_format
from voxmill.files import display_path, files_in, flush, flush_all, read_json, remove_atomically, write_json
from voxmill.io.completeness import DAMAGE_FLAG, METADATA_FILES, is_array, lost_files, scales_of

FORMAT = 1
# The folder that files are moved to if they may be the user's work.
KEPT = "kept"
# Programs leave these in any folder that they use. Nobody would miss them.
LITTER = {"__pycache__", ".DS_Store", "Thumbs.db", DAMAGE_FLAG}
# Chunks are compressed, so an edit all but always changes a chunk's size or these many bytes at one of its ends.
CHUNK_END = 4096
UNITS_NAMED = 3
log = logging.getLogger(__name__)

Inventory = dict[str, dict[str, list]]
"""The size and the hash of each file, by its unit and then by its path within that unit."""


def is_zarr_unit(folder: Path) -> bool:
    """Return whether a folder is an OME-Zarr image or a Zarr array, and so is deleted or kept whole."""
    return bool(scales_of(folder)) or is_array(folder)


@dataclass(frozen=True)
class Delivery:
    """What one job puts into a folder. Its inventory lies in that folder too, and so moves with it."""

    folder: Path
    name: str

    def is_whole(self, results: Iterable[Path]) -> bool:
        """Tell whether those results are there, with every file at the size that it was written with."""
        results = list(results)
        if not all(result.exists() for result in results):
            return False
        inventory = self._inventory()
        if not inventory or not results:
            return not any(map(self._is_seen_to_be_damaged, results))
        return all(_has_its_files(self.folder / unit, files) for unit, files in inventory["units"].items())

    def deliver(
        self,
        drafts: Mapping[Path, Path],
        is_unit: Callable[[Path], bool] = is_zarr_unit,
        retained: Collection[Path] = (),
    ) -> None:
        """Move each draft to its place, instead of the earlier delivery. `is_unit` says which folders are units.

        What the earlier delivery has at or below the paths `retained` stays, as a part of this one.
        """
        staying = self._units_within(retained)
        units: Inventory = {}
        for draft, place in drafts.items():
            flush_all(draft)
            for unit in _units(draft, is_unit):
                units[(place / unit.relative_to(draft)).relative_to(self.folder).as_posix()] = _describe(unit)
        self._clear(wanted=units, staying=staying)
        # The inventory comes first, so that after a crash it accounts for whatever has arrived.
        write_json(self._file, {"format": FORMAT, "units": staying | units})
        for draft, place in drafts.items():
            move_into(draft, place)

    def withdraw(self, retained: Collection[Path] = ()) -> None:
        """Remove the earlier delivery, which would otherwise pass for a result of the source that replaces its own.

        What it has at or below the paths `retained` stays.
        """
        self._withdraw_all_but(self._units_within(retained))

    def discard(self, paths: Collection[Path]) -> None:
        """Remove only what the delivery has at or below those paths."""
        leaving = self._units_within(paths)
        units: Inventory = self._inventory().get("units", {})
        self._withdraw_all_but({name: files for name, files in units.items() if name not in leaving})

    def intact_units(self) -> Callable[[Path], bool]:
        """Return a function that tells whether a path holds units of the delivery, all whole and as they were."""
        within: dict[Path, Inventory] = defaultdict(dict)
        for name, files in self._inventory().get("units", {}).items():
            for path in (Path(name), *Path(name).parents):
                within[self.folder / path][name] = files

        def is_intact(path: Path) -> bool:
            units = [(self.folder / name, files) for name, files in within[path].items()]
            return bool(units) and all(_has_its_files(*unit) and _is_unchanged(*unit) for unit in units)

        return is_intact

    def is_unchanged(self) -> bool:
        """Tell whether nothing in the delivery can be the user's work, as far as its inventory tells."""
        units: Inventory = self._inventory().get("units", {})
        return all(_is_unchanged(self.folder / unit, files) for unit, files in units.items())

    def _units_within(self, paths: Collection[Path]) -> Inventory:
        """Return the units of the earlier delivery that lie at or below those paths."""
        names = {path.relative_to(self.folder) for path in paths}
        units: Inventory = self._inventory().get("units", {}) if names else {}
        return {name: files for name, files in units.items() if names.intersection([Path(name), *Path(name).parents])}

    def _withdraw_all_but(self, staying: Inventory) -> None:
        self._clear(wanted={}, staying=staying)
        if staying:
            write_json(self._file, {"format": FORMAT, "units": staying})
        else:
            self._file.unlink(missing_ok=True)

    def _clear(self, wanted: Inventory, staying: Inventory) -> None:
        """Delete the units that are as they were written. Keep those that are not, and any others in the way."""
        earlier = {name: files for name, files in self._inventory().get("units", {}).items() if name not in staying}
        to_keep = []
        for name in earlier | wanted:
            unit = self.folder / name
            if not os.path.lexists(unit):
                continue
            if _is_unchanged(unit, earlier.get(name, {})):
                remove_atomically(unit)
            else:
                to_keep.append(unit)
        keep(self.folder, to_keep)
        for folder in sorted({parent for name in earlier for parent in Path(name).parents[:-1]}, reverse=True):
            with suppress(OSError):
                (self.folder / folder).rmdir()

    def _is_seen_to_be_damaged(self, result: Path) -> bool:
        """Tell whether a result without an inventory is damaged: one of voxmill 0.1, or one whose inventory is lost."""
        if result.is_file():
            return not result.stat().st_size
        is_zarr = any(part.endswith(".zarr") for part in Path(os.path.relpath(result, self.folder)).parts)
        return is_zarr and any(lost_files(result))

    def _inventory(self) -> dict[str, Any]:
        """Return the stored inventory, or an empty dict if there is none that can be trusted."""
        try:
            inventory = read_json(self._file)
        except (FileNotFoundError, ValueError):
            return {}
        check_format(inventory["format"], FORMAT, self._file)
        # Others may write to a shared folder, so no name is followed out of it.
        names = [Path(name) for name in inventory["units"]]
        return {} if any(name.is_absolute() or ".." in name.parts for name in names) else inventory

    @property
    def _file(self) -> Path:
        return self.folder / ".written" / f"{self.name}.json"


def keep(folder: Path, paths: list[Path]) -> None:
    """Move files or folders that may be the user's work out of the way, to `kept/` in a folder around them."""
    if not paths:
        return
    kept = _new_folder_in(folder / KEPT)
    names = [path.relative_to(folder) for path in paths]
    for path, name in zip(paths, names):
        (kept / name).parent.mkdir(parents=True, exist_ok=True)
        path.rename(kept / name)
    named = ", ".join(map(str, names[:UNITS_NAMED]))
    if len(names) > UNITS_NAMED:
        named += " and more"
    log.warning("%s may hold work of yours, so it was moved to %s and not deleted.", named, display_path(kept))


def _new_folder_in(parent: Path) -> Path:
    """Create the first of the folders 1, 2, … that is not there yet."""
    for number in itertools.count(1):
        with suppress(FileExistsError):
            (parent / str(number)).mkdir(parents=True)
            break
    return parent / str(number)


def move_into(draft: Path, place: Path) -> None:
    """Move a file or folder to its place. Where that is a folder already, its other entries stay."""
    if draft.is_dir() and place.is_dir():
        (place / DAMAGE_FLAG).unlink(missing_ok=True)
        for entry in sorted(draft.iterdir()):
            move_into(entry, place / entry.name)
        return
    place.parent.mkdir(parents=True, exist_ok=True)
    draft.replace(place)
    flush(place.parent)


def _units(draft: Path, is_unit: Callable[[Path], bool]) -> Iterator[Path]:
    """Yield the units at or below a draft."""
    if draft.is_file() or is_unit(draft):
        yield draft
    else:
        for entry in sorted(draft.iterdir()):
            yield from _units(entry, is_unit)


def _describe(unit: Path) -> dict[str, list]:
    """Return the size and the hash of each file of a unit, by its path within the unit."""
    return {file.relative_to(unit).as_posix(): _size_and_hash(file, unit) for file in files_in(unit)}


def _size_and_hash(file: Path, unit: Path) -> list:
    """Return a file's size and hash. Of a large chunk, only the two ends are hashed."""
    size = file.stat().st_size
    # Chunks are named by their numbers.
    is_chunk = file != unit and file.name.isdecimal()
    with file.open("rb") as opened:
        if is_chunk and size > 2 * CHUNK_END:
            content = hashlib.sha256(opened.read(CHUNK_END))
            opened.seek(-CHUNK_END, os.SEEK_END)
            content.update(opened.read())
        else:
            content = hashlib.file_digest(opened, "sha256")
    return [size, content.hexdigest()[:16]]


def _has_its_files(unit: Path, written: dict[str, list]) -> bool:
    """Tell whether a unit has all its files at their written sizes, and is not flagged as damaged."""
    nodes = {(unit / name).parent for name in written if Path(name).name in METADATA_FILES}
    if any((node / DAMAGE_FLAG).exists() for node in nodes):
        return False
    try:
        return all((unit / name).stat().st_size == size for name, (size, _) in written.items())
    except OSError:
        return False


def _is_unchanged(unit: Path, written: dict[str, list]) -> bool:
    """Tell whether nothing in a unit can be the user's work. A file that is absent or empty holds none."""
    for file in files_in(unit):
        name = file.relative_to(unit)
        if LITTER.intersection(name.parts):
            continue
        if file.is_symlink() or name.as_posix() not in written:
            return False
        if file.stat().st_size and _size_and_hash(file, unit) != written[name.as_posix()]:
            return False
    return True
