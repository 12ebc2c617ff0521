"""Opening users' files, read-only, with the reader for their format.

A reader tells what its file states, and guesses nothing. Files of one section each can be opened as one array.
"""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from voxmill.errors import UserError, current_interface, error_prefix, format_shape, mention
from voxmill.io.stored import StoredArray, open_npy, wrap_read_errors
from voxmill.volumes.box import Box
from voxmill.volumes.layout import MOST_COLOURS, Layout, name_axes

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
    """The place of each file in the stack, if there are files for only some sections. The others hold 0."""
    length: int = 0
    """The number of all sections, if there are files for only some."""

    @property
    def is_whole_stack(self) -> bool:
        """Whether the array is a stack with a file for every section."""
        return bool(self.stacked and not self.places)

    def __str__(self) -> str:
        first = current_interface().format_file(self.files[0])
        return f"{first} to {self.files[-1].name}" if self.stacked else first

    @contextmanager
    def open(self) -> Iterator[StoredArray]:
        """Open the array for reading, for as long as the context lasts."""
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
        with self._open_file(file, reader) as stored:
            yield stored

    def _open_file(self, file: Path, reader: str) -> AbstractContextManager[StoredArray]:
        """Open one file. A format's library is imported only when a file needs it, since each takes its time."""
        match reader:
            case "hdf5":
                from voxmill.io import hdf5

                return hdf5.open_array(file, self.array)
            case "tiff":
                from voxmill.io import tiff

                return tiff.open_array(file, self.array)
            case "zarr":
                from voxmill.io import zarr_reader

                return zarr_reader.open_array(file, self.array)
            case "picture":
                from voxmill.io import png_jpeg

                return png_jpeg.open_array(file, self.as_ids)
            case "mrc":
                from voxmill.io import mrc

                return mrc.open_array(file, self.array)
            case "nifti":
                from voxmill.io import nifti

                return nifti.open_array(file, self.array)
            case _:
                return open_npy(file, self.array)


def extension(path: Path) -> str:
    """Return the ending that names a file's format, in lower case.

    >>> extension(Path("case.1.NII.gz")), extension(Path("case.1.tif"))
    ('.nii.gz', '.tif')
    """
    return ".nii.gz" if path.name.lower().endswith(".nii.gz") else path.suffix.lower()


def is_zarr(path: Path) -> bool:
    """Return whether a path is a Zarr, by its extension or by its metadata."""
    return path.is_dir() and (path.suffix.lower() == ".zarr" or any((path / name).exists() for name in _ZARR_METADATA))


class _Stack:
    """Files of one section each as one array, with any channels last.

    Each section is decoded at its first use, into a temporary file rather than into memory.
    """

    def __init__(
        self, sections: dict[int, tuple["ArrayLocation", Layout]], shape: tuple[int, ...], dtype: np.dtype
    ) -> None:
        self.sections = sections
        self.shape = shape
        self.dtype = dtype
        self.waiting = set(sections)

    @cached_property
    def _values(self) -> np.ndarray:
        with tempfile.TemporaryFile() as file:
            return np.memmap(file, self.dtype, "w+", shape=self.shape)

    def __getitem__(self, index: Any) -> np.ndarray:
        wanted = np.atleast_1d(range(self.shape[0])[index[0]])
        for number in sorted(self.waiting.intersection(wanted)):
            section, layout = self.sections[number]
            target = np.atleast_3d(self._values[number])
            with section.open() as stored, wrap_read_errors(section.files[0]):
                values = layout.read(stored.data, Box.of(layout.shape)).reshape(-1, *layout.shape)
            # Grey among colour is repeated, and the alpha of some among those without is dropped.
            target[...] = np.moveaxis(values[: target.shape[-1]], 0, -1)
            self.waiting.remove(number)
        return self._values[index]


def stack_of(sections: Sequence["ArrayLocation"], axis: str, places: Sequence[int], length: int) -> StoredArray:
    """Return a stack of that length along the axis, with the sections at those places."""
    layouts = []
    arrays = []
    dtypes = []
    parts = "frames" if axis == "t" else "sections"
    for section in sections:
        with section.open() as stored, error_prefix(section):
            if not is_flat(stored) and not _may_have_channels(stored):
                raise UserError(
                    f"its shape {format_shape(stored.data.shape)} is no single section. Name only sections."
                )
            layouts.append(Layout(name_axes(tuple(stored.data.shape), stored.axes, 2), tuple(stored.data.shape)))
            arrays.append(stored)
            dtypes.append(stored.data.dtype.newbyteorder("="))
        latest = f"{format_shape(layouts[-1].shape)} of {dtypes[-1]}"
        first = f"{format_shape(layouts[0].shape)} of {dtypes[0]}"
        if layouts[-1].shape != layouts[0].shape or (not section.as_ids and latest != first):
            raise UserError(
                f"{section} has {latest}, but {sections[0].files[0].name} has {first}. "
                f"Save all {parts} alike, or if they are separate images, give {mention('axes', 'yx')}."
            )

    counts = {layout.channels for layout in layouts}
    if len(counts) > 1 and not counts <= {1, 3, 4}:
        raise UserError(f"its {parts} have {' or '.join(map(str, sorted(counts)))} channels. Save them alike.")
    channels = min(counts - {1}, default=1)
    stored = arrays[0]
    dtype = np.result_type(*set(dtypes))
    if dtype.kind == "f" and all(section_dtype.kind != "f" for section_dtype in dtypes):
        raise UserError("some of its sections are uint64 and others signed, and no type holds both. Save them alike.")
    shape = (length, *layouts[0].shape, channels) if channels > 1 else (length, *layouts[0].shape)
    voxel_size = None
    if stored.voxel_size and len(stored.voxel_size) == 2:
        voxel_size = (np.nan, *stored.voxel_size) if axis == "z" else tuple(stored.voxel_size)
    return replace(
        stored,
        data=_Stack(dict(zip(places, zip(sections, layouts))), shape, dtype),
        axes=f"{axis}yxc" if channels > 1 else f"{axis}yx",
        voxel_size=voxel_size,
        offset=None,
        content=tuple(path for array in arrays for path in array.content),
        shares_file=False,
        decoded_whole=False,
        orientation=None,
    )


def is_flat(stored: StoredArray) -> bool:
    """Return whether an array is a single section: at most two of its axes, besides channels, are longer than 1."""
    axes = stored.axes or "?" * len(stored.data.shape)
    return sum(side > 1 and axis != "c" for axis, side in zip(axes, stored.data.shape)) <= 2


def _may_have_channels(stored: StoredArray) -> bool:
    return len(stored.data.shape) == 3 and min(stored.data.shape) <= MOST_COLOURS and "?" in (stored.axes or "?")
