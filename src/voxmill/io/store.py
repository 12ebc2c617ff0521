"""The Zarr that voxmill writes: OME-Zarr images, and plain arrays for snapshots.

A lost chunk is never read as zeros, and a chunk is on the disk once it has been written.
"""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import DTypeLike
from zarr.codecs import BloscCodec
from zarr.storage import LocalStore

from voxmill.errors import check_format
from voxmill.files import flush, refresh_nfs_cache
from voxmill.io.completeness import METADATA_FILES, flag_damage
from voxmill.volumes.box import Box, Point, round_up
from voxmill.volumes.geometry import OME_NAMES, Geometry
from voxmill.volumes.resampling import halved, rounded
from voxmill.volumes.tiling import BLOCK, CHUNK, coarser_scales
from voxmill.volumes.volume import Volume

FORMAT = 1
ALL_CHUNKS: Any = {"write_empty_chunks": True}
"""The `config` of every array that is written."""
# A Blosc header, of that many bytes, starts with the version, and ends with the compressed length.
BLOSC_VERSION = 2
BLOSC_HEADER = 16
# The coarser scales of a rounded image are only looked at, and so have a step that is this many times its own.
COARSER_STEP = 4


def blocks(volume: Volume) -> Iterator[Box]:
    """Yield the blocks that a volume is written in."""
    return volume.box.blocks(BLOCK[volume.geometry.axes])


def sections(volume: Volume) -> Iterator[np.ndarray]:
    """Yield a volume's sections or frames, each with its channels. A slab of whole chunks is read at a time."""
    for box in volume.box.blocks((*CHUNK[volume.geometry.axes][:-2], *volume.shape[-2:])):
        yield from np.moveaxis(volume.read(box).reshape(*volume.channel_shape, -1, *volume.shape[-2:]), -3, 0)


def create_group(path: Path, zarr_format: Any = 3) -> zarr.Group:
    """Create a group that is marked with voxmill's format version, or open the one that is there."""
    return zarr.open_group(path, mode="a", zarr_format=zarr_format, attributes={"voxmill": {"format": FORMAT}})


def open_group(path: Path, mode: Any = "r") -> zarr.Group:
    """Open a group that voxmill wrote, and refuse one of a newer format."""
    group = open_node(path, mode)
    check_format(group.attrs["voxmill"]["format"], FORMAT, path)
    return group


def create_array(group: Path, name: str, **layout: Any) -> zarr.Array:
    """Create a plain array in a group, in place of any of that name. `layout` is as for Zarr's `create_array`."""
    return create_group(group).create_array(name, config=ALL_CHUNKS, overwrite=True, **layout)


def open_array(group: Path, name: str) -> Any:
    """Open a plain array of a group for reading."""
    open_group(group)
    return open_node(group / name)


def create_image(
    path: Path, shape: Point, dtype: DTypeLike, geometry: Geometry, zarr_format: Any = 3, step: float = 0
) -> Volume:
    """Create an image, all of whose blocks are then to be written. A `shape` may start with its channels.

    With a `step`, all its values will be multiples of that, and are compressed accordingly.
    """
    attributes: Any = {"voxmill": {"format": FORMAT, "geometry": asdict(geometry)} | ({"step": step} if step else {})}
    group = zarr.create_group(path, zarr_format=zarr_format, attributes=attributes)
    image = _create_scale(group, "0", shape, dtype, geometry)
    _describe(group, [image])
    return image


def open_image(path: Path, mode: Any = "r") -> Volume:
    """Open the finest scale of an image that voxmill wrote."""
    group = open_group(path, mode)
    facts: Any = group.attrs["voxmill"]
    fields = facts["geometry"]
    geometry = Geometry(fields["axes"], tuple(fields["voxel_size"]), tuple(fields["offset"]), fields["unit"])
    return _as_volume(open_node(path / "0", mode), geometry)


def open_scales(path: Path) -> list[Volume]:
    """Open all scales of a prediction or a segmentation, the finest first."""
    image = open_image(path)
    coarser = enumerate(coarser_scales(image.shape, image.geometry), start=1)
    return [image, *(_as_volume(open_node(path / str(level)), scale.geometry) for level, scale in coarser)]


def set_names(path: Path, **names: list[str]) -> None:
    """Store the names of an image's `channels` or `classes` as attributes, unless all are empty."""
    zarr.open_group(path, mode="r+").update_attributes({kind: listed for kind, listed in names.items() if any(listed)})


def read_names(path: Path) -> dict[str, Any]:
    """Return the names of an image's `channels` and `classes`, as far as it has any."""
    attributes = open_node(path).attrs
    return {kind: attributes[kind] for kind in ("channels", "classes") if kind in attributes}


def set_facts(path: Path, **facts: Any) -> None:
    """Store what voxmill needs to know of an image, besides its geometry."""
    group: Any = zarr.open_group(path, mode="r+")
    group.update_attributes({"voxmill": group.attrs["voxmill"] | facts})


def read_facts(path: Path) -> dict[str, Any]:
    """Return voxmill's own attributes of an image, including those from `set_facts`."""
    return dict(open_node(path).attrs["voxmill"])


