"""The clusters of overlapping clips, to chains that run through a video."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import min_weight_full_bipartite_matching

from voxmill.volumes.ids import Overlaps

# Below this intersection over union, two clusters merely touch.
LEAST_OVERLAP = 0.1


class Linker:
    """It keeps only the last clip."""

    def __init__(self) -> None:
        self.stop, self.last, self.count = 0, np.zeros(0, np.int32), 0

    def chains(self, frames: range, ids: np.ndarray) -> np.ndarray:
        """The next clip's small ids, as those of its chains. A cluster that goes on with none begins one."""
        chains = np.zeros(ids.max() + 1, np.int32)
        if shared := self.stop - frames.start:
            earlier, later = match(self.last[-shared:], ids[:shared])
            chains[later] = earlier
        new = np.flatnonzero(chains == 0)[1:]
        chains[new] = self.count + 1 + np.arange(len(new))
        self.stop, self.last, self.count = frames.stop, chains[ids], self.count + len(new)
        return self.last


def match(one: np.ndarray, other: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of ids with the largest sum of intersections over union, by the Hungarian method.

    >>> [ids.tolist() for ids in match(np.array([7, 7, 7, 8, 8, 9]), np.array([1, 1, 2, 2, 2, 0]))]
    [[7, 8], [1, 2]]
    """
    overlaps = Overlaps.of(one, other)
    ious = overlaps.ious()
    kept = (overlaps.truth != 0) & (overlaps.found != 0) & (ious >= LEAST_OVERLAP)
    (ours, rows), (theirs, columns) = (
        np.unique(ids[kept], return_inverse=True) for ids in (overlaps.truth, overlaps.found)
    )
    # Each may also stay alone, in a column of its own.
    alone = np.arange(len(ours))
    costs = np.concatenate([2 - ious[kept], np.full(len(ours), 2)])
    places = np.concatenate([rows, alone]), np.concatenate([columns, len(theirs) + alone])
    rows, columns = min_weight_full_bipartite_matching(
        sparse.csr_array((costs, places), (len(ours), len(theirs) + len(ours)))
    )
    return ours[rows[columns < len(theirs)]], theirs[columns[columns < len(theirs)]]
