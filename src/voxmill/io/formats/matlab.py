"""Reading the variables of MATLAB's `.mat` files, with the order of axes that they have in MATLAB: rows come first."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from scipy.io import loadmat, whosmat

from voxmill.io.lazy_arrays import LazyArray, Rearranged
from voxmill.io.stored import Request, StoredArray, choose, matching, wrap_read_errors
from voxmill.volumes.box import Box

# NumPy's type for each of MATLAB's classes that can hold an image.
_TYPES = {
    "double": "float64",
    "single": "float32",
    "logical": "uint8",
    **{name: name for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")},
}


class _Variable(LazyArray):
    """A variable of a file from before version 7.3, which is read whole at its first use."""

    def __init__(self, file: Path, name: str, shape: tuple[int, ...], dtype: str) -> None:
        super().__init__(shape, dtype)
        self.file = file
        self.name = name

    @cached_property
    def _values(self) -> np.ndarray:
        return loadmat(self.file, variable_names=[self.name])[self.name].astype(self.dtype, casting="same_kind")

    def read(self, box: Box) -> np.ndarray:
        return self._values[box.index]


def find_images(file: Path, wanted: str) -> list[str]:
    """Return the names of the wanted variables."""
    with _variables(file) as variables:
        return matching(file, variables, wanted) if wanted else [choose(file, variables, wanted)]


@contextmanager
def open_array(request: Request) -> Iterator[StoredArray]:
    """Open the requested variable, or the only one that can be an image."""
    with _variables(request.file) as variables:
        name = choose(request.file, variables, request.array)
        data = variables[name]
        axes = "yx".ljust(len(data.shape), "?")
        yield StoredArray(data, name, axes, content=(request.file,), decoded_whole=isinstance(data, _Variable))


@contextmanager
def _variables(file: Path) -> Iterator[dict[str, Any]]:
    """Open the numeric variables that are neither scalars nor vectors, by name."""
    variables: dict[str, Any] = {}

    def add(name: str, entry: Any) -> None:
        if isinstance(entry, h5py.Dataset) and entry.attrs.get("MATLAB_class", b"").decode() in _TYPES:
            # Version 7.3 is HDF5, with the axes reversed.
            variables[name] = Rearranged(entry, order=range(entry.ndim)[::-1])

    with ExitStack() as stack:
        with wrap_read_errors(file):
            if h5py.is_hdf5(file):
                stack.enter_context(h5py.File(file, "r")).visititems(add)
            else:
                for name, shape, matlab_class in whosmat(file):
                    if matlab_class in _TYPES:
                        variables[name] = _Variable(file, name, shape, _TYPES[matlab_class])
        yield {name: data for name, data in variables.items() if sum(side > 1 for side in data.shape) >= 2}
