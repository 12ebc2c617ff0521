"""What the readers of all formats share, and the reader of NumPy's `.npy` files."""

import difflib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from voxmill.errors import UserError, format_shape
from voxmill.volumes.layout import MOST_COLOURS

BEST_DEFLATE = 1032
"""The highest ratio that the compression of PNG and gzip can reach."""


class Orientation(NamedTuple):
    """How a medical image lies in the scanner."""

    code: str
    """The directions that the stored axes point in, such as LPS."""
    affine: np.ndarray
    """The affine from the image's voxels, once they are brought to RAS, to the world."""


@dataclass(frozen=True)
class StoredArray:
    """An array as its file has it. Sizes and offsets are for its spatial axes, in their stored order.

    A size that it lacks among others is NaN, and `unit` is its own text: the config may yet overrule both.
    """

    data: Any
    name: str = ""
    axes: str | None = None
    voxel_size: tuple[float, ...] | None = None
    offset: tuple[float, ...] | None = None
    unit: str | None = None
    content: tuple[Path, ...] = ()
    """The files and folders that hold the array's values."""
    shares_file: bool = False
    """Whether other arrays may lie in the same file."""
    scale_of: Path | None = None
    """The OME-Zarr image that the array is a scale of. There, an offset is the first voxel's centre, not its corner."""
    decoded_whole: bool = False
    """Whether reading any part decodes all of it."""
    orientation: Orientation | None = None


@contextmanager
def wrap_read_errors(file: Path) -> Iterator[None]:
    """Blame the file for what a format's library raises; each has exceptions of its own."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        raise UserError(f"{file} cannot be read ({error}). Is it whole, and what its name says?") from None


def check_declared_size(file: Path, declared_bytes: int, best_compression: int) -> None:
    """Refuse a header that promises more than the file can hold, before anything is planned or decoded for it."""
    size = file.stat().st_size
    if declared_bytes > size * best_compression:
        raise ValueError(f"its header declares {declared_bytes:,} bytes of image, and the file has only {size:,}")


def choose(file: Path, arrays: Mapping[str, Any], wanted: str) -> str:
    """Return the name of the wanted array, or of the only one. Otherwise raise a `UserError` that lists the arrays."""
    if wanted in arrays:
        return wanted
    if not wanted and len(arrays) == 1:
        return next(iter(arrays))
    if not arrays:
        raise UserError(f"{file} holds no array. Name another file.")
    listed = ", ".join(
        f"{name} ({format_shape(array.shape)}, {array.dtype})" for name, array in list(arrays.items())[:12]
    )
    cause = f'has no array "{wanted}"' if wanted else "has several arrays"
    example = file / difflib.get_close_matches(wanted, arrays, n=1, cutoff=0)[0]
    raise UserError(f"{file} {cause}. It holds: {listed}. Write {example}{', say' if len(arrays) > 1 else ''}.")


def from_attributes(data: Any, name: str, attributes: Mapping[str, Any]) -> StoredArray:
    """Read the attributes of gunpowder, funlib, CREMI, ilastik and Fiji."""

    def first(*keys: str) -> list[Any]:
        values: list[Any] = next((np.ravel(attributes[key]).tolist() for key in keys if key in attributes), [])
        return [value.decode() if isinstance(value, bytes) else value for value in values]

    size = first("voxel_size", "resolution")
    units = {unit for unit in first("units", "unit") if unit}
    names = first("axis_names", "axes", "DIMENSION_LABELS")
    if tags := first("axistags"):
        names = [axis["key"] for axis in json.loads(tags[0])["axes"]]
    axes = "".join(names if len(names) == 1 else ["c" if "^" in axis else axis[:1] for axis in names]).lower()
    if not size:
        size_in_um = first("element_size_um")
        if size_in_um:
            size = _in_stored_order(size_in_um, axes if len(axes) == len(data.shape) else "", data.shape)
            units = {"um"}
    return StoredArray(
        data,
        name,
        axes if len(axes) == len(data.shape) else None,
        tuple(map(float, size)) or None,
        tuple(map(float, first("offset"))) or None,
        " and ".join(sorted(units)) or None,
    )


def _in_stored_order(zyx: list[float], axes: str, shape: tuple[int, ...]) -> list[float]:
    """Return the sizes of the array's spatial axes from Fiji's attribute, which always has z, y and x."""
    sizes = dict(zip("xyz", reversed(zyx)))
    if axes:
        return [sizes.get(axis, np.nan) for axis in axes if axis in "zyx"]
    has_colours = len(shape) > 2 and shape[-1] <= MOST_COLOURS
    spatial_axes = len(shape) - 1 if has_colours else len(shape)
    return zyx[-spatial_axes:]


@contextmanager
def open_npy(file: Path, array: str) -> Iterator[StoredArray]:
    """Open the array of a `.npy` file as a memory map."""
    with wrap_read_errors(file):
        data = np.load(file, mmap_mode="r", allow_pickle=False)
    yield StoredArray(data, content=(file,))
