"""Reading Zarr 2 and 3, plain or as an OME-Zarr image."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from voxmill.errors import UserError
from voxmill.io.stored import StoredArray, choose, from_attributes, wrap_read_errors
from voxmill.volumes.geometry import convert, parse_unit


@contextmanager
def open_array(file: Path, array: str) -> Iterator[StoredArray]:
    """Open the named array or image of a Zarr, or its only array."""
    with wrap_read_errors(file):
        name = _find(file, array)
        data = zarr.open_array(file / name, mode="r")
        stored = _as_scale(file, name, data) or from_attributes(data, name, _attributes(data))
    yield replace(stored, content=(file / name,))


def _find(file: Path, wanted: str) -> str:
    """Return the path of the named array, of the named image's finest scale, or of the store's only array."""
    node = _open(file / wanted)
    if isinstance(node, zarr.Array):
        return wanted
    if scales := _multiscales(node):
        return str(Path(wanted, scales["datasets"][0]["path"]))
    root = _open(file)
    members = root.members(max_depth=None) if isinstance(root, zarr.Group) else ()
    return choose(file, {name: node for name, node in sorted(members) if isinstance(node, zarr.Array)}, wanted)


def _open(path: Path) -> zarr.Array | zarr.Group | None:
    try:
        return zarr.open(path, mode="r")
    except FileNotFoundError:
        return None


def _attributes(data: zarr.Array) -> dict[str, Any]:
    names = getattr(data.metadata, "dimension_names", None)
    return ({"axes": names} if names and all(names) else {}) | dict(data.attrs)


def _multiscales(node: Any) -> dict[str, Any] | None:
    attributes = dict(node.attrs) if node is not None else {}
    return next(iter(attributes.get("ome", attributes).get("multiscales", [])), None)


def _as_scale(file: Path, name: str, data: zarr.Array) -> StoredArray | None:
    """Return the array with the geometry that an OME-Zarr image above it states, or `None` if it is in no image."""
    for image in Path(name).parents:
        scales = _multiscales(_open(file / image)) or {"datasets": []}
        for level in scales["datasets"]:
            if image / level["path"] == Path(name) and "axes" in scales:
                transforms = level.get("coordinateTransformations", []) + scales.get("coordinateTransformations", [])
                # Before 0.4, axes are only names.
                axes = [{"name": axis} if isinstance(axis, str) else axis for axis in scales["axes"]]
                placed = _placed(data, name, axes, transforms)
                placed = placed if transforms else replace(from_attributes(data, name, data.attrs), axes=placed.axes)
                return replace(placed, scale_of=file / image)
    return None


def _placed(data: zarr.Array, name: str, axes: list[dict[str, str]], transforms: list[Any]) -> StoredArray:
    """Return the array with the voxel size and offset that OME-Zarr's axes and transformations give."""
    size = np.ones(data.ndim)
    offset = np.zeros(data.ndim)
    for transform in transforms:
        size = size * transform.get("scale", 1)
        offset = offset * transform.get("scale", 1) + transform.get("translation", 0)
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
