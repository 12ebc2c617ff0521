"""Local shape descriptors (Sheridan et al., Nature Methods 2023)."""

import itertools
from collections.abc import Sequence

import numpy as np

from voxmill.targets.labels import single_channel
from voxmill.volumes.turn import Turn

WINDOW_SIGMAS = 3
# In squared voxels, so that descriptors are the same in nanometres and in micrometres.
SMALLEST_VARIANCE = 1e-5


def local_shape_descriptors(
    labels: np.ndarray, sigma: float | Sequence[float], voxel_size: Sequence[float]
) -> np.ndarray:
    """Describe each voxel's own object under a Gaussian window around it.

    The result is float32 in [0, 1], `(10, *shape)` in 3D and `(6, *shape)` in 2D, and 0 on label 0.
    `sigma` is in the unit of `voxel_size`. With the object's mass `m`, mean offset `μ` and
    covariance `C` under the window, the channels are:

    - for each axis, `0.5 + 0.5·μ/sigma`;
    - for each axis, `C[a,a]/sigma²`;
    - for each pair of axes (zy, zx, yx), `0.5 + 0.5·correlation`;
    - `m`, which is 1 where the object fills the window.

    >>> descriptors = local_shape_descriptors(np.ones((21, 21), int), sigma=8, voxel_size=(4, 4))
    >>> descriptors[:, 10, 10].round(2)
    array([0.5 , 0.5 , 0.99, 0.99, 0.5 , 1.  ], dtype=float32)
    """
    from scipy.ndimage import find_objects  # a third of a second, which planning need not spend

    labels = single_channel(labels, len(voxel_size))
    sigmas = np.broadcast_to(sigma, labels.ndim) / np.asarray(voxel_size, float)
    if not (sigmas > 0).all():
        raise ValueError(f"sigma and voxel_size must be positive, not {sigma} and {voxel_size}.")
    filters = [_moment_filters(side, s) for side, s in zip(labels.shape, sigmas)]
    result = np.zeros((descriptor_count(labels.ndim), *labels.shape), np.float32)

    ids = np.unique(labels)
    ranks = np.searchsorted(ids, labels) + 1
    for rank, box in enumerate(find_objects(ranks), start=1):
        if ids[rank - 1] != 0:
            # There is no object outside its bounding box, so the box needs no margin.
            inside = ranks[box] == rank
            result[:, *box][:, inside] = _describe(_moments(inside, filters), sigmas)
    return result


def descriptor_count(ndim: int) -> int:
    return 2 * ndim + len(_pairs(ndim)) + 1


def descriptor_names(axes: str) -> list[str]:
    return [
        *(f"mean {axis}" for axis in axes),
        *(f"variance {axis}" for axis in axes),
        *(f"correlation {axes[a]}{axes[b]}" for a, b in _pairs(len(axes))),
        "mass",
    ]


def window_radius(sigma_in_voxels: float) -> int:
    return int(WINDOW_SIGMAS * sigma_in_voxels + 0.5)


def turn_channels(descriptors: np.ndarray, turn: Turn) -> np.ndarray:
    """The descriptors of the turned labels, given those of the original labels turned like an image."""
    ndim, pairs = len(turn.order), _pairs(len(turn.order))
    source_pairs = [pairs.index(tuple(sorted((turn.order[a], turn.order[b])))) for a, b in pairs]
    sources = [*turn.order, *(ndim + a for a in turn.order), *(2 * ndim + p for p in source_pairs), -1]
    negated = [*turn.mirrored, *[False] * ndim, *(turn.mirrored[a] != turn.mirrored[b] for a, b in pairs)]
    result = descriptors[sources]
    foreground = result[-1] > 0
    for channel in np.flatnonzero(negated):
        result[channel] = foreground - result[channel]
    return result


def _pairs(ndim: int) -> list[tuple[int, ...]]:
    return list(itertools.combinations(range(ndim), 2))


def _moment_filters(side: int, sigma: float) -> np.ndarray:
    """Three banded matrices; entry `[k, q, p]` is `g(d)·d^k` for the offset `d = q − p`, in voxels."""
    radius = window_radius(sigma)
    total = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2).sum()
    d = np.arange(1 - side, side)
    g = np.exp(-0.5 * (d / sigma) ** 2) * (np.abs(d) <= radius) / total
    kernels = np.stack([g, g * d, g * d**2]).astype(np.float32)
    return kernels[:, np.subtract.outer(np.arange(side), np.arange(side)) + side - 1]


def _moments(inside: np.ndarray, filters: list[np.ndarray]) -> dict[tuple[int, ...], np.ndarray]:
    """All moments up to the second order at the object's voxels, by their power along each axis."""
    moments: dict[tuple[int, ...], np.ndarray] = {(): inside.astype(np.float32)}
    for side, matrices in zip(inside.shape, filters):
        # Each product filters the first axis and leaves it last, so the axes end up in order again.
        moments = {
            (*powers, power): values.reshape(side, -1).T @ matrices[power, :side, :side]
            for powers, values in moments.items()
            for power in range(3 - sum(powers))
        }
    voxels = np.flatnonzero(inside)
    return {powers: values.ravel()[voxels] for powers, values in moments.items()}


def _describe(moments: dict[tuple[int, ...], np.ndarray], sigmas: np.ndarray) -> np.ndarray:
    axes = range(len(sigmas))
    mass = moments[(0,) * len(sigmas)]

    def expected(*factors: int) -> np.ndarray:
        return moments[tuple(factors.count(axis) for axis in axes)] / mass

    mean = [expected(a) for a in axes]
    variance = [np.maximum(expected(a, a) - mean[a] ** 2, SMALLEST_VARIANCE) for a in axes]
    correlation = [
        (expected(a, b) - mean[a] * mean[b]) / np.sqrt(variance[a] * variance[b]) for a, b in _pairs(len(axes))
    ]
    channels = [
        *(0.5 + mean[a] * float(0.5 / sigmas[a]) for a in axes),
        *(variance[a] / float(sigmas[a] ** 2) for a in axes),
        *(0.5 + 0.5 * c for c in correlation),
        mass,
    ]
    return np.stack(channels).clip(0, 1)