def read_parents(path: Path) -> dict[int, int]:
    """Return the parent of each track in a segmentation that has one."""
    return dict(read_facts(path).get("parents", ()))


def create_scales(path: Path) -> None:
    """Create an image's coarser scales for viewers. They are empty until `fill_scale` fills them."""
    group = zarr.open_group(path, mode="r+")
    image = open_image(path)
    scales = [image]
    dtype = zarr.open_array(path / "0", mode="r").dtype
    for shape, geometry, _ in coarser_scales(image.shape, image.geometry):
        scales.append(_create_scale(group, str(len(scales)), image.channel_shape + shape, dtype, geometry))
    _describe(group, scales)


def fill_scale(path: Path, level: int, box: Box) -> None:
    """Write one block of a coarser scale, by downsampling the scale before it."""
    image = open_image(path)
    scale = coarser_scales(image.shape, image.geometry)[level - 1]
    finer = _as_volume(open_node(path / str(level - 1)), scale.geometry)
    coarser = _as_volume(open_node(path / str(level), "r+"), scale.geometry)
    step = COARSER_STEP * read_facts(path).get("step", 0)
    values = np.empty(finer.channel_shape + box.shape, finer.data.dtype)
    # A few chunks at a time stay in the processor's cache, and need no new memory from the system.
    for part in box.blocks(CHUNK[scale.geometry.axes]):
        fine = Box(*(tuple(np.multiply(corner, scale.factors).tolist()) for corner in (part.start, part.stop)))
        values[part.relative_to(box).index] = rounded(halved(finer.read_mirrored(fine), scale.factors), step)
    coarser.write(box, values)


class _TimeFirst:
    """A stored video with its first two axes transposed: OME-Zarr has time before channels, and voxmill after.

    It takes the index of a box, which passes all channels.
    """

    def __init__(self, array: Any) -> None:
        self.array = array
        self.dtype = array.dtype
        self.shape = (array.shape[1], array.shape[0], *array.shape[2:])

    def __getitem__(self, index: tuple) -> np.ndarray:
        return np.asarray(self.array[index[1], :, *index[2:]]).swapaxes(0, 1)

    def __setitem__(self, index: tuple, values: np.ndarray) -> None:
        self.array[index[1], :, *index[2:]] = values.swapaxes(0, 1)


def _as_volume(array: Any, geometry: Geometry) -> Volume:
    has_channels = len(array.shape) > geometry.ndim
    return Volume.of(_TimeFirst(array) if "t" in geometry.axes and has_channels else array, geometry)


def _ome_order(geometry: Geometry, has_channels: bool) -> list[str]:
    return [axis for axis in "tczyx" if axis in geometry.axes or (axis == "c" and has_channels)]


def _create_scale(group: zarr.Group, name: str, shape: Point, dtype: DTypeLike, geometry: Geometry) -> Volume:
    sides = dict(zip(reversed(f"c{geometry.axes}"), reversed(shape)))
    order = _ome_order(geometry, "c" in sides)
    stored = [sides[axis] for axis in order]

    def fitted(tile: Point) -> Point:
        """Return a chunk's or block's shape in the stored order, with all channels, and no larger than the array."""
        limits = dict(zip(geometry.axes, tile))
        return tuple(min(sides[axis], limits.get(axis, sides[axis])) for axis in order)

    chunks = fitted(CHUNK[geometry.axes])
    shards = round_up(fitted(BLOCK[geometry.axes]), chunks)
    # OME-Zarr 0.4 asks for chunks in nested folders, and 0.5 for named dimensions.
    layout: dict[str, Any] = {"dimension_names": order, "shards": shards if shards != chunks else None}
    facts: Any = group.attrs["voxmill"]
    # Only the high bytes of floats compress, and Zstandard would spend a tenth of a prediction's time on the rest.
    # Rounded values have nothing but high bytes.
    blosc: dict[str, Any] = (
        {"cname": "zstd", "clevel": 1, "blocksize": 2**20} if facts.get("step") else {"cname": "lz4"}
    )
    if np.dtype(dtype).kind == "f":
        layout["compressors"] = BloscCodec(**blosc, shuffle="shuffle")
    if group.metadata.zarr_format == 2:
        layout = {"chunk_key_encoding": {"name": "v2", "separator": "/"}, "compressors": {"id": "blosc"} | blosc}
    array = group.create_array(name, shape=stored, dtype=np.dtype(dtype), chunks=chunks, config=ALL_CHUNKS, **layout)
    return _as_volume(array, geometry)


