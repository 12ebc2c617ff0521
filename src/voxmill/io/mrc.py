"""MRC2014, and IMOD's older variant of it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mrcfile
import numpy as np

from voxmill.io.stored import StoredArray, wrap_read_errors

_IMOD_STAMP = 1146047817
_IMOD_WORDS_AT = 152
_SIGNED_BYTES = 1
_STANDARD_ORIGIN = 4


@contextmanager
def open_array(file: Path, array: str) -> Iterator[StoredArray]:
    # Many programs leave out the format's own stamps. That is only a warning, but a lack of data is none.
    with wrap_read_errors(file), warnings.catch_warnings(action="ignore"):
        mrc = mrcfile.mmap(file, permissive=True)
    with mrc:
        with wrap_read_errors(file):
            if mrc.data is None:
                raise ValueError("it is cut short, or its header is not MRC's")
            stored = _placed(mrc.data, mrc.header, file)
        yield stored


def _placed(data: np.ndarray, header: Any, file: Path) -> StoredArray:
    stamp, flags = np.frombuffer(header.tobytes(), header.mode.dtype, 2, _IMOD_WORDS_AT)
    flags = flags if stamp == _IMOD_STAMP else _SIGNED_BYTES | _STANDARD_ORIGIN
    if data.dtype == np.int8 and not flags & _SIGNED_BYTES:
        data = data.view(np.uint8)

    # Sections, rows and columns each lie along one of x, y and z.
    along = [int(header.maps), int(header.mapr), int(header.mapc)]
    axes = "".join("xyz"[number - 1] for number in along) if sorted(along) == [1, 2, 3] else "zyx"
    starts = dict(zip(axes, (header.nzstart, header.nystart, header.nxstart)))
    axes = axes[-data.ndim :]
    size = [float(header.cella[axis]) / (int(header[f"m{axis}"]) or np.inf) for axis in axes]
    if set(size) <= {0, 1}:
        # What programs write when they do not know.
        return StoredArray(data, axes="t" * (data.ndim == 4) + axes, content=(file,))
    origin = [float(header.origin[axis]) * (1 if flags & _STANDARD_ORIGIN else -1) for axis in axes]
    offset = origin if any(origin) else [starts[axis] * length for axis, length in zip(axes, size)]
    return StoredArray(
        data, "", "t" * (data.ndim == 4) + axes, tuple(size), tuple(offset) if any(offset) else None, "Å", (file,)
    )
