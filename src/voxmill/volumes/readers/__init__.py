"""Users' files, opened read-only. A reader tells what its file states, and guesses nothing."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from voxmill.errors import UserError, suggest
from voxmill.volumes.readers.stored import Stored

_READERS = {
    **dict.fromkeys([".h5", ".hdf5", ".hdf"], "hdf5"),
    **dict.fromkeys([".tif", ".tiff", ".btf"], "tiff"),
    ".zarr": "zarr",
}
_ZARR_METADATA = ("zarr.json", ".zgroup", ".zarray")


def locate(path: Path) -> tuple[Path, str]:
    """Split FILE/ARRAY into the file, or the Zarr store, and the array's name in it."""
    for file in [*reversed(path.parents), path]:
        if not file.exists():
            if "*" in file.name:
                raise UserError(f"{path} is a pattern. Name one file that holds the whole image or stack.")
            if ":" in file.name and file.with_name(file.name.split(":")[0] or "_").exists():
                raise UserError(f"{path} does not exist. Write {str(path).replace(':', '/', 1)}.")
            beside = [other.name for other in file.parent.iterdir() if not other.name.startswith(".")]
            hint = suggest(file.name, beside)
            where = "Check the path." if file.is_absolute() else f"Relative paths start at {Path.cwd()}."
            raise UserError(f"{file} does not exist. {hint if hint.startswith('Did') else where}")
        if file.is_file() or _is_zarr(file):
            return file, "/".join(path.relative_to(file).parts)
    raise UserError(f"{path} is a folder but no Zarr store. Name an HDF5 file, a TIFF file or a Zarr store.")


@contextmanager
def open_stored(file: Path, array: str) -> Iterator[Stored]:
    reader = "zarr" if _is_zarr(file) else _READERS.get(file.suffix.lower())
    if reader is None:
        raise UserError(f"{file} is in no format that voxmill reads. Use one of: {', '.join(_READERS)}.")
    with importlib.import_module(f"{__name__}.{reader}").open_array(file, array) as stored:
        yield stored


def _is_zarr(path: Path) -> bool:
    return path.is_dir() and (path.suffix.lower() == ".zarr" or any((path / n).exists() for n in _ZARR_METADATA))
