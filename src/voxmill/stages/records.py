"""A block's outcome as a file: JSON and NumPy arrays in a ZIP archive.

Others may write to a shared results folder, so reading one must run no code from it, as unpickling would.
"""

import dataclasses
import json
import pkgutil
import zipfile
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from voxmill.errors import DamagedResult

# The named tuples and data classes that an outcome may hold. A file can name no others.
RECORDS = {
    "voxmill.decoding.graph:RegionGraph",
    "voxmill.decoding.stitching:Ids",
    "voxmill.decoding.stitching:Links",
    "voxmill.decoding.stitching:Piece",
    "voxmill.decoding.table:Moments",
    "voxmill.metrics.classes:SurfaceDistance",
    "voxmill.sampling.normalisation:Normalisation",
    "voxmill.stages.images.statistics:BlockStatistics",
    "voxmill.stages.images.targets:TargetCounts",
    "voxmill.stages.images.worst:RatedSection",
    "voxmill.targets.background:Samples",
    "voxmill.targets.census:LabelStatistics",
    "voxmill.training.timing:Lap",
    "voxmill.volumes.box:Box",
    "voxmill.volumes.ids:Overlaps",
}
COLLECTIONS: dict[str, type] = {"list": list, "tuple": tuple, "set": set}
MAPPINGS: dict[str, type] = {"dict": dict, "Counter": Counter}
TREE = "outcome.json"


def write_block_result(path: Path, value: Any) -> None:
    arrays: list[np.ndarray] = []
    tree = _encoded(value, arrays)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(TREE, json.dumps(tree))
        for number, array in enumerate(arrays):
            with archive.open(f"{number}.npy", "w", force_zip64=True) as file:
                np.save(file, array, allow_pickle=False)


def read_block_result(path: Path) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            return _decoded(json.loads(archive.read(TREE)), archive)
    except (FileNotFoundError, zipfile.BadZipFile, zlib.error, KeyError, ValueError) as error:
        raise DamagedResult(path) from error


def _encoded(value: Any, arrays: list[np.ndarray]) -> Any:
    """Return a plain value as it is, and any other as its kind and its content."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, np.generic):
        return ["scalar", [value.dtype.str, value.item()]]
    if isinstance(value, np.ndarray):
        arrays.append(value)
        return ["array", len(arrays) - 1]
    if kind in COLLECTIONS.values():
        return [kind.__name__, [_encoded(member, arrays) for member in value]]
    if kind in MAPPINGS.values():
        return [kind.__name__, [[_encoded(part, arrays) for part in entry] for entry in value.items()]]
    name = f"{kind.__module__}:{kind.__name__}"
    if name not in RECORDS:
        raise TypeError(f"A block's outcome holds a {name}. Add it to RECORDS in {__name__}.")
    members = value if isinstance(value, tuple) else [getattr(value, own.name) for own in dataclasses.fields(value)]
    return [name, [_encoded(member, arrays) for member in members]]


def _decoded(tree: Any, archive: zipfile.ZipFile) -> Any:
    if not isinstance(tree, list):
        return tree
    kind, content = tree
    if kind == "scalar":
        return np.dtype(content[0]).type(content[1])
    if kind == "array":
        with archive.open(f"{content}.npy") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    if kind in MAPPINGS:
        return MAPPINGS[kind]({_decoded(key, archive): _decoded(value, archive) for key, value in content})
    members = [_decoded(member, archive) for member in content]
    if kind in COLLECTIONS:
        return COLLECTIONS[kind](members)
    if kind not in RECORDS:
        raise ValueError(f"{kind} is no record.")
    return pkgutil.resolve_name(kind)(*members)
