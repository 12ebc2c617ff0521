"""Labels as they come, to an id for each object."""

from collections.abc import Sequence

import numpy as np

from voxmill.volumes.box import edge_ends


def connected_pieces(labels: np.ndarray) -> np.ndarray:
    """An id for each set of voxels of one id that share faces.

    >>> connected_pieces(np.array([[7, 0, 7], [7, 9, 0]], np.uint64)).tolist()
    [[1, 0, 2], [1, 3, 0]]
    """
    from skimage.measure import label

    return label(labels.astype(np.int64), connectivity=1).astype(np.uint64)


def open_gaps(labels: np.ndarray, steps: int, axes: Sequence[bool]) -> np.ndarray:
    """Where objects touch along those axes, take `steps` voxels off each. They keep their borders with background.

    >>> open_gaps(np.array([0, 1, 1, 1, 2, 2, 2, 0]), 2, [True]).tolist()
    [0, 1, 0, 0, 0, 0, 2, 0]
    """
    gap = np.zeros(labels.shape, bool)
    neighbours = [edge_ends(labels.shape, step) for step in np.eye(labels.ndim, dtype=int)[list(axes)]]
    for _ in range(steps):
        before = gap.copy()
        for here, there in neighbours:
            both = (labels[here] != 0) & (labels[there] != 0)
            differ = labels[here] != labels[there]
            gap[here] |= both & (differ | before[there])
            gap[there] |= both & (differ | before[here])
    return np.where(gap, 0, labels)
