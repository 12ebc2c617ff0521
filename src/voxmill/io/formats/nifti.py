"""Reading NIfTI-1 and NIfTI-2 in one orientation, whatever the scanner stored, and writing segmentations as NIfTI.

The axes are named by where the affine says that they point: x to the right, y to the front and z upwards (RAS).
An axis that is stored the other way round is reversed on reading. Oblique volumes are not resampled: each axis takes
the name of the nearest direction.

A segmentation is written so that it lies on its input in a medical viewer.
"""

import gzip
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel.orientations import inv_ornt_aff, io_orientation, ornt2axcodes
from numpy.lib.recfunctions import structured_to_unstructured

from voxmill.io.stored import BEST_DEFLATE, Orientation, Request, StoredArray, check_declared_size, wrap_read_errors
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.layout import Layout

# Most programs leave the unit out, and mean millimetres.
UNITS = {0: "mm", 1: "m", 2: "mm", 3: "um"}
# These bits of the header's field of units are the code of the unit of length.
UNIT_BITS = 0b111
NIFTI_UNITS = {"m": "meter", "mm": "mm", "um": "micron"}
LONGEST_SIDE_OF_NIFTI_1 = 2**15 - 1


class _Voxels:
    """The scaled values of an image, which are read at their first use, with the reversed axes flipped back."""

    def __init__(self, image: Any, shape: tuple[int, ...]) -> None:
        self.image = image
        self.shape = shape
        is_scaled = (image.dataobj.slope, image.dataobj.inter) != (1, 0)
        self.dtype = np.dtype(np.float64) if is_scaled else image.get_data_dtype()
        self.dtype = np.dtype(np.uint8) if self.dtype.names else self.dtype

    @cached_property
    def _values(self) -> np.ndarray:
        values = np.asanyarray(self.image.dataobj)
        values = structured_to_unstructured(values) if values.dtype.names else values
        return np.flip(values.reshape(self.shape, order="F"), reversed_axes(self.image))

    def __getitem__(self, index: Any) -> np.ndarray:
        return self._values[index]


@contextmanager
def open_array(request: Request) -> Iterator[StoredArray]:
    """Open the array of a NIfTI file, in RAS orientation."""
    file = request.file
    with wrap_read_errors(file):
        image: Any = nibabel.load(file)
        affine = _affine(image)
        shape = _shape(image)
        declared = math.prod(map(int, image.shape)) * image.get_data_dtype().itemsize
        check_declared_size(file, declared, BEST_DEFLATE if file.suffix.lower() == ".gz" else 1)
        stored_as = io_orientation(affine)
        upright = affine @ inv_ornt_aff(stored_as, shape[:3])
        world_axes = stored_as[:, 0].astype(int)
        sizes = np.linalg.norm(upright[:3, :3], axis=0)
        # Along its own axes, an oblique volume has an offset too, by which its crops are placed.
        offsets = np.linalg.solve(upright[:3, :3] / sizes, upright[:3, 3])
        space = "".join("xyz"[axis] for axis in world_axes)
        stored = StoredArray(
            _Voxels(image, shape),
            axes=f"{space}c" if len(shape) > 3 else space,
            voxel_size=tuple(float(f"{size:.6g}") for size in sizes[world_axes]),
            offset=tuple(offsets[world_axes].round(4).tolist()),
            unit=UNITS.get(int(image.header["xyzt_units"]) & UNIT_BITS, "an unknown unit"),
            content=(file,),
            decoded_whole=True,
            orientation=Orientation("".join(ornt2axcodes(stored_as)), upright),
        )
    yield stored


def reversed_axes(image: Any) -> tuple[int, ...]:
    """Return the stored axes that run to the left, to the back or downwards."""
    return tuple(np.flatnonzero(io_orientation(_affine(image))[:, 1] < 0).tolist())


def _affine(image: Any) -> np.ndarray:
    """Return the affine of an image. One that states no orientation is taken as it is stored."""
    if image.header["sform_code"] or image.header["qform_code"]:
        return image.affine
    return np.diag([*(*image.header.get_zooms(), 1)[:3], 1])


def _shape(image: Any) -> tuple[int, ...]:
    """Return three axes of space, and then one of channels if the image has any further axes, or colours."""
    space = (*image.shape, 1)[:3]
    channels = int(np.prod(image.shape[3:])) * len(image.get_data_dtype().names or ["grey"])
    return space if channels == 1 else (*space, channels)


def placed_like(values: np.ndarray, file: Path, layout: Layout) -> Any:
    """Return an image with the affine and the order of voxels of a NIfTI file that was read by that layout.

    The values have voxmill's order of axes, and the file's extent. In the image, any channels come last.
    """
    with wrap_read_errors(file):
        original: Any = nibabel.load(file)
    values = _in_order(values, layout.axes, layout.stored_axes.replace("c", ""))
    values = np.flip(values, reversed_axes(original))
    if original.ndim == 2 and values.ndim == 3:
        values = values[..., 0]

    # A new header takes the geometry alone: the input's scaling and display range do not suit ids.
    image = type(original)(values, None, dtype=values.dtype)
    image.header.set_zooms((*original.header.get_zooms()[:3], 1, 1)[: values.ndim])
    image.set_qform(*original.get_qform(coded=True))
    image.set_sform(*original.get_sform(coded=True))
    image.header["xyzt_units"] = original.header["xyzt_units"] & UNIT_BITS
    return image


def placed_by(values: np.ndarray, geometry: Geometry) -> Any:
    """Return an image whose affine is made of a voxel size and an offset, for values whose input was no NIfTI."""
    if geometry.unit and geometry.unit not in NIFTI_UNITS:
        geometry = geometry.in_unit("um")
    affine = np.eye(4)
    for axis, size, offset in zip(geometry.axes, geometry.voxel_size, geometry.offset):
        if axis in "xyz":
            row = "xyz".index(axis)
            affine[row, row] = size
            affine[row, 3] = offset
    values = _in_order(values, geometry.axes, "xyzt" if "t" in geometry.axes else "xyz")
    version = nibabel.Nifti1Image if max(values.shape) <= LONGEST_SIDE_OF_NIFTI_1 else nibabel.Nifti2Image
    image = version(values, affine, dtype=values.dtype)
    image.header.set_xyzt_units(NIFTI_UNITS.get(geometry.unit or "", "unknown"))
    return image


def _in_order(values: np.ndarray, axes: str, wanted: str) -> np.ndarray:
    """Return the values with the wanted axes, of which absent ones get a length of 1, and then any channels."""
    if values.ndim > len(axes):
        axes = f"c{axes}"
        wanted = f"{wanted}c"
    absent = [axis for axis in wanted if axis not in axes]
    present = [*axes, *absent]
    return values.reshape(values.shape + (1,) * len(absent)).transpose([present.index(axis) for axis in wanted])


def save(path: Path, image: Any, compressed: bool) -> None:
    """Write an image of ids. The path may be a temporary one, by whose name nibabel could not tell the format."""
    content = image.to_bytes()
    path.write_bytes(gzip.compress(content, compresslevel=6, mtime=0) if compressed else content)
