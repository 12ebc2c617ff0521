"""Scores of a dense instance segmentation."""

from typing import NamedTuple

import numpy as np

from voxmill.metrics.scorer import of_overlaps, safe_ratio
from voxmill.volumes.ids import Overlaps, ranked


def dense_scores(overlaps: Overlaps) -> tuple[float, ...]:
    """Variation of information in bits, and the adapted Rand error; nothing for an image without objects.

    Voxels whose true label is 0 are left out, and a predicted 0 is one more segment.

    >>> dense_scores(Overlaps.of(np.array([1, 1, 1, 1]), np.array([5, 5, 6, 6])))
    (1.0, 0.0, 1.0, 0.5)
    """
    overlaps = overlaps.where(overlaps.truth != 0)
    both = overlaps.voxels.astype(np.float64)
    truth, found = overlaps.sizes()
    if not len(both):
        return ()
    split, merge = (float(both @ np.log2(size / both) / both.sum()) for size in (truth, found))
    pairs_in_both = both @ (both - 1)
    pairs_in_either = both @ (truth + found - 2)
    return split, merge, split + merge, float(1 - 2 * pairs_in_both / pairs_in_either) if pairs_in_either else 0.0


DENSE = of_overlaps(
    ("voi_split", "voi_merge", "voi", "adapted_rand_error"),
    dense_scores,
    lambda parts: np.mean(list(filter(None, parts)), axis=0).tolist(),
)


# Scores of separate objects, matched one to one by their intersection over union (IoU).


THRESHOLDS = np.arange(10, 20) / 20


class Matches(NamedTuple):
    ious: np.ndarray
    true: int
    found: int


def match(overlaps: Overlaps) -> Matches:
    """Above one half, an object can have only one partner. At one half exactly it may have two, and keeps one."""
    ious = overlaps.ious()
    rows = np.flatnonzero((overlaps.truth != 0) & (overlaps.found != 0) & (ious >= THRESHOLDS[0]))
    for ids in (overlaps.truth, overlaps.found):
        rows = rows[np.unique(ids[rows], return_index=True)[1]]
    return Matches(ious[rows], *(int(np.count_nonzero(np.unique(ids))) for ids in (overlaps.truth, overlaps.found)))


def _pool(images: list[Matches]) -> list[float]:
    ious = np.concatenate([image.ious for image in images])
    true = sum(image.true for image in images)
    found = sum(image.found for image in images)
    pooled = [_average_precision(int((ious >= least).sum()), true, found) for least in THRESHOLDS]
    by_image = [_average_precision(len(own.ious), own.true, own.found) for own in images if own.true + own.found]
    precision = safe_ratio(len(ious), found)
    recall = safe_ratio(len(ious), true)
    f1 = safe_ratio(2 * len(ious), true + found)
    panoptic_quality = safe_ratio(2 * ious.sum(), true + found)
    return [precision, recall, f1, pooled[0], float(np.mean(by_image)), float(np.mean(pooled)), panoptic_quality]


def _average_precision(matched: float, true: int, found: int) -> float:
    return safe_ratio(matched, true + found - matched)


OBJECTS = of_overlaps(("precision", "recall", "f1", "ap50", "ap50_by_image", "map", "panoptic_quality"), match, _pool)
TRUE_OBJECTS = of_overlaps(("true_objects",), match, lambda images: [sum(image.true for image in images)])


# Where a segmentation is wrong, voxel by voxel.


KINDS = ("split", "merged", "missed", "false")


def mistakes(truth: np.ndarray, found: np.ndarray, is_dense: bool = False) -> np.ndarray:
    """For each voxel its kind's number from 1, or 0.

    Each object's partner is the one on the other side that it overlaps most. A voxel is split off if its segment is
    not its object's partner, and merged if its object is not its segment's. Where both hold, a boundary has only moved.
    In dense tissue, a true 0 is no background.

    >>> mistakes(np.array([1, 1, 1, 2, 2, 3, 4, 0]), np.array([5, 5, 6, 7, 7, 7, 0, 8])).tolist()
    [0, 0, 1, 0, 0, 2, 3, 4]
    """
    truth = ranked(truth)
    found = ranked(found)
    both = (truth != 0) & (found != 0)
    pairs, voxels = np.unique(truth[both].astype(np.int64) << 32 | found[both], return_counts=True)
    ends = np.divmod(pairs[np.argsort(voxels, kind="stable")], 2**32)
    of_truth = np.zeros(truth.max() + 1, int)
    of_found = np.zeros(found.max() + 1, int)
    # The largest overlap comes last, and so stays.
    of_truth[ends[0]], of_found[ends[1]] = ends[1], ends[0]
    split = both & (of_truth[truth] != found)
    merged = both & (of_found[found] != truth)
    kinds = [split & ~merged, merged & ~split, (truth != 0) & ~both, (found != 0) & ~both & (not is_dense)]
    return np.select(kinds, range(1, len(KINDS) + 1)).astype(np.uint8)
