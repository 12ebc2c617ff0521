"""Counts that say in plain numbers what went wrong: objects that were found, missed, split, merged or false.

An object *lies in* one on the other side if that covers more than half of it. Each true object has one fate:

| fate | if |
| --- | --- |
| found | it is matched to a predicted object, with an IoU of at least one half |
| merged | else, it lies in a predicted object in which another true object lies too |
| split | else, two or more predicted objects lie in it |
| missed | else |

A predicted object is *false* if it is not matched, and has no part in such a merge or split.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from voxmill.metrics.classes import count_voxels
from voxmill.metrics.instances import matched_rows
from voxmill.metrics.scorer import Measure, of_overlaps
from voxmill.volumes.ids import Overlaps


class Fates(NamedTuple):
    """The ids of the objects in one image, by what became of them."""

    found: np.ndarray
    partners: np.ndarray
    """For each true object that was found, the predicted one that it is matched to."""
    split: np.ndarray
    merged: np.ndarray
    missed: np.ndarray
    false: np.ndarray
    """Like `partners`, these are predicted ids. All others are true ones."""


def find_fates(overlaps: Overlaps) -> Fates:
    """Sort the objects of an image by their fates.

    >>> truth = np.array([1, 1, 2, 2, 2, 3, 3, 3, 4, 5, 0])
    >>> fates = find_fates(Overlaps.of(truth, np.array([1, 1, 2, 3, 4, 5, 5, 5, 5, 0, 6])))
    >>> {fate: ids.tolist() for fate, ids in fates._asdict().items()}
    {'found': [1, 3], 'partners': [1, 5], 'split': [2], 'merged': [4], 'missed': [5], 'false': [6]}
    """
    true_ids = overlaps.truth
    predicted_ids = overlaps.found
    matched = matched_rows(overlaps, overlaps.ious())
    true_sizes, predicted_sizes = overlaps.sizes()
    is_between_objects = (true_ids != 0) & (predicted_ids != 0)
    true_lies_in = is_between_objects & (2 * overlaps.voxels > true_sizes)
    predicted_lies_in = is_between_objects & (2 * overlaps.voxels > predicted_sizes)

    is_open = (true_ids != 0) & ~np.isin(true_ids, true_ids[matched])
    is_merge = is_open & true_lies_in & np.isin(predicted_ids, _repeated(predicted_ids[true_lies_in]))
    is_open &= ~np.isin(true_ids, true_ids[is_merge])
    is_split = is_open & predicted_lies_in & np.isin(true_ids, _repeated(true_ids[predicted_lies_in]))
    is_open &= ~np.isin(true_ids, true_ids[is_split])
    explained = np.concatenate([predicted_ids[matched], predicted_ids[is_merge | is_split]])
    return Fates(
        found=true_ids[matched],
        partners=predicted_ids[matched],
        split=np.unique(true_ids[is_split]),
        merged=np.unique(true_ids[is_merge]),
        missed=np.unique(true_ids[is_open]),
        false=np.setdiff1d(predicted_ids[predicted_ids != 0], explained),
    )


def _repeated(ids: np.ndarray) -> np.ndarray:
    unique_ids, occurrences = np.unique(ids, return_counts=True)
    return unique_ids[occurrences > 1]


def count_objects(overlaps: Overlaps) -> Counter[str]:
    """Count the objects of an image by their fates, and the voxels of all true objects and of those that were found."""
    fates = find_fates(overlaps)
    counts = Counter({fate: len(ids) for fate, ids in fates._asdict().items() if fate != "partners"})
    counts["true voxels"] = int(overlaps.voxels[overlaps.truth != 0].sum())
    counts["found voxels"] = int(overlaps.voxels[np.isin(overlaps.truth, fates.found)].sum())
    return counts


def _count_dense_objects(overlaps: Overlaps) -> Counter[str]:
    """Count the same in dense tissue, where a true 0 is no background but unlabelled."""
    return count_objects(overlaps.where(overlaps.truth != 0))


def _join_voxel_counts(blocks: list[list[int]]) -> Counter[str]:
    both, true, predicted = np.sum(blocks, axis=0).tolist()
    return Counter(found=both, missed=true - both, false=predicted - both)


# These measures give no scores. `Scorer.totals` returns their counts.
OBJECT_COUNTS = of_overlaps((), count_objects, lambda images: [])
DENSE_COUNTS = of_overlaps((), _count_dense_objects, lambda images: [])
VOXEL_COUNTS = Measure((), count_voxels, _join_voxel_counts, lambda images: [])
