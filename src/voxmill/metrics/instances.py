"""Scores of a dense instance segmentation."""

import numpy as np

from voxmill.metrics.pair import of_overlaps
from voxmill.volumes.ids import Overlaps


def dense_scores(overlaps: Overlaps) -> tuple[float, ...]:
    """Variation of information in bits, and the adapted Rand error; nothing for an image without objects.

    Voxels whose true label is 0 are left out, and a predicted 0 is one more segment.

    >>> dense_scores(Overlaps.of(np.array([1, 1, 1, 1]), np.array([5, 5, 6, 6])))
    (1.0, 0.0, 1.0, 0.5)
    """
    overlaps = overlaps.where(overlaps.truth != 0)
    both, (truth, found) = overlaps.voxels.astype(np.float64), overlaps.sizes()
    if not len(both):
        return ()
    split, merge = (float(both @ np.log2(size / both) / both.sum()) for size in (truth, found))
    pairs_in_both, pairs_in_either = both @ (both - 1), both @ (truth + found - 2)
    return split, merge, split + merge, float(1 - 2 * pairs_in_both / pairs_in_either) if pairs_in_either else 0.0


DENSE = of_overlaps(
    ("voi_split", "voi_merge", "voi", "adapted_rand_error"),
    dense_scores,
    lambda parts: np.mean(list(filter(None, parts)), axis=0).tolist(),
)
