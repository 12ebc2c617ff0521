"""Arrays that read only what is asked of them, from which the readers put a file's image together.

Like the arrays of h5py and Zarr, they have a shape and a type, and take an index of integers and slices.
"""

import itertools
import math
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from voxmill.volumes.box import Box, Point


class LazyArray(ABC):
    """An array whose subclass says how to read a box of it."""

    def __init__(self, shape: Sequence[int], dtype: DTypeLike) -> None:
        self.shape = tuple(map(int, shape))
        self.dtype = np.dtype(dtype)

    @abstractmethod
    def read(self, box: Box) -> np.ndarray:
        """Return the values in a box that has all the array's axes."""

    def __getitem__(self, index: Any) -> np.ndarray:
        parts = list(index) if isinstance(index, tuple) else [index]
        if Ellipsis not in parts:
            parts.append(Ellipsis)
        gap = parts.index(Ellipsis)
        parts[gap : gap + 1] = [slice(None)] * (len(self.shape) - len(parts) + 1)
        chosen = [range(side)[part] for side, part in zip(self.shape, parts, strict=True)]
        spans = [span if isinstance(span, range) else range(span, span + 1) for span in chosen]
        values = self.read(Box(tuple(span.start for span in spans), tuple(span.stop for span in spans)))
        return values[tuple(slice(None) if isinstance(span, range) else 0 for span in chosen)]


class Stacked(LazyArray):
    """Arrays of the shape `inner` as one array, with the axes `outer` in front. `part` returns the array at a place.

    >>> Stacked((3,), (2,), int, lambda place: np.full(2, place[0]))[1:, 0]
    array([1, 2])
    """

    def __init__(self, outer: Point, inner: Point, dtype: DTypeLike, part: Callable[[Point], Any]) -> None:
        super().__init__((*outer, *inner), dtype)
        self.outer = tuple(outer)
        self.part = part

    def read(self, box: Box) -> np.ndarray:
        """Read a box from each part that it reaches."""
        count = len(self.outer)
        inner = Box(box.start[count:], box.stop[count:])
        values = np.empty(box.shape, self.dtype)
        places = itertools.product(*map(range, box.start[:count], box.stop[:count]))
        for position, place in zip(np.ndindex(box.shape[:count]), places):
            values[position] = self._read_part(place, inner)
        return values

    def _read_part(self, place: Point, box: Box) -> np.ndarray:
        return self.part(place)[box.index[1:]]


class Planes(Stacked):
    """A stack whose parts can only be decoded whole.

    A volume is read in blocks, each of which needs a little of many planes. So a plane that is read in pieces is
    decoded once, into a temporary file.
    """

    def __init__(self, outer: Point, inner: Point, dtype: DTypeLike, part: Callable[[Point], np.ndarray]) -> None:
        super().__init__(outer, inner, dtype, part)
        self.decoded = set[Point]()

    @cached_property
    def _on_disk(self) -> np.ndarray:
        with tempfile.TemporaryFile() as file:
            return np.memmap(file, self.dtype, "w+", shape=self.shape)

    def _read_part(self, place: Point, box: Box) -> np.ndarray:
        if place not in self.decoded:
            if box.shape == self.shape[len(self.outer) :]:
                return self.part(place)
            self._on_disk[place] = self.part(place)
            self.decoded.add(place)
        return self._on_disk[place][box.index]


class Rearranged(LazyArray):
    """Another array, transposed to the `order` of its axes, with some axes `fixed` at an index and others `flipped`.

    >>> Rearranged(np.arange(12).reshape(2, 2, 3), order=(2, 1), fixed={0: 1}, flipped=[2])[:2]
    array([[ 8, 11],
           [ 7, 10]])
    """

    def __init__(
        self, data: Any, order: Sequence[int], fixed: Mapping[int, int] | None = None, flipped: Collection[int] = ()
    ) -> None:
        super().__init__([data.shape[axis] for axis in order], data.dtype)
        self.data = data
        self.order = order
        self.fixed = fixed or {}
        self.flipped = flipped

    def read(self, box: Box) -> np.ndarray:
        """Read the box of the other array that holds these values."""
        index: dict[int, int | slice] = dict(self.fixed)
        for axis, side, start, stop in zip(self.order, self.shape, box.start, box.stop):
            index[axis] = slice(side - stop, side - start) if axis in self.flipped else slice(start, stop)
        values = np.asarray(self.data[tuple(index[axis] for axis in sorted(index))])
        values = values.transpose(np.argsort(np.argsort(self.order)))
        return np.flip(values, tuple(self.order.index(axis) for axis in self.flipped))


class Unsigned(LazyArray):
    """Another array, whose signed integers are really the bits of unsigned ones."""

    def __init__(self, data: Any) -> None:
        super().__init__(data.shape, f"u{data.dtype.itemsize}")
        self.data = data

    def read(self, box: Box) -> np.ndarray:
        """Read a box, in which negative values wrap round."""
        return np.asarray(self.data[box.index[1:]]).astype(self.dtype)


def count_positions(shape: Sequence[int], letters: str) -> int:
    """Return how many images an array holds along its axes of positions, whose letter is p."""
    return math.prod(side for side, letter in zip(shape, letters) if letter == "p")


def image_at(data: Any, letters: str, position: int) -> tuple[Any, str]:
    """Return one image of a microscope's array, and its axes.

    Any number of axes may be of positions (p) or of channels (c). Several axes of channels, such as lasers and
    wavelengths, become one in front. Axes of length 1 are dropped, but for y and x.

    >>> image, axes = image_at(np.zeros((2, 1, 4, 8, 8, 3)), "ptcyxc", position=1)
    >>> image.shape, axes
    ((12, 8, 8), 'cyx')
    """
    idle = [axis for axis, letter in enumerate(letters) if data.shape[axis] == 1 and letter not in "yx"]
    of_positions = [axis for axis, letter in enumerate(letters) if letter == "p"]
    of_channels = [axis for axis, letter in enumerate(letters) if letter == "c" and axis not in idle]
    merged = of_channels if len(of_channels) > 1 else []
    kept = [axis for axis in range(len(letters)) if axis not in (*idle, *of_positions, *merged)]

    def indices(number: int, axes: list[int]) -> dict[int, int]:
        return dict(zip(axes, map(int, np.unravel_index(number, [data.shape[axis] for axis in axes]))))

    fixed = dict.fromkeys(idle, 0) | indices(position, of_positions)
    axes = "".join(letters[axis] for axis in kept)
    if not merged:
        return Rearranged(data, kept, fixed), axes
    channels = math.prod(data.shape[axis] for axis in merged)
    parts = [Rearranged(data, kept, fixed | indices(channel, merged)) for channel in range(channels)]
    return Stacked((channels,), parts[0].shape, data.dtype, lambda place: parts[place[0]]), f"c{axes}"
