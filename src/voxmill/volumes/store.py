"""The Zarr that voxmill writes: OME-Zarr 0.5 images, and plain arrays for snapshots."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import DTypeLike

from voxmill.errors import check_format
from voxmill.volumes.box import Point
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.units import OME_NAMES
from voxmill.volumes.volume import Volume

FORMAT = 1
CHUNK = {2: (512, 512), 3: (64, 64, 64)}
# Whole chunks, so that no chunk is written twice.
BLOCK = {2: (2048, 2048), 3: (128, 256, 256)}


def create_group(path: Path) -> zarr.Group:
    return zarr.open_group(path, mode="a", attributes={"voxmill": {"format": FORMAT}})


def create_image(path: Path, shape: Point, dtype: DTypeLike, geometry: Geometry) -> Volume:
    """An empty image. A `shape` with one more axis than the geometry starts with its channels."""
    channels = shape[: -geometry.ndim]
    unit = {"unit": OME_NAMES[geometry.unit]} if geometry.unit else {}
    axes = [{"name": "c", "type": "channel"}] * len(channels)
    axes += [{"name": name, "type": "space", **unit} for name in geometry.axes]
    transforms = [
        {"type": "scale", "scale": [1.0] * len(channels) + list(geometry.voxel_size)},
        {"type": "translation", "translation": [0.0] * len(channels) + list(geometry.offset)},
    ]
    scales = [{"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": transforms}]}]
    attributes: dict[str, Any] = {
        "ome": {"version": "0.5", "multiscales": scales},
        "voxmill": {"format": FORMAT, "geometry": asdict(geometry)},
    }
    array = zarr.create_group(path, attributes=attributes).create_array(
        "0",
        shape=shape,
        dtype=np.dtype(dtype),
        chunks=tuple(map(min, shape, channels + CHUNK[geometry.ndim])),
        dimension_names=[axis["name"] for axis in axes],
    )
    return Volume.of(array, geometry)


def open_image(path: Path) -> Volume:
    group = zarr.open_group(path, mode="r")
    own: Any = group.attrs["voxmill"]
    check_format(own["format"], FORMAT, path)
    found = own["geometry"]
    geometry = Geometry(found["axes"], tuple(found["voxel_size"]), tuple(found["offset"]), found["unit"])
    return Volume.of(group["0"], geometry)


def write_arrays(path: Path, volumes: dict[str, Volume]) -> None:
    """Small arrays with the attributes that gunpowder's and funlib's viewers overlay them by."""
    group = create_group(path)
    for name, volume in volumes.items():
        values, geometry = volume.read(), volume.geometry
        array = group.create_array(name, data=values.astype(np.float32) if values.dtype == bool else values)
        array.attrs.update(
            {
                "axes": ["c"] * len(volume.channel_shape) + list(geometry.axes),
                "offset": list(geometry.offset),
                "resolution": list(geometry.voxel_size),
                "voxel_size": list(geometry.voxel_size),
                **({"units": [geometry.unit] * geometry.ndim} if geometry.unit else {}),
            }
        )


def read_arrays(path: Path) -> dict[str, Volume]:
    volumes = {}
    for name, array in zarr.open_group(path, mode="r").arrays():
        found: Any = array.attrs
        axes, unit = "".join(found["axes"]).removeprefix("c"), found.get("units", [None])[0]
        geometry = Geometry(axes, tuple(found["voxel_size"]), tuple(found["offset"]), unit)
        volumes[name] = Volume.of(array[...], geometry)
    return volumes
