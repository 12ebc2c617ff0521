"""HDF5."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import h5py

from voxmill.errors import UserError
from voxmill.volumes.readers.stored import StoredArray, choose, from_attributes, wrap_read_errors


@contextmanager
def open_array(file: Path, array: str) -> Iterator[StoredArray]:
    with ExitStack() as stack:
        with wrap_read_errors(file):
            root = stack.enter_context(h5py.File(file, "r"))
            name = array if isinstance(root.get(array or "."), h5py.Dataset) else choose(file, _arrays(root), array)
            require_filters(root[name])
            stored = from_attributes(root[name], name, root[name].attrs)
            stored = replace(stored, content=files_holding(root[name]), shares_file=True)
        yield stored


def files_holding(data: h5py.Dataset) -> tuple[Path, ...]:
    """External links and virtual datasets keep their values in other files."""
    file = Path(data.file.filename)
    parts = [source.file_name for source in data.virtual_sources()] if data.is_virtual else []
    return (file, *(file.parent / part for part in sorted(set(parts) - {"."})))


def require_filters(data: h5py.Dataset) -> None:
    """Blosc, Zstandard and others come with a package of their own."""
    properties = data.id.get_create_plist()
    for number, _, _, name in map(properties.get_filter, range(properties.get_nfilters())):
        if not h5py.h5z.filter_avail(number):
            with suppress(ImportError):
                import_module("hdf5plugin")
        if not h5py.h5z.filter_avail(number):
            raise UserError(
                f"{data.name} is compressed with {name.decode(errors='replace') or f'filter {number}'}, which h5py "
                "lacks. Run `pip install hdf5plugin`, or save it with gzip."
            )


def _arrays(root: h5py.File) -> dict[str, Any]:
    names: list[str] = []
    root.visit(names.append)
    return {name: root[name] for name in names if isinstance(root[name], h5py.Dataset)}
