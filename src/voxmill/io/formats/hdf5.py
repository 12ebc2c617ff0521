"""Reading and writing HDF5.

In writing, a full disk gives one error, and arrays that voxmill did not write are left as they are.
"""

import glob
import io
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import h5py

from voxmill.errors import UserError
from voxmill.files import atomic_write
from voxmill.io.formats import bigdataviewer
from voxmill.io.stored import Request, StoredArray, choose, from_attributes, matching, wrap_read_errors


def find_images(file: Path, wanted: str) -> list[str]:
    """Return the paths of the arrays that a pattern matches, or the images of a file of BigDataViewer's."""
    with wrap_read_errors(file), h5py.File(file, "r") as root:
        if _is_for_bigdataviewer(root, wanted):
            return bigdataviewer.find_images(file, wanted)
        return matching(file, _arrays(root), wanted) if glob.has_magic(wanted) else [wanted]


@contextmanager
def open_array(request: Request) -> Iterator[StoredArray]:
    """Open the requested array of an HDF5 file, or its only one."""
    file, array, _ = request
    with ExitStack() as stack:
        with wrap_read_errors(file):
            root = stack.enter_context(h5py.File(file, "r"))
            if _is_for_bigdataviewer(root, array):
                stored = stack.enter_context(bigdataviewer.open_array(request))
            else:
                is_named = isinstance(root.get(array or "."), h5py.Dataset)
                stored = _described(root, array if is_named else choose(file, _arrays(root), array))
        yield stored


def _is_for_bigdataviewer(root: h5py.File, wanted: str) -> bool:
    """Return whether a name stands for whole images of BigDataViewer's, and not for one of the file's arrays."""
    return (not wanted or wanted.isdecimal()) and bigdataviewer.is_bigdataviewer(root)


def _described(root: h5py.File, name: str) -> StoredArray:
    dataset = root[name]
    require_filters(dataset)
    data = bigdataviewer.as_intended(dataset)
    stored = from_attributes(data, name, dataset.attrs)
    if "MATLAB_class" in dataset.attrs:
        # MATLAB has rows first, and saves its axes in reverse.
        stored = replace(stored, axes="xy".rjust(dataset.ndim, "?"))
    reading = "" if data is dataset else "unsigned"
    return replace(stored, content=files_holding(dataset), shares_file=True, reading=reading)


def files_holding(data: h5py.Dataset) -> tuple[Path, ...]:
    """Return the files that hold an array's values. Those of external links and virtual datasets are other files."""
    file = Path(data.file.filename)
    parts = [source.file_name for source in data.virtual_sources()] if data.is_virtual else []
    return (file, *(file.parent / part for part in sorted(set(parts) - {"."})))


def require_filters(data: h5py.Dataset) -> None:
    """Load the compression filters that an array needs, or raise a `UserError`.

    Blosc, Zstandard and others come with a package of their own, `hdf5plugin`.
    """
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


class _FailingQuietly(io.FileIO):
    """A file that only notes a failed write.

    HDF5 cannot close a file after one. It prints a traceback for each object that it tries to flush, or crashes.
    """

    failure: OSError | None = None

    def write(self, content: Any) -> int:
        remaining = memoryview(content).cast("B")
        length = len(remaining)
        try:
            while remaining and not self.failure:
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self.failure = error
        return length

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = self.failure or error
            return size or 0


@contextmanager
def writing_hdf5(path: Path, replaced: Iterable[str] = ()) -> Iterator[h5py.File]:
    """Yield a file that becomes `path` when it is whole. It has all that was there, except the `replaced` arrays."""
    with atomic_write(path) as partial:
        is_update = path.is_file() and h5py.is_hdf5(path)
        if is_update:
            shutil.copy(path, partial)
        with _FailingQuietly(partial, "r+" if is_update else "w+") as raw:
            try:
                with h5py.File(raw, "r+" if is_update else "w") as file:
                    for name in replaced:
                        if name in file:
                            del file[name]
                    yield file
            finally:
                if raw.failure:
                    raise raw.failure


def check_replaceable(path: Path, names: Iterable[str], is_own: Callable[[h5py.Dataset], bool]) -> None:
    """Refuse a file in which something that voxmill did not write has one of those names, or is in their way."""
    if not path.exists():
        return
    if not h5py.is_hdf5(path):
        raise UserError(f"{path} is no HDF5 file, so voxmill did not write it. Name another output, or delete it.")
    with h5py.File(path) as file:
        for name in names:
            entry = file.get(name)
            groups = [file.get(parent.as_posix()) for parent in Path(name).parents[:-1]]
            is_free = entry is None or (isinstance(entry, h5py.Dataset) and is_own(entry))
            if not is_free or any(isinstance(group, h5py.Dataset) for group in groups):
                raise UserError(
                    f'{path} holds a "{name}" that voxmill did not write, and --overwrite replaces only its own '
                    "results. Name another output."
                )
