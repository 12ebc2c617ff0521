"""Zarr that never reads a lost chunk as zeros, and whose chunks are on the disk once they are written."""

from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.storage import LocalStore

from voxmill.files import flush, refresh_nfs_cache
from voxmill.volumes.completeness import METADATA_FILES, flag_damage

ALL_CHUNKS: Any = {"write_empty_chunks": True}
"""The `config` of every array that is written."""
# A header starts with the version, and ends with the compressed length.
BLOSC_VERSION, BLOSC_HEADER = 2, 16


class StrictStore(LocalStore):
    """A store that is read-only must have each chunk that is asked for."""

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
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
    """Blosc takes its header's word for how long a chunk is, and would decode whatever lies past a truncated one."""
    header = content[:BLOSC_HEADER].tobytes()
    if header[0] != BLOSC_VERSION:
        return False
    return len(header) < BLOSC_HEADER or int.from_bytes(header[-4:], "little") > len(content)


def _refresh_way_to(file: Path) -> None:
    """Another node may have written the file since this one last looked."""
    for folder in reversed(file.parents):
        refresh_nfs_cache(folder)
