"""Checks that a Zarr that voxmill wrote has all its chunks.

Zarr reads an absent chunk as zeros. voxmill therefore writes every chunk, also one of zeros, so that an absent one is
known to be lost. The metadata are read as plain JSON here, since planning does without importing Zarr.
"""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from voxmill.errors import DamagedResult
from voxmill.files import read_json

METADATA_FILES = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")
DAMAGE_FLAG = ".damaged"
"""A job that finds damage leaves a file of this name, by which the next plan knows to make the result again."""


def read_metadata(node: Path) -> dict[str, Any]:
    """Return a group's or an array's metadata with its `attributes`, in either format, or {} if it has none."""
    with suppress(OSError, ValueError):
        return read_json(node / "zarr.json")
    for name in (".zarray", ".zgroup"):
        with suppress(OSError, ValueError):
            attributes = read_json(node / ".zattrs") if (node / ".zattrs").exists() else {}
            return read_json(node / name) | {"attributes": attributes}
    return {}


def is_array(node: Path) -> bool:
    """Return whether a folder is a Zarr array."""
    return "shape" in read_metadata(node)


def scales_of(node: Path) -> list[str]:
    """Return the names of the scales of one of voxmill's images, or none if the folder is something else."""
    attributes = read_metadata(node).get("attributes", {})
    multiscales = attributes.get("ome", attributes).get("multiscales") if "voxmill" in attributes else None
    return [scale["path"] for scale in multiscales[0]["datasets"]] if multiscales else []


def lost_files(node: Path) -> Iterator[Path]:
    """Yield what a group or an array lacks: metadata, scales, and chunks that are absent or empty."""
    metadata = read_metadata(node)
    if not metadata or (node / DAMAGE_FLAG).exists():
        yield node
    elif "shape" in metadata:
        yield from (chunk for chunk in _chunk_files(node, metadata) if not chunk.is_file() or not chunk.stat().st_size)
    else:
        members = scales_of(node) or [entry.name for entry in node.glob("[!.]*/")]
        for name in members:
            yield from lost_files(node / name)


def check_complete(node: Path) -> None:
    """Raise `DamagedResult` unless a group or an array has all its files."""
    if lost := next(lost_files(node), None):
        raise DamagedResult(lost)


def flag_damage(path: Path) -> DamagedResult:
    """Leave the flag in the nearest array or group around a path, and return the error to raise."""
    nearest = next((folder for folder in (path, *path.parents) if read_metadata(folder)), None)
    if nearest and (is_array(nearest) or "voxmill" in read_metadata(nearest).get("attributes", {})):
        with suppress(OSError):
            (nearest / DAMAGE_FLAG).touch()
    return DamagedResult(path)


def _chunk_files(array: Path, metadata: dict[str, Any]) -> Iterator[Path]:
    if metadata["zarr_format"] == 2:
        folder = array
        chunk = metadata["chunks"]
    else:
        folder = array / "c"
        chunk = metadata["chunk_grid"]["configuration"]["chunk_shape"]
    counts = [-(-side // max(length, 1)) for side, length in zip(metadata["shape"], chunk)]
    for place in itertools.product(*map(range, counts)):
        yield folder.joinpath(*map(str, place))
