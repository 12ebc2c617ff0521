"""Arrays of ids, which have up to 64 bits and so can be no indices."""

from dataclasses import dataclass

import numpy as np


def run_starts(*arrays: np.ndarray) -> np.ndarray:
    """Where any of these flat arrays differs from its last entry. Labels change rarely, so their runs sort quickly."""
    starts = np.zeros(len(arrays[0]), bool)
    starts[:1] = True
    for values in arrays:
        starts[1:] |= values[1:] != values[:-1]
    return np.flatnonzero(starts)


def ranked(labels: np.ndarray) -> np.ndarray:
    """Ids from 1 without gaps, in the same order. 0 stays 0.

    >>> ranked(np.array([[9, 9], [2**60, 0]])).tolist()
    [[1, 1], [2, 0]]
    """
    flat = labels.ravel()
    values = flat[starts := run_starts(flat)]
    ranks = (np.searchsorted(np.unique(values[values != 0]), values) + 1) * (values != 0)
    return np.repeat(ranks.astype(np.int32), np.diff(starts, append=len(flat))).reshape(labels.shape)


@dataclass(frozen=True)
class Overlaps:
    """How many voxels have each pair of true and predicted id."""

    truth: np.ndarray
    found: np.ndarray
    voxels: np.ndarray

    @staticmethod
    def of(truth: np.ndarray, found: np.ndarray, voxels: np.ndarray | None = None) -> "Overlaps":
        """Each entry stands for one voxel, or for that many."""
        truth = truth.ravel()
        found = found.ravel()
        starts = run_starts(truth, found)
        (truths, t), (founds, f) = (np.unique(ids[starts], return_inverse=True) for ids in (truth, found))
        pairs, rank = np.unique(t * len(founds) + f, return_inverse=True)
        t, f = np.divmod(pairs, max(len(founds), 1))
        lengths = np.diff(starts, append=len(truth)) if voxels is None else np.add.reduceat(voxels, starts)
        return Overlaps(truths[t], founds[f], np.bincount(rank, lengths).astype(np.int64))

    def where(self, rows: np.ndarray) -> "Overlaps":
        return Overlaps(self.truth[rows], self.found[rows], self.voxels[rows])

    def sizes(self) -> list[np.ndarray]:
        """For each row, the voxels of its true and of its predicted id."""
        ranks = (np.unique(ids, return_inverse=True)[1] for ids in (self.truth, self.found))
        return [np.bincount(rank, self.voxels)[rank] for rank in ranks]

    def ious(self) -> np.ndarray:
        """For each row, the intersection over the union of its two ids."""
        return self.voxels / (sum(self.sizes()) - self.voxels)
