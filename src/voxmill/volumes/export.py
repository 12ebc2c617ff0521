"""Results as TIFF, HDF5 and the files of the Cell Tracking Challenge, for programs that read no Zarr."""

from collections.abc import Sequence
from pathlib import Path

import h5py
import numpy as np
import tifffile

from voxmill.volumes import store
from voxmill.volumes.challenge import write_challenge
from voxmill.volumes.volume import Volume

SUFFIXES = {"tiff": ".tif", "hdf5": ".h5", "ctc": ".ctc"}
_OME_UNITS = {"um": "µm"}


def write(results: Path, items: Sequence[str], path: Path, kind: str) -> None:
    """HDF5 holds all that the Zarr does. A TIFF holds a segmentation, so a collection becomes a folder of them."""
    if kind == "hdf5":
        names = [Path(item, part).as_posix() for item in items for part in ("prediction", "segmentation")]
        write_hdf5(path, {name: results / name for name in names})
        return
    for item in items:
        volume = store.open_image(image := results / item / "segmentation")
        if kind == "ctc":
            frames = (frame.reshape(-1, *volume.shape[1:]).max(axis=0) for frame in store.sections(volume))
            write_challenge(path / item, frames, volume.shape[0], store.read_parents(image), _largest(volume))
        else:
            file = path / f"{item}.tif" if item else path
            file.parent.mkdir(exist_ok=True)
            write_tiff(file, volume, store.read_names(image).get("classes", ()))


def write_tiff(path: Path, volume: Volume, classes: Sequence[str] = ()) -> None:
    """Ids as OME-TIFF. They get 16 bits if they fit, since many viewers know no more, and otherwise what they need."""
    geometry, dtype = volume.geometry, np.promote_types(np.min_scalar_type(_largest(volume)), np.uint16)
    metadata: dict[str, object] = {"axes": "C" * len(volume.channel_shape) + geometry.axes.upper()}
    if classes:
        metadata["Description"] = ", ".join(f"{number}: {name}" for number, name in enumerate(classes, start=1))
    for axis, size in zip(geometry.axes.upper(), geometry.voxel_size):
        if geometry.unit and axis != "T":
            metadata[f"PhysicalSize{axis}"] = size
            metadata[f"PhysicalSize{axis}Unit"] = _OME_UNITS.get(geometry.unit, geometry.unit)
    tifffile.imwrite(
        path,
        (
            plane[channel].astype(dtype)
            for channel in np.ndindex(volume.channel_shape)
            for plane in store.sections(volume)
        ),
        shape=volume.channel_shape + volume.shape,
        dtype=dtype,
        photometric="minisblack",
        compression="zlib",
        bigtiff=volume.nbytes > 2**31,
        ome=dtype != np.uint64,  # OME has no such type
        metadata=metadata,
    )


def write_hdf5(path: Path, images: dict[str, Path]) -> None:
    """With the attributes that CREMI, gunpowder and voxmill read."""
    with h5py.File(path, "w") as file:
        for name, image in images.items():
            volume = store.open_image(image)
            shape = volume.channel_shape + volume.shape
            array = file.create_dataset(name, shape, volume.data.dtype, chunks=True, compression="gzip")
            array.attrs.update(store.overlay_attributes(volume) | store.read_names(image))
            for box in store.blocks(volume):
                array[box.index] = volume.read(box)


def _largest(volume: Volume) -> int:
    return max(int(volume.read(box).max()) for box in store.blocks(volume))
