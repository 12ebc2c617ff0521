"""Half-open boxes of voxels."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

Point = tuple[int, ...]


@dataclass(frozen=True)
class Box:
    """A box of voxels from `start` up to, but not including, `stop`. It is empty where `stop` is not past `start`."""

    start: Point
    stop: Point

    @staticmethod
    def of(shape: Sequence[int]) -> "Box":
        """Return the box of that shape at the origin."""
        return Box((0,) * len(shape), tuple(shape))

    @property
    def shape(self) -> Point:
        """The box's length along each axis, which is never negative."""
        return tuple(map(operator.sub, map(max, self.start, self.stop), self.start))

    @property
    def size(self) -> int:
        """The number of voxels in the box."""
        return math.prod(self.shape)

    @property
    def index(self) -> tuple:
        """The index that selects the box from the last axes of an array, so that channels pass through."""
        return (..., *map(slice, self.start, map(max, self.start, self.stop)))

    def lies_within(self, shape: Sequence[int]) -> bool:
        """Return whether the box lies wholly within an array of that shape."""
        return min(self.start) >= 0 and all(map(operator.le, self.stop, shape))

    def shift(self, by: Sequence[int]) -> "Box":
        """Return the box moved by a vector."""
        return Box(_add(self.start, by), _add(self.stop, by))

    def grow(self, margin: Sequence[int]) -> "Box":
        """Return the box with a margin added on both sides of each axis."""
        return Box(_add(self.start, [-length for length in margin]), _add(self.stop, margin))

    def relative_to(self, outer: "Box") -> "Box":
        """Return the box as counted from the corner of another."""
        return self.shift([-start for start in outer.start])

    def centre(self, shape: Sequence[int]) -> "Box":
        """Return the box of that shape with the same centre."""
        return Box.of(shape).shift(
            [start + (outer - inner) // 2 for start, outer, inner in zip(self.start, self.shape, shape)]
        )

    def middle_section(self, sides: Sequence[int]) -> "Box":
        """Return the box at its centre that has those two sides along y and x, and is one voxel thick otherwise."""
        thickness = [1 for _ in self.shape[:-2]]
        return self.centre([*thickness, *sides])

    def __and__(self, other: "Box") -> "Box":
        """Return the intersection of two boxes."""
        return Box(tuple(map(max, self.start, other.start)), tuple(map(min, self.stop, other.stop)))

    def blocks(self, shape: Sequence[int]) -> Iterator["Box"]:
        """Yield the blocks of that shape that tile the box. The last ones along each axis are cut to fit.

        >>> [block.shape for block in Box.of((5,)).blocks((2,))]
        [(2,), (2,), (1,)]
        """
        for corner in itertools.product(*map(range, self.start, self.stop, shape)):
            yield Box.of(shape).shift(corner) & self


def bounding_box(mask: np.ndarray) -> Box:
    """Return the smallest box that holds all true values of an array. It is empty if there are none.

    >>> bounding_box(np.array([[0, 1, 1], [0, 0, 0]], bool))
    Box(start=(0, 1), stop=(1, 3))
    """
    if not mask.any():
        return Box.of([0] * mask.ndim)
    axes = range(mask.ndim)
    places = [np.flatnonzero(mask.any(axis=tuple(set(axes) - {axis}))) for axis in axes]
    return Box(tuple(int(along[0]) for along in places), tuple(int(along[-1]) + 1 for along in places))


def halve_to_fit(shape: Sequence[int], voxels: int) -> Point:
    """Halve the longest side until the shape holds at most that many voxels.

    >>> halve_to_fit((20, 1000, 1000), 2_000_000)
    (20, 250, 250)
    """
    sides = list(shape)
    while math.prod(sides) > voxels:
        longest = sides.index(max(sides))
        sides[longest] = math.ceil(sides[longest] / 2)
    return tuple(sides)


def round_up(sides: Sequence[int], multiples: Sequence[int]) -> Point:
    """Round each side up to a multiple of the corresponding number."""
    return tuple(math.ceil(side / multiple) * multiple for side, multiple in zip(sides, multiples))


def along_axis(values: np.ndarray, axis: int, ndim: int) -> np.ndarray:
    """Return a vector in a shape that broadcasts along that axis of an array with `ndim` axes.

    >>> along_axis(np.arange(4), axis=1, ndim=3).shape
    (1, 4, 1)
    """
    shape = [1] * ndim
    shape[axis] = len(values)
    return values.reshape(shape)


def edge_ends(shape: Sequence[int], offset: Sequence[int]) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """Return the slices of the voxels `p`, and of `p + offset`, for all edges with both ends inside the shape."""
    sources = []
    targets = []
    for side, length in zip(shape, offset, strict=True):
        count = max(side - abs(length), 0)
        source_start = max(-length, 0)
        target_start = max(length, 0)
        sources.append(slice(source_start, source_start + count))
        targets.append(slice(target_start, target_start + count))
    return tuple(sources), tuple(targets)


def _add(point: Sequence[int], vector: Sequence[int]) -> Point:
    return tuple([int(coordinate + length) for coordinate, length in zip(point, vector, strict=True)])
