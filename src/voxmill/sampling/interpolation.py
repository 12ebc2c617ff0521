"""The values of a volume at places off its grid."""

from collections.abc import Callable

import numpy as np

from voxmill.compiled import compiled
from voxmill.volumes.box import Box, Point


class Places:
    """`coordinates` count in voxels from `origin`, and have the components along their first axis."""

    def __init__(self, coordinates: np.ndarray, origin: Point) -> None:
        self.coordinates = np.ascontiguousarray(coordinates)
        self.origin = origin
        flat = self.coordinates.reshape(len(origin), -1)
        ends = np.floor([flat.min(axis=1), flat.max(axis=1) + 2]).astype(int).tolist()
        self.box = Box(*map(tuple, ends)).shift(origin)

    def nearest(self, values: np.ndarray, box: Box) -> np.ndarray:
        """From an array of that box, with any channels. Outside it, the result is 0."""
        return self._gather(_nearest, values, box)

    def linear(self, values: np.ndarray) -> np.ndarray:
        """From an array of `self.box`."""
        return self._gather(_linear, values, self.box)

    def _gather(self, loop: Callable, values: np.ndarray, box: Box) -> np.ndarray:
        ndim = len(self.origin)
        shape = self.coordinates.shape[1:]
        channels = np.ascontiguousarray(values).reshape(-1, *[1] * (3 - ndim), *box.shape)
        corner = np.subtract([0] * (3 - ndim) + list(self.origin), [0] * (3 - ndim) + list(box.start))
        result = np.zeros((len(channels), self.coordinates[0].size), values.dtype)
        for channel, found in zip(channels, result):
            loop(channel, self.coordinates.reshape(ndim, -1), corner.astype(np.float32), found)
        return result.reshape(*values.shape[:-ndim], *shape)


@compiled
def _nearest(values: np.ndarray, places: np.ndarray, corner: np.ndarray, result: np.ndarray) -> None:
    depth, height, width = values.shape
    cz, cy, cx = corner + np.float32(0.5)
    zs = places[0]
    ys = places[-2]
    xs = places[-1]
    flat = len(places) == 2
    for n in range(len(result)):
        z = cz if flat else zs[n] + cz
        y = ys[n] + cy
        x = xs[n] + cx
        if 0 <= z < depth and 0 <= y < height and 0 <= x < width:
            result[n] = values[np.uint32(z), np.uint32(y), np.uint32(x)]


@compiled
def _linear(values: np.ndarray, places: np.ndarray, corner: np.ndarray, result: np.ndarray) -> None:
    depth, height, width = values.shape
    cz, cy, cx = corner
    zs = places[0]
    ys = places[-2]
    xs = places[-1]
    flat = len(places) == 2
    for n in range(len(result)):
        z = cz if flat else zs[n] + cz
        y = ys[n] + cy
        x = xs[n] + cx
        k = min(int(z), depth - 1)
        j = min(int(y), height - 2)
        i = min(int(x), width - 2)
        dz = z - np.float32(k)
        dy = y - np.float32(j)
        dx = x - np.float32(i)
        value = _bilinear(values, k, j, i, dy, dx)
        if dz > 0 and k + 1 < depth:
            value += dz * (_bilinear(values, k + 1, j, i, dy, dx) - value)
        result[n] = value


@compiled
def _bilinear(values: np.ndarray, k: int, j: int, i: int, dy: float, dx: float) -> float:
    above = values[k, j, i] + dx * (values[k, j, i + 1] - values[k, j, i])
    below = values[k, j + 1, i] + dx * (values[k, j + 1, i + 1] - values[k, j + 1, i])
    return above + dy * (below - above)
