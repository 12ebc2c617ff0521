"""What the readers of all formats share."""

import difflib
import glob
import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from voxmill.errors import UserError, format_shape
from voxmill.volumes.layout import MOST_COLOURS

BEST_DEFLATE = 1032
"""The highest ratio that the compression of PNG and gzip can reach."""
RGB = ("red", "green", "blue")
"""The names of a colour image's channels."""
MOST_LISTED = 12
Calibration = tuple[Mapping[str, float], str | None]
"""The voxel's size along those of z, y and x that a file gives it for, and its unit."""


class Request(NamedTuple):
    """What a reader is asked to open."""

    file: Path
    array: str = ""
    """The name of the array. Without one, the file's only array is meant."""
    as_ids: bool = False
    """Whether the entries of a colour palette stand for themselves, and not for their colours."""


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
    channel_names: tuple[str, ...] = ()
    """The name of each channel, which may be empty, if the file names any."""
    display_tag: int = 1
    """How viewers are asked to turn or mirror it, as TIFF and Exif number the ways. 1 is as it is stored."""
    reading: str = ""
    """How its values were got from the file's bytes, if there are several ways. It is part of its identity."""

    def calibrated(self, read: Callable[[], Calibration]) -> "StoredArray":
        """Return the array with the voxel size that a function reads from its file.

        Broken metadata make the size NaN. That stops only a dataset whose config gives none.
        """
        space = [axis for axis in self.axes or "" if axis not in "ct"]
        try:
            sizes, unit = read()
            voxel_size = tuple(float(sizes.get(axis, np.nan)) for axis in space)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            return replace(self, voxel_size=(np.nan,) * len(space))
        return replace(self, voxel_size=voxel_size, unit=unit) if sizes.keys() & set(space) else self


@contextmanager
def wrap_read_errors(file: Path) -> Iterator[None]:
    """Blame the file for what a format's library raises; each has exceptions of its own."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        raise UserError(
            f"{file} cannot be read ({error}). If the program that wrote it cannot open it either, copy it again. "
            "If it can, export it from there as OME-TIFF."
        ) from None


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
        f"{name} ({format_shape(array.shape or ())}, {array.dtype})"
        for name, array in list(arrays.items())[:MOST_LISTED]
    )
    cause = f'has no array "{wanted}"' if wanted else "has several arrays"
    # Among equally likely arrays the largest is suggested, so that it is never a thumbnail or a coarser scale.
    by_size = sorted(arrays, key=lambda name: -math.prod(arrays[name].shape or ()))
    example = file / max(by_size, key=lambda name: difflib.SequenceMatcher(a=wanted, b=name).ratio())
    raise UserError(f"{file} {cause}. It holds: {listed}. Write {example}{', say' if len(arrays) > 1 else ''}.")


def matching(file: Path, names: Collection[str], wanted: str) -> list[str]:
    """Return those of a file's images that a name or a pattern stands for, or all if none is given."""
    if wanted in names:
        return [wanted]
    matches = [name for name in names if not wanted or PurePosixPath("/", name).match(f"/{wanted}")]
    if matches:
        return matches
    if not names:
        raise UserError(f"{file} holds no image. Name another file.")
    listed = list(names)[:MOST_LISTED]
    kind = "that matches" if glob.has_magic(wanted) else "called"
    raise UserError(
        f'{file} has no image {kind} "{wanted}". It holds: {", ".join(listed)}. Write {file / listed[0]}, say.'
    )


def only_image(request: Request, names: Collection[str]) -> str:
    """Return the name of the one image of a file that a request stands for."""
    first, *others = matching(request.file, names, request.array)
    if others:
        raise UserError(f"{request.file} holds {1 + len(others)} images. Name one, such as {request.file / first}.")
    return first


def numbered(count: int) -> list[str]:
    """Return the names of that many images of a file that does not name them."""
    return list(map(str, range(count)))


def from_attributes(data: Any, name: str, attributes: Mapping[str, Any]) -> StoredArray:
    """Read the attributes of gunpowder, funlib, CREMI, ilastik and Fiji."""

    def first(*keys: str) -> list[Any]:
        values: list[Any] = next((np.ravel(attributes[key]).tolist() for key in keys if key in attributes), [])
        return [value.decode(errors="replace") if isinstance(value, bytes) else value for value in values]

    size = _numbers(first("voxel_size", "resolution"))
    units = {str(unit) for unit in first("units", "unit") if unit}
    names = first("axis_names", "axes", "DIMENSION_LABELS")
    if tags := first("axistags"):
        names = [axis["key"] for axis in json.loads(tags[0])["axes"]]
    axes = "".join(names if len(names) == 1 else ["c" if "^" in axis else axis[:1] for axis in names]).lower()
    if not size:
        size_in_um = _numbers(first("element_size_um"))
        if size_in_um:
            size = _in_stored_order(size_in_um, axes if len(axes) == len(data.shape) else "", data.shape)
            units = {"um"}
    return StoredArray(
        data,
        name,
        axes if len(axes) == len(data.shape) else None,
        tuple(size) or None,
        tuple(_numbers(first("offset"))) or None,
        " and ".join(sorted(units)) or None,
        channel_names=tuple(map(str, first("channel_names", "channels"))),
    )


def _numbers(values: list[Any]) -> list[float]:
    """Return an attribute's values as numbers, or as NaN if they are none."""
    try:
        return list(map(float, values))
    except (TypeError, ValueError):
        return [np.nan] * len(values)


def _in_stored_order(zyx: list[float], axes: str, shape: tuple[int, ...]) -> list[float]:
    """Return the sizes of the array's spatial axes from Fiji's attribute, which always has z, y and x."""
    sizes = dict(zip("xyz", reversed(zyx)))
    if axes:
        return [sizes.get(axis, np.nan) for axis in axes if axis in "zyx"]
    has_colours = len(shape) > 2 and shape[-1] <= MOST_COLOURS
    spatial_axes = len(shape) - 1 if has_colours else len(shape)
    return zyx[-spatial_axes:]