def _describe(group: zarr.Group, scales: list[Volume]) -> None:
    """Write the OME-Zarr metadata of an image with these scales.

    A segmentation is not marked as `image-label`. napari would look for its image two folders up, and write there.
    """
    unit = scales[0].geometry.unit
    order = _ome_order(scales[0].geometry, bool(scales[0].channel_shape))
    space = {"type": "space"} | ({"unit": OME_NAMES[unit]} if unit else {})
    axes = [{"name": axis} | {"t": {"type": "time"}, "c": {"type": "channel"}}.get(axis, space) for axis in order]

    def placed(geometry: Geometry) -> list[dict[str, Any]]:
        size, offset = (dict(zip(geometry.axes, values)) for values in (geometry.voxel_size, geometry.offset))
        return [
            {"type": "scale", "scale": [float(size.get(axis, 1)) for axis in order]},
            {"type": "translation", "translation": [float(offset.get(axis, 0)) for axis in order]},
        ]

    datasets = [
        {"path": str(level), "coordinateTransformations": placed(scale.geometry)} for level, scale in enumerate(scales)
    ]
    version = {"version": "0.4"} if group.metadata.zarr_format == 2 else {}
    ome: dict[str, Any] = {"multiscales": [version | {"axes": axes, "datasets": datasets}]}
    group.update_attributes(ome if version else {"ome": {"version": "0.5"} | ome})


def overlay_attributes(volume: Volume) -> dict[str, Any]:
    """Return the attributes by which gunpowder's and funlib's viewers overlay arrays."""
    geometry = volume.geometry
    return {
        "axes": ["c", *geometry.axes] if volume.channel_shape else list(geometry.axes),
        "offset": list(geometry.offset),
        "resolution": list(geometry.voxel_size),
        "voxel_size": list(geometry.voxel_size),
        **({"units": [geometry.unit] * geometry.ndim} if geometry.unit else {}),
    }


def write_arrays(path: Path, volumes: dict[str, Volume]) -> None:
    """Write small volumes as the plain arrays of one group."""
    group = create_group(path)
    for name, volume in volumes.items():
        values = volume.read()
        values = values.astype(np.float32) if values.dtype == bool else values
        group.create_array(name, data=values, config=ALL_CHUNKS, attributes=overlay_attributes(volume))


def read_arrays(path: Path) -> dict[str, Volume]:
    """Read into memory the volumes that `write_arrays` wrote."""
    volumes = {}
    for name, array in zarr.open_group(path, mode="r").arrays():
        attributes: Any = array.attrs
        axes = "".join(attributes["axes"]).removeprefix("c")
        unit = attributes.get("units", [None])[0]
        geometry = Geometry(axes, tuple(attributes["voxel_size"]), tuple(attributes["offset"]), unit)
        volumes[name] = Volume.of(array[...], geometry)
    return volumes


class StrictStore(LocalStore):
    """A store that flushes each chunk that it writes and, if it is read-only, must have each that is asked for."""

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
        """Return a file's content. In a read-only store, a chunk that is absent or cut short raises `DamagedResult`."""
        content = await super().get(key, prototype, byte_range)
        if not self.read_only or Path(key).name in METADATA_FILES:
            return content
        if not content:
            _refresh_way_to(self.root / key)
            content = await super().get(key, prototype, byte_range)
        if not content or (byte_range is None and _is_cut_blosc(content.as_numpy_array())):
            raise flag_damage(self.root / key)
        return content

    async def set(self, key: str, value: Any) -> None:
        """Write a file, and flush it to the disk if it is a chunk."""
        await super().set(key, value)
        if Path(key).name not in METADATA_FILES:
            flush(self.root / key)


class StrictArray:
    """An array in a `StrictStore`. A chunk that cannot be decoded raises `DamagedResult` too."""

    def __init__(self, array: zarr.Array, path: Path) -> None:
        self.array = array if array.read_only else array.with_config(ALL_CHUNKS)
        self.path = path
        self.shape = array.shape
        self.dtype = array.dtype

    def __getitem__(self, index: Any) -> np.ndarray:
        try:
            return np.asarray(self.array[index])
        except (ValueError, RuntimeError) as error:
            # The compressors have no error of their own, and a lack of threads is a RuntimeError too.
            if isinstance(error, RuntimeError) and "compress" not in str(error):
                raise
            raise flag_damage(self.path) from error

    def __setitem__(self, index: Any, values: np.ndarray) -> None:
        self.array[index] = values


def open_node(path: Path, mode: Any = "r") -> Any:
    """Open a group or an array that voxmill has written."""

    def attempt() -> Any:
        node = zarr.open(StrictStore(path, read_only=mode == "r"), mode=mode)
        return StrictArray(node, path) if isinstance(node, zarr.Array) else node

    try:
        return attempt()
    except (FileNotFoundError, ValueError):
        _refresh_way_to(path / METADATA_FILES[0])
    try:
        return attempt()
    except (FileNotFoundError, ValueError) as error:
        raise flag_damage(path) from error


def _is_cut_blosc(content: np.ndarray) -> bool:
    """Return whether a Blosc chunk is shorter than its header says.

    Blosc takes the header's word for the length, and would decode whatever lies past a truncated chunk.
    """
    header = content[:BLOSC_HEADER].tobytes()
    if header[0] != BLOSC_VERSION:
        return False
    return len(header) < BLOSC_HEADER or int.from_bytes(header[-4:], "little") > len(content)


def _refresh_way_to(file: Path) -> None:
    """Refresh the NFS cache of the folders above a file, which another node may have written in the meantime."""
    for folder in reversed(file.parents):
        refresh_nfs_cache(folder)
