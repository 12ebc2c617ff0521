"""NumPy's own files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from voxmill.volumes.readers.stored import Stored, decoding


@contextmanager
def open_array(file: Path, array: str) -> Iterator[Stored]:
    with decoding(file):
        data = np.load(file, mmap_mode="r", allow_pickle=False)
    yield Stored(data, content=(file,))
