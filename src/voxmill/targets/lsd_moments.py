"""The moments of one object under a Gaussian window, and the descriptors that follow from them.

Each axis is filtered by a product with a banded matrix, and the ten moments share these passes: 3 + 6 + 10.
Offsets are counted from the window's centre, so float32 suffices.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from voxmill.compiled import compiled

# The least variance is in squared voxels, so that descriptors are the same in nanometres and in micrometres.
SMALLEST_VARIANCE = 1e-5
# The multiplications that take as long as the calls for one more tile.
TILE_OVERHEAD = 1e7
# The moments, by their power along z, y and x: the mass, three means, three variances and three covariances.
POWERS = ((0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1), (2, 0, 0), (0, 2, 0), (0, 0, 2), (1, 1, 0), (1, 0, 1), (0, 1, 1))

Spans = tuple[slice, ...]


class Window(NamedTuple):
    """A Gaussian window along one axis, in voxels."""

    sigma: float
    radius: int


class Tile(NamedTuple):
    """A part of an object's bounding box whose descriptors are computed at once."""

    wanted: Spans
    seen: Spans
    """The part of the object that windows around the wanted voxels reach."""

    @property
    def cost(self) -> float:
        """An estimate of the multiplications that the tile takes."""
        depth, height, width = (span.stop - span.start for span in self.wanted)
        seen_depth, seen_height, seen_width = (span.stop - span.start for span in self.seen)
        passes = 3 * seen_depth * seen_height + 6 * height * seen_height + 10 * height * width
        return TILE_OVERHEAD + depth * seen_width * passes + 200 * depth * height * width


def describe_object(inside: np.ndarray, wanted: Spans, windows: Sequence[Window], result: np.ndarray) -> None:
    """Write the object's descriptors within `wanted` to `result`, which has that shape and 10 or 6 channels."""
    sigmas = np.array([window.sigma for window in windows], np.float32)
    rows = _row_extents(inside)
    for tile in _tiles(rows, _tile(rows, wanted, windows), windows):
        corner = tuple(inner.start - outer.start for inner, outer in zip(tile.wanted, wanted))
        _describe(_moments(inside, tile, windows), inside[tile.wanted].copy(), sigmas, result, corner)


def _tile(rows: np.ndarray, spans: Spans, windows: Sequence[Window]) -> Tile | None:
    """Return the tile for the part of the object within those spans, or `None` if there is none."""
    wanted = _tightened(rows, spans)
    if not wanted:
        return None
    reach = tuple(
        slice(max(span.start - window.radius, 0), span.stop + window.radius) for span, window in zip(wanted, windows)
    )
    # There is no object outside its bounding box, so that needs no margin.
    return Tile(wanted, _tightened(rows, reach))


def _tiles(rows: np.ndarray, tile: Tile | None, windows: Sequence[Window]) -> Iterator[Tile]:
    """Yield the parts of a tile, halved for as long as that saves work: a long thin object fills little of its box."""
    if not tile:
        return
    if tile.cost <= 4 * TILE_OVERHEAD:
        yield tile
        return
    options = [[tile]]
    for axis, span in enumerate(tile.wanted):
        middle = (span.start + span.stop) // 2
        halves = (slice(span.start, middle), slice(middle, span.stop))
        parts = (_tile(rows, (*tile.wanted[:axis], half, *tile.wanted[axis + 1 :]), windows) for half in halves)
        options.append([part for part in parts if part])
    best = min(options, key=lambda parts: sum(part.cost for part in parts))
    if len(best) == 1:
        yield tile
    else:
        for part in best:
            yield from _tiles(rows, part, windows)


def _tightened(rows: np.ndarray, spans: Spans) -> Spans:
    """Return the spans shrunk to the object within them, or `()` if they hold nothing of it."""
    bounds = _bounds(rows, *(end for span in spans for end in (span.start, span.stop)))
    return tuple(map(slice, bounds[::2], bounds[1::2])) if bounds[1] else ()


def _row_extents(inside: np.ndarray) -> np.ndarray:
    """Return where the object starts and stops along x, for each z and y."""
    stops = (inside.shape[2] - inside[..., ::-1].argmax(2)) * inside.any(2)
    return np.stack([inside.argmax(2), stops], axis=-1)


