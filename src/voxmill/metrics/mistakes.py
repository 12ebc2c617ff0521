"""Where a segmentation is wrong, voxel by voxel."""

import numpy as np

from voxmill.volumes.ids import ranked

KINDS = ("split", "merged", "missed", "false")


def mistakes(truth: np.ndarray, found: np.ndarray, is_dense: bool = False) -> np.ndarray:
    """For each voxel its kind's number from 1, or 0.

    Each object's partner is the one on the other side that it overlaps most. A voxel is split off if its segment is
    not its object's partner, and merged if its object is not its segment's. Where both hold, a boundary has only moved.
    In dense tissue, a true 0 is no background.

    >>> mistakes(np.array([1, 1, 1, 2, 2, 3, 4, 0]), np.array([5, 5, 6, 7, 7, 7, 0, 8])).tolist()
    [0, 0, 1, 0, 0, 2, 3, 4]
    """
    truth, found = ranked(truth), ranked(found)
    both = (truth != 0) & (found != 0)
    pairs, voxels = np.unique(truth[both].astype(np.int64) << 32 | found[both], return_counts=True)
    ends = np.divmod(pairs[np.argsort(voxels, kind="stable")], 2**32)
    of_truth, of_found = np.zeros(truth.max() + 1, int), np.zeros(found.max() + 1, int)
    # The largest overlap comes last, and so stays.
    of_truth[ends[0]], of_found[ends[1]] = ends[1], ends[0]
    split, merged = both & (of_truth[truth] != found), both & (of_found[found] != truth)
    kinds = [split & ~merged, merged & ~split, (truth != 0) & ~both, (found != 0) & ~both & (not is_dense)]
    return np.select(kinds, range(1, len(KINDS) + 1)).astype(np.uint8)
