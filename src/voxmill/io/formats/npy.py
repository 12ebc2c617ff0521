"""Reading NumPy's `.npy` files, and the masks in the `_seg.npy` files that Cellpose saves."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy_format

from voxmill.errors import UserError
from voxmill.io.stored import Request, StoredArray, wrap_read_errors


class _Inert:
    """What stands for every class and function that a pickle names. It only notes what it is given."""

    arguments: tuple = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    """An unpickler that imports and calls nothing, not even NumPy's own functions."""

    def find_class(self, module: str, name: str) -> type:
        return _Inert


@contextmanager
def open_array(request: Request) -> Iterator[StoredArray]:
    """Open a file's array as a memory map, or read the masks of Cellpose's."""
    file = request.file
    with wrap_read_errors(file), file.open("rb") as opened:
        is_first_version = npy_format.read_magic(opened) == (1, 0)
        read_header = npy_format.read_array_header_1_0 if is_first_version else npy_format.read_array_header_2_0
        _, _, dtype = read_header(opened)
        data = _read_masks(file, opened) if dtype.hasobject else np.load(file, mmap_mode="r", allow_pickle=False)
    yield StoredArray(data, content=(file,), decoded_whole=dtype.hasobject)


def _read_masks(file: Path, pickled: BinaryIO) -> np.ndarray:
    """Return the entry `masks` of a pickled dict, rebuilt from the shape, type and bytes that NumPy pickles."""
    try:
        *_, (content,) = _InertUnpickler(pickled).load().state
        _, shape, dtype, is_fortran, values = content["masks"].state
        byte_order = dtype.state[1]
        return np.frombuffer(values, byte_order + dtype.arguments[0]).reshape(shape, order="F" if is_fortran else "C")
    except (AttributeError, EOFError, LookupError, TypeError, ValueError, pickle.UnpicklingError):
        raise UserError(
            f"{file} holds pickled Python objects, among which voxmill finds no masks of Cellpose's. Save the array "
            "alone. In Cellpose, that is File > Save masks as PNG/tif."
        ) from None
