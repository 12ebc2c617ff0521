"""Resampling an array onto another grid of voxels, block by block."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from voxmill.volumes.box import Box, Point, along_axis

# The most old voxels that are read at once. A box that needs more is resampled in halves.
READ_AT_ONCE = 2**24


@dataclass(frozen=True)
class Resampling:
    """The relation between a new grid of voxels and an old one.

    Along each axis, new voxel `i` reaches from `i * ratio + shift` to `(i + 1) * ratio + shift` in old voxels.
    """

    ratio: tuple[float, ...]
    shift: tuple[float, ...]

    @staticmethod
    def by(ratio: Sequence[float]) -> "Resampling":
        """Return the resampling by these ratios that keeps the grid's corner."""
        return Resampling(tuple(ratio), (0.0,) * len(ratio))

    def read(self, read: Callable[[Box], np.ndarray], shape: Point, box: Box, smooth: bool) -> np.ndarray:
        """Return a box of the new grid, from an old array of that `shape` that `read` gives boxes of.

        The values keep their type. Ids take the old voxel at their centre. Intensities are `smooth`: they are weighed
        by a tent that is as wide as the larger voxels, which interpolates linearly and does not alias.
        """
        reach = np.multiply(box.shape, np.maximum(self.ratio, 1))
        if reach.prod() <= READ_AT_ONCE or box.size == 1:
            return self._read(read, shape, box, smooth)
        axis = int(np.argmax(reach * (np.array(box.shape) > 1)))
        halves = box.blocks([-(-side // 2) if index == axis else side for index, side in enumerate(box.shape)])
        return np.concatenate([self.read(read, shape, half, smooth) for half in halves], axis - len(shape))

    def _read(self, read: Callable[[Box], np.ndarray], shape: Point, box: Box, smooth: bool) -> np.ndarray:
        taps = [_taps(*along, smooth) for along in zip(box.start, box.stop, self.ratio, self.shift, shape)]
        needed = Box(
            tuple(int(indices.min()) for indices, _ in taps), tuple(int(indices.max()) + 1 for indices, _ in taps)
        )
        values = read(needed)
        dtype = values.dtype
        # For ids the order is free. Taking along the last axis is slowest, so that comes while the array is small.
        by_axis = list(enumerate(taps, start=-len(taps)))
        for axis, (places, weights) in by_axis if smooth or min(self.ratio) >= 1 else reversed(by_axis):
            if self.ratio[axis] == 1 and places.shape == (1, values.shape[axis]):
                # The voxels are the old ones, in their order.
                continue
            parts = (values.take(column, axis) for column in places - places.min())
            if len(places) == 1:
                values = next(parts)
            else:
                terms = (part * along_axis(row, axis, part.ndim) for part, row in zip(parts, weights))
                values = sum(terms)  # type: ignore[assignment]
        return (np.rint(values) if dtype.kind != "f" and values.dtype != dtype else values).astype(dtype, copy=False)


def halved(values: np.ndarray, factors: Point) -> np.ndarray:
    """Downsample quickly, for viewers, along each axis that has a factor of 2.

    Each pair of floats gives its mean, and each pair of ids gives its second.

    >>> halved(np.array([[1.0, 2.0, 3.0, 5.0]]), (1, 2)), halved(np.array([[1, 2, 3, 5]]), (1, 2))
    (array([[1.5, 4. ]]), array([[2, 5]]))
    """
    for axis in np.flatnonzero(np.equal(factors, 2)) - len(factors):
        before = (slice(None),) * (values.ndim + axis)
        first, second = (values[*before, start::2] for start in (0, 1))
        values = (first + second) / 2 if values.dtype.kind == "f" else second
    return values


def rounded(values: np.ndarray, step: float) -> np.ndarray:
    """Return values rounded to multiples of a step, or as they are if the step is 0.

    >>> rounded(np.array([0.3, -0.9]), 0.25).tolist()
    [0.25, -1.0]
    """
    return np.rint(values / step) * step if step else values


def _taps(start: int, stop: int, ratio: float, shift: float, side: int, smooth: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the old voxels that make the new ones along one axis, and their weights, each `(taps, new voxels)`."""
    centres = (np.arange(start, stop) + 0.5) * ratio + shift
    if not smooth or (ratio == 1 and shift % 1 == 0):
        return np.floor(centres + 1e-9).astype(int).clip(0, side - 1)[None], np.ones((1, len(centres)))
    radius = max(ratio, 1)
    places = np.ceil(centres - 0.5 - radius).astype(int) + np.arange(math.ceil(2 * radius) + 1)[:, None]
    weights = np.maximum(1 - np.abs(places + 0.5 - centres) / radius, 0)
    return places.clip(0, side - 1), (weights / weights.sum(0)).astype(np.float32)
