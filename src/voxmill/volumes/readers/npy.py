"""NumPy's own files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from voxmill.volumes.readers.stored import StoredArray, wrap_read_errors


@contextmanager
def open_npy(file: Path, array: str) -> Iterator[StoredArray]:
    with wrap_read_errors(file):
        data = np.load(file, mmap_mode="r", allow_pickle=False)
    yield StoredArray(data, content=(file,))
