"""A segmentation as NIfTI, which lies on its input in a medical viewer."""

import gzip
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from voxmill.volumes.geometry import Geometry
from voxmill.volumes.layout import Layout
from voxmill.volumes.readers.nifti import reversed_axes
from voxmill.volumes.readers.stored import wrap_read_errors

NIFTI_UNITS = {"m": "meter", "mm": "mm", "um": "micron"}
LONGEST_SIDE_OF_NIFTI_1 = 2**15 - 1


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
    image.header.set_xyzt_units(original.header.get_xyzt_units()[0])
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
        axes, wanted = f"c{axes}", f"{wanted}c"
    absent = [axis for axis in wanted if axis not in axes]
    present = [*axes, *absent]
    return values.reshape(values.shape + (1,) * len(absent)).transpose([present.index(axis) for axis in wanted])


def save(path: Path, image: Any, compressed: bool) -> None:
    """Write an image of ids. The path may be a temporary one, by whose name nibabel could not tell the format."""
    content = image.to_bytes()
    path.write_bytes(gzip.compress(content, compresslevel=6, mtime=0) if compressed else content)
