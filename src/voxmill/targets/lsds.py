"""Local shape descriptors (Sheridan et al., Nature Methods 2023)."""

import itertools
from collections.abc import Sequence

import numpy as np

from voxmill.targets.labels import single_channel
from voxmill.volumes.box import Box
from voxmill.volumes.flip_transpose import FlipTranspose
from voxmill.volumes.ids import ranked

WINDOW_SIGMAS = 3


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
    labels = single_channel(labels, len(voxel_size))
    sigmas = np.broadcast_to(sigma, labels.ndim) / np.asarray(voxel_size, float)
    if not (sigmas > 0).all():
        raise ValueError(f"sigma and voxel_size must be positive, not {sigma} and {voxel_size}.")
    return compute_lsds(labels, sigmas.tolist(), Box.of(labels.shape))


def compute_lsds(labels: np.ndarray, sigmas: Sequence[float], box: Box) -> np.ndarray:
    """Return the descriptors within a box, for `sigmas` in voxels. With two sigmas, each section is described alone."""
    from scipy.ndimage import find_objects  # these take a while, which planning need not spend

    from voxmill.targets.lsd_moments import Window, describe_object

    if labels.ndim == 2:
        return compute_lsds(labels[None], sigmas, Box((0, *box.start), (1, *box.stop)))[:, 0]
    windows = [Window(1, 0)] * (3 - len(sigmas)) + [Window(sigma, window_radius(sigma)) for sigma in sigmas]
    result = np.zeros((descriptor_count(len(sigmas)), *box.shape), np.float32)
    ranks = ranked(labels)
    for rank, spans in enumerate(find_objects(ranks), start=1):
        bounds = Box(tuple(span.start for span in spans), tuple(span.stop for span in spans))
        wanted = bounds & box
        if wanted.size:
            inside = ranks[spans] == rank
            place = wanted.relative_to(box).index
            describe_object(inside, wanted.relative_to(bounds).index[1:], windows, result[place])
    return result


def descriptor_count(ndim: int) -> int:
    """Return the number of descriptors: 6 in 2D, and 10 in 3D."""
    return 2 * ndim + len(_pairs(ndim)) + 1


def descriptor_names(axes: str) -> list[str]:
    """Return the names of the descriptors' channels for those axes."""
    return [
        *(f"mean {axis}" for axis in axes),
        *(f"variance {axis}" for axis in axes),
        *(f"correlation {axes[first]}{axes[second]}" for first, second in _pairs(len(axes))),
        "mass",
    ]


def window_radius(sigma_in_voxels: float) -> int:
    """Return the radius, in voxels, at which the Gaussian window is cut off."""
    return int(WINDOW_SIGMAS * sigma_in_voxels + 0.5)


def turn_channels(descriptors: np.ndarray, flip_transpose: FlipTranspose, levels: int, out: np.ndarray) -> None:
    """Write to `out` the descriptors that flipped and transposed labels would have.

    `descriptors` are `levels` times those of the original labels, already flipped and transposed like an image. What
    is left to do is to exchange their channels, and to negate those whose direction is reversed. `out` gets the same
    levels.
    """
    order = flip_transpose.order
    mirrored = flip_transpose.mirrored
    ndim = len(order)
    pairs = _pairs(ndim)
    source_pairs = [pairs.index(tuple(sorted((order[first], order[second])))) for first, second in pairs]
    # Both lists are of the means, the variances, the correlations and the mass.
    sources = [*order, *(ndim + axis for axis in order), *(2 * ndim + pair for pair in source_pairs), -1]
    negated = [*mirrored, *[False] * ndim, *(mirrored[first] != mirrored[second] for first, second in pairs), False]
    full = (descriptors[-1] > 0) * out.dtype.type(levels)
    for channel, source, negate in zip(out, sources, negated):
        channel[...] = full - descriptors[source] if negate else descriptors[source]


def _pairs(ndim: int) -> list[tuple[int, ...]]:
    return list(itertools.combinations(range(ndim), 2))
