"""Signed distances to the boundaries of labels."""

import math
from collections.abc import Sequence

import numpy as np

from voxmill.targets.labels import single_channel

# Distances are clipped at this many times the scale. That bounds the context that a block needs.
CLIP = 4
# A target is trusted if it is this much less than the scaled distance to the nearest unknown voxel.
MARGIN = 0.05
# From this scaled distance on, an unknown voxel changes the target little.
FAR = 0.8


def signed_distance(mask: np.ndarray, voxel_size: Sequence[float]) -> np.ndarray:
    """Return the signed distance of each voxel to the boundary of a mask.

    It is measured from the voxel's centre to the nearest centre of a face between an inside and an outside voxel.
    The result is float32 in world units: positive where `mask` is not 0, negative elsewhere, and infinite if there
    is no such face.

    >>> signed_distance(np.array([[0, 0, 1, 1, 1]]), voxel_size=(4, 4))
    array([[-6., -2.,  2.,  6., 10.]], dtype=float32)
    """
    if not all(0 < size < math.inf for size in voxel_size):
        raise ValueError(f"voxel_size must be positive, not {voxel_size}.")
    return boundary_distance(single_channel(mask, len(voxel_size)) != 0, None, voxel_size)


def boundary_distance(
    labels: np.ndarray, known: np.ndarray | None, voxel_size: Sequence[float], limit: float = math.inf
) -> np.ndarray:
    """Return the signed distance to the boundaries of labels, as `signed_distance` does, but at most `limit`.

    Faces between two objects count too. If `known` is given, only faces between two known voxels count.
    """
    from voxmill.targets.edt import to_faces

    to_3d = (None,) * (3 - labels.ndim)
    squared = to_faces(labels[to_3d], None if known is None else known[to_3d], _in_3d(voxel_size), limit)
    distances = np.sqrt(squared, out=squared).reshape(labels.shape)
    distances *= 2 * (labels != 0).view(np.int8) - 1
    return distances


def trustworthy(
    target: np.ndarray, known: np.ndarray, inner: tuple, voxel_size: Sequence[float], scale: float
) -> np.ndarray:
    """Return where the boundary is nearer than any unknown voxel.

    `target` is `tanh(distance / scale)` at the voxels `known[inner]`.
    """
    from voxmill.targets.edt import to_voxels

    squared = to_voxels(~known[(None,) * (3 - known.ndim)], _in_3d(voxel_size), 2 * math.atanh(FAR) * scale)
    return np.minimum(np.abs(target) + MARGIN, FAR) < np.tanh(np.sqrt(squared.reshape(known.shape)[inner]) / scale)


def _in_3d(voxel_size: Sequence[float]) -> list[float]:
    return [1.0] * (3 - len(voxel_size)) + [float(size) for size in voxel_size]
