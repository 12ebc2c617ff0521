"""Flips and transposes: the transformations that take a voxel grid onto itself."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from voxmill.volumes.box import Point

AxisGroups = Sequence[Sequence[int]]
# From this many voxels on, a volume does not fit the processor's cache.
LARGE_VOLUME = 2**18


@dataclass(frozen=True)
class FlipTranspose:
    """A transpose of the axes, followed by a flip of some of them.

    Axis `i` of the result is axis `order[i]` of the original, reversed where `mirrored[i]`.
    """

    order: tuple[int, ...]
    mirrored: tuple[bool, ...]

    @staticmethod
    def identity(ndim: int) -> "FlipTranspose":
        """Return the transformation that changes nothing."""
        return FlipTranspose(tuple(range(ndim)), (False,) * ndim)

    def apply(self, array: np.ndarray) -> np.ndarray:
        """Return a view of an array with its last axes transposed and flipped. Leading axes are channels."""
        leading = array.ndim - len(self.order)
        transposed = array.transpose(*range(leading), *(leading + axis for axis in self.order))
        return transposed[tuple([slice(None, None, -1 if flip else 1) for flip in (False,) * leading + self.mirrored])]

    def copy(self, array: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Return what `apply` does as a contiguous array, or write it to `out`."""
        view = self.apply(array)
        out = np.empty(view.shape, view.dtype) if out is None else out
        if len(self.order) < 3 or self.order[-1] != 0 or math.prod(view.shape[-3:]) < LARGE_VOLUME:
            out[...] = view
            return out
        # Each row of the result runs across all sections. It is four times as fast to gather one plane at a time, in
        # the order that it is stored in, and to transpose that within the cache.
        across_planes = self.order.index(1) - 3
        for plane, target in zip(np.moveaxis(view, across_planes, 0), np.moveaxis(out, across_planes, 0)):
            target[...] = plane.copy(order="K")
        return out

    def copy_binary(self, channels: Sequence[np.ndarray], out: np.ndarray) -> None:
        """Write channels of uint8 that hold only 0 and 1 to `out`, as `copy` would. Eight move at once, as bits."""
        for first in range(0, len(channels), 8):
            packed = np.zeros_like(channels[first], order="C")
            for channel in reversed(channels[first : first + 8]):
                packed += packed
                packed += channel
            packed = self.copy(packed)
            for bit, target in enumerate(out[first : first + 8]):
                np.not_equal(packed & (1 << bit), 0, out=target.view(bool))

    def source_vector(self, vector: Sequence[int]) -> Point:
        """Return the vector in the original that the transformation takes to this one.

        >>> FlipTranspose(order=(1, 0), mirrored=(True, False)).source_vector((4, 1))
        (1, -4)
        """
        source = [0] * len(self.order)
        for axis, flip, length in zip(self.order, self.mirrored, vector):
            source[axis] = -length if flip else length
        return tuple(source)

    def place(self, voxel: Sequence[int], shape: Sequence[int]) -> Point:
        """Return where a voxel of an array of that shape comes to lie."""
        return tuple(
            shape[axis] - 1 - voxel[axis] if flip else voxel[axis] for axis, flip in zip(self.order, self.mirrored)
        )

    def source_shape(self, shape: Sequence[int]) -> Point:
        """Return the shape of the original that the transformation takes to this shape."""
        return tuple(map(abs, self.source_vector(shape)))


def swappable_axes(voxel_size: Sequence[float]) -> list[list[int]]:
    """Group the axes by their voxel size. Those in one group may be transposed with each other.

    >>> swappable_axes((40, 4, 4))
    [[0], [1, 2]]
    """
    groups: dict[float, list[int]] = {}
    for axis, size in enumerate(voxel_size):
        groups.setdefault(size, []).append(axis)
    return list(groups.values())
