"""Interpolating the values of a volume at places off its grid."""

from collections.abc import Callable

import numpy as np

from voxmill.compiled import compiled
from voxmill.volumes.box import Box, Point


class Places:
    """Places off the voxel grid, at which arrays are interpolated.

    `coordinates` count in voxels from `origin`, and have the components along their first axis. `box` holds all voxels
    that the interpolation needs.
    """

    def __init__(self, coordinates: np.ndarray, origin: Point) -> None:
        self.coordinates = np.ascontiguousarray(coordinates)
        self.origin = origin
        flat = self.coordinates.reshape(len(origin), -1)
        ends = np.floor([flat.min(axis=1), flat.max(axis=1) + 2]).astype(int).tolist()
        self.box = Box(*map(tuple, ends)).shift(origin)

    def nearest(self, values: np.ndarray, box: Box) -> np.ndarray:
        """Return the nearest values from an array that covers `box`, with any channels. Outside it, they are 0."""
        return self._gather(_nearest, values, box)

    def linear(self, values: np.ndarray) -> np.ndarray:
        """Return the linearly interpolated values from an array that covers `self.box`."""
        return self._gather(_linear, values, self.box)

    def _gather(self, loop: Callable, values: np.ndarray, box: Box) -> np.ndarray:
        """Run a compiled loop over each channel. The loops are 3D, so a 2D array becomes one section."""
        ndim = len(self.origin)
        shape = self.coordinates.shape[1:]
        channels = np.ascontiguousarray(values).reshape(-1, *[1] * (3 - ndim), *box.shape)
        corner = np.subtract([0] * (3 - ndim) + list(self.origin), [0] * (3 - ndim) + list(box.start))
        result = np.zeros((len(channels), self.coordinates[0].size), values.dtype)
        for channel, gathered in zip(channels, result):
            loop(channel, self.coordinates.reshape(ndim, -1), corner.astype(np.float32), gathered)
        return result.reshape(*values.shape[:-ndim], *shape)


@compiled
def _nearest(values: np.ndarray, places: np.ndarray, corner: np.ndarray, result: np.ndarray) -> None:
    depth, height, width = values.shape
    cz, cy, cx = corner + np.float32(0.5)
    zs = places[0]
    ys = places[-2]
    xs = places[-1]
    is_2d = len(places) == 2
    for index in range(len(result)):
        z = cz if is_2d else zs[index] + cz
        y = ys[index] + cy
        x = xs[index] + cx
        if 0 <= z < depth and 0 <= y < height and 0 <= x < width:
            result[index] = values[np.uint32(z), np.uint32(y), np.uint32(x)]


@compiled
def _linear(values: np.ndarray, places: np.ndarray, corner: np.ndarray, result: np.ndarray) -> None:
    depth, height, width = values.shape
    cz, cy, cx = corner
    zs = places[0]
    ys = places[-2]
    xs = places[-1]
    is_2d = len(places) == 2
    for index in range(len(result)):
        z = cz if is_2d else zs[index] + cz
        y = ys[index] + cy
        x = xs[index] + cx
        section = min(int(z), depth - 1)
        row = min(int(y), height - 2)
        column = min(int(x), width - 2)
        dz = z - np.float32(section)
        dy = y - np.float32(row)
        dx = x - np.float32(column)
        value = _bilinear(values, section, row, column, dy, dx)
        if dz > 0 and section + 1 < depth:
            value += dz * (_bilinear(values, section + 1, row, column, dy, dx) - value)
        result[index] = value


@compiled
def _bilinear(values: np.ndarray, section: int, row: int, column: int, dy: float, dx: float) -> float:
    above = values[section, row, column] + dx * (values[section, row, column + 1] - values[section, row, column])
    below = values[section, row + 1, column] + dx * (
        values[section, row + 1, column + 1] - values[section, row + 1, column]
    )
    return above + dy * (below - above)
