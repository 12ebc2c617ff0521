"""Scores of instance segmentations, and maps of where they are wrong.

A dense segmentation is scored by the variation of information and the Rand error. Separate objects are matched one to
one by their intersection over union (IoU).
"""

from typing import NamedTuple

import numpy as np

from voxmill.metrics.definition import ERROR, Definition
from voxmill.metrics.scorer import of_overlaps, safe_ratio
from voxmill.volumes.ids import Overlaps, ranked

# The IoUs from 0.5 to 0.95 at which objects are matched.
THRESHOLDS = np.arange(10, 20) / 20
# The kinds of mistake at a voxel.
KINDS = ("split", "merged", "missed", "false")
DEFINITIONS = {
    "voi": Definition(
        "variation of information",
        "How much the segments and the labelled objects disagree, in bits: the sum of voi_split and voi_merge. "
        "Cutting every object in half would give 1.",
        ERROR,
        limits=(0.5, 1.5),
    ),
    "voi_split": Definition("split error", "The part of voi that comes from objects that were cut into pieces.", ERROR),
    "voi_merge": Definition("merge error", "The part of voi that comes from objects that were joined.", ERROR),
    "adapted_rand_error": Definition(
        "adapted Rand error",
        "How often two voxels are wrongly put in one object, or wrongly kept apart. Large objects count most.",
        "From 0 to 1; lower is better.",
    ),
    "precision": Definition("object precision", "The share of the predicted objects that match a labelled one."),
    "recall": Definition("object recall", "The share of the labelled objects that were found."),
    "f1": Definition("object F1 score", "The harmonic mean of precision and recall."),
    "ap50": Definition(
        "average precision at an IoU of 0.5",
        "The matches, divided by the matches plus all labelled and predicted objects without one. Two objects match "
        "if they share at least half of the voxels that they cover together: their intersection over union, or IoU.",
    ),
    "ap50_by_image": Definition(
        "average precision by image", "The mean of each image's own ap50, which papers usually quote."
    ),
    "map": Definition(
        "mean average precision", "The mean of ap50's ratio at IoUs from 0.5 to 0.95. It rewards exact outlines."
    ),
    "panoptic_quality": Definition("panoptic quality", "The F1 score times the mean IoU of the matches."),
}


def dense_scores(overlaps: Overlaps) -> tuple[float, ...]:
    """Return the variation of information in bits (split, merge and their sum), and the adapted Rand error.

    An image without objects gives nothing. Voxels whose true label is 0 are left out, and a predicted 0 is one more
    segment.

    >>> dense_scores(Overlaps.of(np.array([1, 1, 1, 1]), np.array([5, 5, 6, 6])))
    (1.0, 0.0, 1.0, 0.5)
    """
    overlaps = overlaps.where(overlaps.truth != 0)
    both = overlaps.voxels.astype(np.float64)
    true_sizes, predicted_sizes = overlaps.sizes()
    if not len(both):
        return ()
    split, merge = (float(both @ np.log2(size / both) / both.sum()) for size in (true_sizes, predicted_sizes))
    pairs_in_both = both @ (both - 1)
    pairs_in_either = both @ (true_sizes + predicted_sizes - 2)
    return split, merge, split + merge, float(1 - 2 * pairs_in_both / pairs_in_either) if pairs_in_either else 0.0


DENSE = of_overlaps(
    ("voi_split", "voi_merge", "voi", "adapted_rand_error"),
    dense_scores,
    lambda parts: np.mean(list(filter(None, parts)), axis=0).tolist(),
)


class Matches(NamedTuple):
    """The IoUs of the matched pairs in an image, with the numbers of its true and its predicted objects."""

    ious: np.ndarray
    true: int
    found: int


def matched_rows(overlaps: Overlaps, ious: np.ndarray) -> np.ndarray:
    """Return the rows that match true and predicted objects one to one, where their IoU is at least one half.

    Above one half, an object can have only one partner. At one half exactly it may have two, and keeps one.
    """
    rows = np.flatnonzero((overlaps.truth != 0) & (overlaps.found != 0) & (ious >= THRESHOLDS[0]))
    for ids in (overlaps.truth, overlaps.found):
        rows = rows[np.unique(ids[rows], return_index=True)[1]]
    return rows


def match(overlaps: Overlaps) -> Matches:
    """Match the true and the predicted objects of an image."""
    true, predicted = (int(np.count_nonzero(np.unique(ids))) for ids in (overlaps.truth, overlaps.found))
    ious = overlaps.ious()
    return Matches(ious[matched_rows(overlaps, ious)], true, predicted)


def _pool(images: list[Matches]) -> list[float]:
    ious = np.concatenate([image.ious for image in images])
    true = sum(image.true for image in images)
    predicted = sum(image.found for image in images)
    pooled = [_average_precision(int((ious >= least).sum()), true, predicted) for least in THRESHOLDS]
    by_image = [
        _average_precision(len(image.ious), image.true, image.found) for image in images if image.true + image.found
    ]
    precision = safe_ratio(len(ious), predicted)
    recall = safe_ratio(len(ious), true)
    f1 = safe_ratio(2 * len(ious), true + predicted)
    panoptic_quality = safe_ratio(2 * ious.sum(), true + predicted)
    return [precision, recall, f1, pooled[0], float(np.mean(by_image)), float(np.mean(pooled)), panoptic_quality]


def _average_precision(matched: float, true: int, predicted: int) -> float:
    return safe_ratio(matched, true + predicted - matched)


OBJECTS = of_overlaps(("precision", "recall", "f1", "ap50", "ap50_by_image", "map", "panoptic_quality"), match, _pool)
TRUE_OBJECTS = of_overlaps(("true_objects",), match, lambda images: [sum(image.true for image in images)])


def mistakes(truth: np.ndarray, predicted: np.ndarray, is_dense: bool = False) -> np.ndarray:
    """Return for each voxel the number of its kind of mistake in `KINDS`, from 1, or 0 where it is right.

    Each object's partner is the one on the other side that it overlaps most. A voxel is split off if its segment is
    not its object's partner, and merged if its object is not its segment's. Where both hold, a boundary has only moved.
    In dense tissue, a true 0 is no background.

    >>> mistakes(np.array([1, 1, 1, 2, 2, 3, 4, 0]), np.array([5, 5, 6, 7, 7, 7, 0, 8])).tolist()
    [0, 0, 1, 0, 0, 2, 3, 4]
    """
    truth = ranked(truth)
    predicted = ranked(predicted)
    both = (truth != 0) & (predicted != 0)
    pairs, voxels = np.unique(truth[both].astype(np.int64) << 32 | predicted[both], return_counts=True)
    true_ids, predicted_ids = np.divmod(pairs[np.argsort(voxels, kind="stable")], 2**32)
    partner_of_true = np.zeros(truth.max() + 1, int)
    partner_of_predicted = np.zeros(predicted.max() + 1, int)
    # The largest overlap comes last, and so stays.
    partner_of_true[true_ids] = predicted_ids
    partner_of_predicted[predicted_ids] = true_ids
    split = both & (partner_of_true[truth] != predicted)
    merged = both & (partner_of_predicted[predicted] != truth)
    kinds = [split & ~merged, merged & ~split, (truth != 0) & ~both, (predicted != 0) & ~both & (not is_dense)]
    return np.select(kinds, range(1, len(KINDS) + 1)).astype(np.uint8)
