"""Writing HDF5: a full disk as one error, and other people's arrays left as they are."""

import io
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py

from voxmill.errors import UserError
from voxmill.files import atomic_write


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