@compiled
def _bounds(rows: np.ndarray, z0: int, z1: int, y0: int, y1: int, x0: int, x1: int) -> tuple[int, ...]:
    """Return the start and the stop of the object along z, y and x, within those limits."""
    first_z = z1
    last_z = 0
    first_y = y1
    last_y = 0
    first_x = x1
    last_x = 0
    for z in range(z0, min(z1, rows.shape[0])):
        for y in range(y0, min(y1, rows.shape[1])):
            start = max(rows[z, y, 0], x0)
            stop = min(rows[z, y, 1], x1)
            if start < stop:
                first_z = min(first_z, z)
                first_y = min(first_y, y)
                first_x = min(first_x, start)
                last_z = z + 1
                last_y = max(last_y, y + 1)
                last_x = max(last_x, stop)
    return first_z, last_z, first_y, last_y, first_x, last_x


@lru_cache(maxsize=16)
def _banded(window: Window, side: int) -> np.ndarray:
    """Return three matrices, whose entry `[k, q, p]` is `g(d)·d^k` for the Gaussian `g` and the offset `d = q − p`."""
    total = np.exp(-0.5 * (np.arange(-window.radius, window.radius + 1) / window.sigma) ** 2).sum()
    offsets = np.arange(1 - side, side)
    gaussian = np.exp(-0.5 * (offsets / window.sigma) ** 2) * (np.abs(offsets) <= window.radius) / total
    kernels = np.stack([gaussian, gaussian * offsets, gaussian * offsets**2]).astype(np.float32)
    return np.ascontiguousarray(kernels[:, np.subtract.outer(np.arange(side), np.arange(side)) + side - 1])


def _moments(inside: np.ndarray, tile: Tile, windows: Sequence[Window]) -> np.ndarray:
    """Return the moments at all the wanted voxels, in the order of `POWERS`."""
    moments: dict[tuple[int, ...], np.ndarray] = {(): inside[tile.seen].astype(np.float32)}
    result = np.empty((len(POWERS), *inside[tile.wanted].shape), np.float32)
    for axis, (wanted, seen, window) in enumerate(zip(*tile, windows)):
        side = seen.stop - seen.start
        first = wanted.start - seen.start
        last = wanted.stop - seen.start
        matrices = _banded(window, 1 << side.bit_length())[:, :side, first:last]
        # Each product filters the first axis and leaves it last, so the axes end up in order again.
        moments = {
            (*powers, power): np.matmul(
                values.reshape(side, -1).T,
                matrices[power],
                out=result[POWERS.index((*powers, power))].reshape(-1, last - first) if axis == 2 else None,
            )
            for powers, values in moments.items()
            for power in range(3 - sum(powers))
        }
    return result


@compiled
def _describe(
    moments: np.ndarray, inside: np.ndarray, sigmas: np.ndarray, result: np.ndarray, corner: tuple[int, int, int]
) -> None:
    """Write the descriptors of the voxels inside to `result`, from `corner` on.

    For each axis, `m` is the mean offset, `v` the variance, and `k` the inverse of sigma.
    """
    zero = np.float32(0)
    half = np.float32(0.5)
    one = np.float32(1)
    least = np.float32(SMALLEST_VARIANCE)
    kz, ky, kx = one / sigmas
    kinds = np.arange(10) if len(result) == 10 else np.array([1, 2, 4, 5, 8, 9])
    for z in range(inside.shape[0]):
        for y in range(inside.shape[1]):
            for x in range(inside.shape[2]):
                if not inside[z, y, x]:
                    continue
                mass = moments[0, z, y, x]
                per_mass = one / mass
                mz = moments[1, z, y, x] * per_mass
                my = moments[2, z, y, x] * per_mass
                mx = moments[3, z, y, x] * per_mass
                vz = max(moments[4, z, y, x] * per_mass - mz * mz, least)
                vy = max(moments[5, z, y, x] * per_mass - my * my, least)
                vx = max(moments[6, z, y, x] * per_mass - mx * mx, least)
                values = (
                    half + half * mz * kz,
                    half + half * my * ky,
                    half + half * mx * kx,
                    vz * kz * kz,
                    vy * ky * ky,
                    vx * kx * kx,
                    half + half * (moments[7, z, y, x] * per_mass - mz * my) / np.sqrt(vz * vy),
                    half + half * (moments[8, z, y, x] * per_mass - mz * mx) / np.sqrt(vz * vx),
                    half + half * (moments[9, z, y, x] * per_mass - my * mx) / np.sqrt(vy * vx),
                    mass,
                )
                for channel, kind in enumerate(kinds):
                    result[channel, corner[0] + z, corner[1] + y, corner[2] + x] = min(max(values[kind], zero), one)
