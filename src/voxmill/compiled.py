"""Hot loops, compiled by numba. Importing it takes a third of a second, which planning must not spend."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function compiled by numba. It must meet no NaN.

    The machine code is kept on disk, wherever there is a place to write it.
    """
    kernel = numba.njit(function, nogil=True, error_model="numpy", fastmath={"nnan", "nsz"})
    with suppress(RuntimeError):
        kernel.enable_caching()
    return kernel
