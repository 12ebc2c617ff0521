"""Reading Zarr 2 and 3: plain arrays, OME-Zarr images, and the plates and series that hold such images."""

import glob
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from voxmill.errors import UserError
from voxmill.io.completeness import is_array, read_metadata
from voxmill.io.stored import Request, StoredArray, choose, from_attributes, matching, wrap_read_errors
from voxmill.volumes.geometry import convert, parse_unit

# Before OME-Zarr 0.3, every image had these axes.
_FIRST_AXES = "tczyx"


def find_images(file: Path, wanted: str) -> list[str]:
    """Return the paths of the images that a name or a pattern stands for. A plate or a well stands for its fields."""
    with wrap_read_errors(file):
        if not glob.has_magic(wanted) or (file / wanted).exists():
            return _fields(file, wanted)
        nodes = [node.relative_to(file).as_posix() for node in file.glob(wanted) if read_metadata(node)]
        if not nodes:
            return matching(file, _images(file, ""), wanted)
        return [field for node in nodes for field in _fields(file, node)]


@contextmanager
def open_array(request: Request) -> Iterator[StoredArray]:
    """Open the requested array of a Zarr, the finest scale of the requested image, or its only one."""
    file = request.file
    # Zarr warns of harmless quirks in what other programs write, such as an empty list of filters.
    with wrap_read_errors(file), warnings.catch_warnings(action="ignore", category=UserWarning):
        name = _find(file, request.array)
        data = zarr.open_array(file / name, mode="r")
        stored = _as_scale(file, name, data) or from_attributes(data, name, _attributes(data))
    yield replace(stored, content=(file / name,))


def _fields(file: Path, group: str) -> list[str]:
    """Return the images of a plate, of a well or of bioformats2raw's series. Any other group stands for itself."""
    attributes = _ome_attributes(file / group)
    if "plate" in attributes:
        members = [well["path"] for well in attributes["plate"]["wells"]]
    elif "well" in attributes:
        members = [field["path"] for field in attributes["well"]["images"]]
    elif "bioformats2raw.layout" in attributes and "multiscales" not in attributes:
        members = [series.name for series in (file / group).iterdir() if series.name.isdecimal()]
    else:
        return [group]
    return [field for member in members for field in _fields(file, Path(group, member).as_posix())]


def _find(file: Path, wanted: str) -> str:
    """Return the path of the wanted array, or of the finest scale of the wanted image or of the only one."""
    within = _images(file, wanted)
    if len(within) == 1:
        return next(iter(within.values()))
    images = _images(file, "")
    arrays = {name: zarr.open_array(file / finest, mode="r") for name, finest in images.items()}
    return images[choose(file, arrays, wanted)]


def _images(file: Path, group: str) -> dict[str, str]:
    """Return the path of each image or plain array in a group, with the path of its finest scale."""
    node = file / group
    if is_array(node):
        return {group: group}
    if scales := _multiscales(node):
        return {group: Path(group, scales["datasets"][0]["path"]).as_posix()}
    # DaCapo and Paintera name their scales like this, and do not always list them.
    if is_array(node / "s0"):
        return {group: Path(group, "s0").as_posix()}
    members = (member.relative_to(file).as_posix() for member in sorted(node.glob("*/")))
    return {name: finest for member in members for name, finest in _images(file, member).items()}


def _attributes(data: zarr.Array) -> dict[str, Any]:
    names = getattr(data.metadata, "dimension_names", None)
    return ({"axes": names} if names and all(names) else {}) | dict(data.attrs)


def _ome_attributes(node: Path) -> dict[str, Any]:
    attributes = read_metadata(node).get("attributes", {})
    return attributes.get("ome", attributes)


def _multiscales(node: Path) -> dict[str, Any] | None:
    return next(iter(_ome_attributes(node).get("multiscales", [])), None)


def _as_scale(file: Path, name: str, data: zarr.Array) -> StoredArray | None:
    """Return the array with the geometry that an OME-Zarr image above it states, or `None` if it is in no image."""
    for image in Path(name).parents:
        scales = _multiscales(file / image) or {"datasets": []}
        stated_axes = scales.get("axes", _FIRST_AXES if data.ndim == len(_FIRST_AXES) else None)
        for level in scales["datasets"]:
            if image / level["path"] == Path(name) and stated_axes:
                transforms = level.get("coordinateTransformations", []) + scales.get("coordinateTransformations", [])
                # Before 0.4, axes are only names.
                axes = [{"name": axis} if isinstance(axis, str) else axis for axis in stated_axes]
                placed = _placed(data, name, axes, transforms)
                placed = placed if transforms else replace(from_attributes(data, name, data.attrs), axes=placed.axes)
                channels = _ome_attributes(file / image).get("omero", {}).get("channels", [])
                names = tuple(str(channel.get("label", "")) for channel in channels)
                names = names or tuple(read_metadata(file / image)["attributes"].get("channels", ()))
                return replace(placed, scale_of=file / image, channel_names=names)
    return None


def _placed(data: zarr.Array, name: str, axes: list[dict[str, str]], transforms: list[Any]) -> StoredArray:
    """Return the array with the voxel size and offset that OME-Zarr's axes and transformations give."""
    size = np.ones(data.ndim)
    offset = np.zeros(data.ndim)
    try:
        for transform in transforms:
            size = size * transform.get("scale", 1)
            offset = offset * transform.get("scale", 1) + transform.get("translation", 0)
    except (TypeError, ValueError):
        # The config may yet give the voxel size.
        size = np.full(data.ndim, np.nan)
    letters = [{"channel": "c", "time": "t"}.get(axis.get("type", ""), axis["name"][0].lower()) for axis in axes]
    space = [index for index, letter in enumerate(letters) if letter not in "ct"]
    named = {index: axes[index].get("unit", "pixels") for index in space}
    units = " and ".join(sorted({unit for index, unit in named.items() if data.shape[index] > 1}))
    with suppress(UserError):
        if all(map(parse_unit, named.values())):
            units = named[space[-1]]
            for index in space:
                lengths = [size[index], offset[index]]
                size[index], offset[index] = convert(lengths, parse_unit(named[index]), parse_unit(units))
    # The format demands a scale, so writers that know none give ones.
    known_size = tuple(size[space]) if units != "pixels" or (size[space] != 1).any() else None
    return StoredArray(
        data, name, "".join(letters), known_size, tuple(offset[space]) if offset[space].any() else None, units
    )
