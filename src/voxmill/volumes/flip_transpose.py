"""Mirrors and axis swaps: the turns that take a voxel grid onto itself."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from voxmill.volumes.box import Point

AxisGroups = Sequence[Sequence[int]]


@dataclass(frozen=True)
class FlipTranspose:
    """Axis `i` of the result is axis `order[i]` of the original, reversed where `mirrored[i]`."""

    order: tuple[int, ...]
    mirrored: tuple[bool, ...]

    @staticmethod
    def identity(ndim: int) -> "FlipTranspose":
        return FlipTranspose(tuple(range(ndim)), (False,) * ndim)

    def apply(self, array: np.ndarray) -> np.ndarray:
        """Turn the last axes like an image; leading axes are channels."""
        lead = array.ndim - len(self.order)
        swapped = array.transpose(*range(lead), *(lead + axis for axis in self.order))
        return swapped[tuple([slice(None, None, -1 if flip else 1) for flip in (False,) * lead + self.mirrored])]

    def source_vector(self, vector: Sequence[int]) -> Point:
        """The vector in the original that the turn takes to this one.

        >>> FlipTranspose(order=(1, 0), mirrored=(True, False)).source_vector((4, 1))
        (1, -4)
        """
        source = [0] * len(self.order)
        for axis, flip, length in zip(self.order, self.mirrored, vector):
            source[axis] = -length if flip else length
        return tuple(source)

    def place(self, voxel: Sequence[int], shape: Sequence[int]) -> Point:
        """Where that voxel of an array of that shape comes to lie."""
        return tuple(shape[a] - 1 - voxel[a] if flip else voxel[a] for a, flip in zip(self.order, self.mirrored))

    def source_shape(self, shape: Sequence[int]) -> Point:
        return tuple(map(abs, self.source_vector(shape)))


def swappable_axes(voxel_size: Sequence[float]) -> list[list[int]]:
    """
    >>> swappable_axes((40, 4, 4))
    [[0], [1, 2]]
    """
    groups: dict[float, list[int]] = {}
    for axis, size in enumerate(voxel_size):
        groups.setdefault(size, []).append(axis)
    return list(groups.values())
