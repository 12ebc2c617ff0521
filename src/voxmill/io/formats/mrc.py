"""Reading MRC2014, and IMOD's older variant of it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import mrcfile
import numpy as np

from voxmill.io.stored import Request, StoredArray, wrap_read_errors

# IMOD writes this stamp at that byte of the header, followed by a word of flags.
_IMOD_STAMP = 1146047817
_IMOD_WORDS_AT = 152
# The bits of those flags.
_SIGNED_BYTES = 1
_STANDARD_ORIGIN = 4


@contextmanager
def open_array(request: Request) -> Iterator[StoredArray]:
    """Open the array of an MRC file as a memory map."""
    file = request.file
    # Many programs leave out the format's own stamps. That is let pass, but a lack of data is an error.
    with wrap_read_errors(file), warnings.catch_warnings(action="ignore"):
        mrc = mrcfile.mmap(file, permissive=True)
    with mrc:
        with wrap_read_errors(file):
            if mrc.data is None:
                raise ValueError("it is cut short, or its header is not MRC's")
            stored = _placed(mrc.data, mrc.header, file)
            if stored.data.dtype == np.int8 and _has_unsigned_bytes(mrc.header):
                stored = replace(stored, data=stored.data.view(np.uint8), reading="unsigned")
        yield stored


def _imod_flags(header: Any) -> int | None:
    """Return IMOD's flags, or `None` if another program wrote the file."""
    stamp, flags = np.frombuffer(header.tobytes(), header.mode.dtype, 2, _IMOD_WORDS_AT)
    return int(flags) if stamp == _IMOD_STAMP else None


def _has_unsigned_bytes(header: Any) -> bool:
    """Return whether the bytes of a file without IMOD's flags are unsigned, as they mostly were before MRC2014."""
    if _imod_flags(header) is not None or header.dmin < 0:
        return False
    return bool(header.dmax > np.iinfo(np.int8).max or not header.nversion)


def _placed(data: np.ndarray, header: Any, file: Path) -> StoredArray:
    """Return the array with the axes, voxel size and offset that its header states."""
    flags = _imod_flags(header)
    if flags is None:
        flags = _SIGNED_BYTES | _STANDARD_ORIGIN
    if data.dtype == np.int8 and not flags & _SIGNED_BYTES:
        data = data.view(np.uint8)

    # Sections, rows and columns each lie along one of x, y and z.
    along = [int(header.maps), int(header.mapr), int(header.mapc)]
    axes = "".join("xyz"[number - 1] for number in along) if sorted(along) == [1, 2, 3] else "zyx"
    starts = dict(zip(axes, (header.nzstart, header.nystart, header.nxstart)))
    axes = axes[-data.ndim :]
    size = [float(header.cella[axis]) / (int(header[f"m{axis}"]) or np.inf) for axis in axes]
    stored_axes = f"t{axes}" if data.ndim == 4 else axes
    if set(size) <= {0, 1}:
        # Programs write these sizes when they do not know the real ones.
        return StoredArray(data, axes=stored_axes, content=(file,))
    origin = [float(header.origin[axis]) * (1 if flags & _STANDARD_ORIGIN else -1) for axis in axes]
    offset = origin if any(origin) else [starts[axis] * length for axis, length in zip(axes, size)]
    return StoredArray(data, "", stored_axes, tuple(size), tuple(offset) if any(offset) else None, "Å", (file,))
