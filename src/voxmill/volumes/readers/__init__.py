"""Users' files, opened read-only. A reader tells what its file states, and guesses nothing."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from voxmill.errors import UserError
from voxmill.volumes.readers.sections import stack_of
from voxmill.volumes.readers.stored import StoredArray

READERS = {
    **dict.fromkeys([".h5", ".hdf5", ".hdf"], "hdf5"),
    **dict.fromkeys([".tif", ".tiff", ".btf", ".tf8"], "tiff"),
    **dict.fromkeys([".png", ".jpg", ".jpeg"], "picture"),
    **dict.fromkeys([".mrc", ".rec", ".map", ".st"], "mrc"),
    **dict.fromkeys([".nii", ".nii.gz"], "nifti"),
    ".npy": "npy",
    ".zarr": "zarr",
}
_ZARR_METADATA = ("zarr.json", ".zgroup", ".zarray")


@dataclass(frozen=True)
class ArrayLocation:
    """An array in one file, or the same array in several files that are its sections along the axis `stacked`."""

    files: tuple[Path, ...]
    array: str = ""
    stacked: str = ""
    as_ids: bool = False
    """Whether the entries of a colour palette stand for themselves, and not for their colours."""
    places: tuple[int, ...] = ()
    length: int = 0
    """If there are files for only some sections: the place of each, and the number of all. The others are 0."""

    @property
    def is_whole_stack(self) -> bool:
        return bool(self.stacked and not self.places)

    def __str__(self) -> str:
        return f"{self.files[0]} to {self.files[-1].name}" if self.stacked else str(self.files[0])

    @contextmanager
    def open(self) -> Iterator[StoredArray]:
        if self.stacked:
            sections = [ArrayLocation((file,), self.array, as_ids=self.as_ids) for file in self.files]
            places = self.places or range(len(sections))
            yield stack_of(sections, self.stacked, places, self.length or len(sections))
            return
        (file,) = self.files
        reader = "zarr" if is_zarr(file) else READERS.get(extension(file))
        if reader is None:
            raise UserError(f"{file} is in no format that voxmill reads. Use one of: {', '.join(READERS)}.")
        if self.array and reader in ("picture", "mrc", "nifti", "npy"):
            raise UserError(f'{file} holds one array, without a name. Leave out "{self.array}".')
        module = importlib.import_module(f"{__name__}.{reader}")
        with getattr(module, "open_npy" if reader == "npy" else "open_array")(
            file, self.as_ids if reader == "picture" else self.array
        ) as stored:
            yield stored


def extension(path: Path) -> str:
    """Return the ending that names a file's format, in lower case.

    >>> extension(Path("case.1.NII.gz")), extension(Path("case.1.tif"))
    ('.nii.gz', '.tif')
    """
    return ".nii.gz" if path.name.lower().endswith(".nii.gz") else path.suffix.lower()


def is_zarr(path: Path) -> bool:
    return path.is_dir() and (path.suffix.lower() == ".zarr" or any((path / n).exists() for n in _ZARR_METADATA))
