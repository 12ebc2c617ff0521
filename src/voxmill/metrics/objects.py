"""Scores of separate objects, matched one to one by their intersection over union (IoU)."""

from typing import NamedTuple

import numpy as np

from voxmill.metrics.pair import of_overlaps, safe_ratio
from voxmill.volumes.ids import Overlaps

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
    true, found = sum(image.true for image in images), sum(image.found for image in images)
    pooled = [_average_precision(int((ious >= least).sum()), true, found) for least in THRESHOLDS]
    by_image = [_average_precision(len(own.ious), own.true, own.found) for own in images if own.true + own.found]
    precision, recall, f1 = (
        safe_ratio(len(ious), found),
        safe_ratio(len(ious), true),
        safe_ratio(2 * len(ious), true + found),
    )
    panoptic_quality = safe_ratio(2 * ious.sum(), true + found)
    return [precision, recall, f1, pooled[0], float(np.mean(by_image)), float(np.mean(pooled)), panoptic_quality]


def _average_precision(matched: float, true: int, found: int) -> float:
    return safe_ratio(matched, true + found - matched)


OBJECTS = of_overlaps(("precision", "recall", "f1", "ap50", "ap50_by_image", "map", "panoptic_quality"), match, _pool)
TRUE_OBJECTS = of_overlaps(("true_objects",), match, lambda images: [sum(image.true for image in images)])
