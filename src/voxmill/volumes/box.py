"""Half-open boxes of voxels."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

Point = tuple[int, ...]


@dataclass(frozen=True)
class Box:
    start: Point
    stop: Point

    @staticmethod
    def of(shape: Sequence[int]) -> "Box":
        return Box((0,) * len(shape), tuple(shape))

    @property
    def shape(self) -> Point:
        return tuple(map(operator.sub, map(max, self.start, self.stop), self.start))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def index(self) -> tuple:
        """Selects the box from the last axes of an array, so that channels pass through."""
        return (..., *map(slice, self.start, map(max, self.start, self.stop)))

    def lies_within(self, shape: Sequence[int]) -> bool:
        return min(self.start) >= 0 and all(map(operator.le, self.stop, shape))

    def shift(self, by: Sequence[int]) -> "Box":
        return Box(_add(self.start, by), _add(self.stop, by))

    def grow(self, margin: Sequence[int]) -> "Box":
        return Box(_add(self.start, [-m for m in margin]), _add(self.stop, margin))

    def relative_to(self, outer: "Box") -> "Box":
        return self.shift([-start for start in outer.start])

    def centre(self, shape: Sequence[int]) -> "Box":
        """The box of that shape with the same centre."""
        return Box.of(shape).shift([a + (n - m) // 2 for a, n, m in zip(self.start, self.shape, shape)])

    def __and__(self, other: "Box") -> "Box":
        return Box(tuple(map(max, self.start, other.start)), tuple(map(min, self.stop, other.stop)))

    def blocks(self, shape: Sequence[int]) -> Iterator["Box"]:
        """Tile the box; the last blocks along each axis are cut to fit.

        >>> [block.shape for block in Box.of((5,)).blocks((2,))]
        [(2,), (2,), (1,)]
        """
        for corner in itertools.product(*map(range, self.start, self.stop, shape)):
            yield Box.of(shape).shift(corner) & self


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


def round_up(sides: Sequence[int], step: Sequence[int]) -> Point:
    return tuple(math.ceil(side / multiple) * multiple for side, multiple in zip(sides, step))


def edge_ends(shape: Sequence[int], offset: Sequence[int]) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """The voxels `p`, and `p + offset`, of all edges that have both ends inside the shape."""
    spans = [(max(-o, 0), max(o, 0), max(side - abs(o), 0)) for side, o in zip(shape, offset, strict=True)]
    return tuple(slice(a, a + n) for a, _, n in spans), tuple(slice(b, b + n) for _, b, n in spans)


def _add(point: Sequence[int], vector: Sequence[int]) -> Point:
    return tuple([int(a + b) for a, b in zip(point, vector, strict=True)])
