"""Scores of a dense instance segmentation, from its table of overlaps with the truth."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Overlaps:
    """How many voxels have each pair of true and predicted id. The tables of blocks add up."""

    truth: np.ndarray
    found: np.ndarray
    voxels: np.ndarray

    @staticmethod
    def of(truth: np.ndarray, found: np.ndarray) -> "Overlaps":
        """Voxels whose true label is 0 are left out; a predicted 0 is one more segment."""
        labelled = truth != 0
        return _tally(truth[labelled], found[labelled], None)

    @staticmethod
    def merge(parts: Iterable["Overlaps"]) -> "Overlaps":
        columns = zip(*((part.truth, part.found, part.voxels) for part in parts))
        return _tally(*map(np.concatenate, columns))


def instance_scores(overlaps: Overlaps) -> dict[str, float]:
    """Variation of information in bits, and the adapted Rand error. All are 0 for a perfect result.

    >>> instance_scores(Overlaps.of(np.array([1, 1, 1, 1]), np.array([5, 5, 6, 6])))
    {'voi_split': 1.0, 'voi_merge': 0.0, 'voi': 1.0, 'adapted_rand_error': 0.5}
    """
    both = overlaps.voxels.astype(np.float64)
    truth, found = (_size_of_each(ids, both) for ids in (overlaps.truth, overlaps.found))
    split, merge = (float(both @ np.log2(size / both) / both.sum()) for size in (truth, found))
    pairs_in_both, pairs_in_either = both @ (both - 1), both @ (truth + found - 2)
    rand_error = float(1 - 2 * pairs_in_both / pairs_in_either) if pairs_in_either else 0.0
    return {"voi_split": split, "voi_merge": merge, "voi": split + merge, "adapted_rand_error": rand_error}


def _size_of_each(ids: np.ndarray, voxels: np.ndarray) -> np.ndarray:
    rank = np.unique(ids, return_inverse=True)[1]
    return np.bincount(rank, voxels)[rank]


def _tally(truth: np.ndarray, found: np.ndarray, voxels: np.ndarray | None) -> Overlaps:
    (truths, t), (founds, f) = (np.unique(ids, return_inverse=True) for ids in (truth, found))
    pairs, rank = np.unique(t * len(founds) + f, return_inverse=True)
    t, f = np.divmod(pairs, max(len(founds), 1))
    return Overlaps(truths[t], founds[f], np.bincount(rank, voxels).astype(np.int64))
