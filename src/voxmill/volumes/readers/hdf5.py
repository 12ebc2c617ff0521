"""HDF5."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py

from voxmill.volumes.readers.stored import Stored, choose, decoding, from_attributes


@contextmanager
def open_array(file: Path, array: str) -> Iterator[Stored]:
    with ExitStack() as stack:
        with decoding(file):
            root = stack.enter_context(h5py.File(file, "r"))
            name = array if isinstance(root.get(array or "."), h5py.Dataset) else choose(file, _arrays(root), array)
            stored = from_attributes(root[name], name, root[name].attrs)
            stored = replace(stored, content=_content(root[name]), shares_file=True)
        yield stored


def _content(data: h5py.Dataset) -> tuple[Path, ...]:
    """External links and virtual datasets keep their values in other files."""
    file = Path(data.file.filename)
    parts = [source.file_name for source in data.virtual_sources()] if data.is_virtual else []
    return (file, *(file.parent / part for part in sorted(set(parts) - {"."})))


def _arrays(root: h5py.File) -> dict[str, Any]:
    names: list[str] = []
    root.visit(names.append)
    return {name: root[name] for name in names if isinstance(root[name], h5py.Dataset)}
