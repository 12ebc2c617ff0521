from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from references import blobs, generators, shapes

from voxmill.metrics.counts import DENSE_COUNTS, OBJECT_COUNTS
from voxmill.metrics.scorer import Pair, Scorer

FATES = ("found", "missed", "split", "merged", "false")


def counted(truth, predicted, measure=OBJECT_COUNTS, blocks=1):
    scorer = Scorer([measure], [""], (1,))
    pieces = zip(np.array_split(np.ravel(truth), blocks), np.array_split(np.ravel(predicted), blocks))
    scorer.add_blocks([scorer.take({"": Pair(t, p, np.ones(t.shape, bool), (1,))}) for t, p in pieces])
    return +Counter({fate: scorer.totals(measure)[""][fate] for fate in FATES})


def by_the_definition(truth, predicted):
    """With sets of voxels. Returns `None` if an IoU is exactly one half, where a match may be one of two."""
    true, found = (
        [frozenset(np.flatnonzero(ids == id_)) for id_ in np.unique(ids) if id_] for ids in (truth, predicted)
    )
    if any(2 * len(a & b) == len(a | b) for a in true for b in found):
        return None

    def lying_in(container, objects):
        return [one for one in objects if 2 * len(one & container) > len(one)]

    counts, explained = Counter(), set()
    for one in true:
        if partners := [other for other in found if 2 * len(one & other) > len(one | other)]:
            counts["found"] += 1
        elif partners := [other for other in found if lying_in(other, [one]) and len(lying_in(other, true)) > 1]:
            counts["merged"] += 1
        elif len(partners := lying_in(one, found)) > 1:
            counts["split"] += 1
        else:
            partners = []
            counts["missed"] += 1
        explained.update(partners)
    return counts + Counter(false=len(set(found) - explained))


@given(shapes, generators)
def test_counts_follow_their_definition_also_in_blocks(shape, rng):
    truth = blobs(shape, rng)
    regrouped = np.append(0, rng.integers(0, 5, 100))[np.searchsorted(np.unique(np.append(0, truth)), truth) % 101]
    predicted = np.where(rng.random(shape) < rng.random(), regrouped, rng.integers(5, 8, shape) * (truth != 0))
    if (expected := by_the_definition(truth, predicted)) is not None:
        assert counted(truth, predicted) == counted(truth, predicted, blocks=min(3, truth.size)) == expected


@pytest.mark.parametrize(
    ("truth", "predicted", "expected"),
    [
        ([1, 1, 1, 0], [7, 7, 0, 0], {"found": 1}),
        ([1, 1, 1, 0], [0, 0, 0, 7], {"missed": 1, "false": 1}),
        ([1, 1, 1, 0], [5, 6, 7, 0], {"split": 1}),
        ([1, 2, 3, 0], [7, 7, 7, 0], {"merged": 3}),
        ([1, 1, 2, 0], [7, 7, 7, 0], {"found": 1, "merged": 1}),
        ([1, 1, 1, 1], [7, 7, 7, 8], {"found": 1, "false": 1}),
        ([0, 0, 0, 0], [7, 0, 8, 0], {"false": 2}),
    ],
)
def test_each_fate(truth, predicted, expected):
    assert counted(truth, predicted) == expected


def test_in_dense_tissue_what_is_unlabelled_does_not_count():
    truth, predicted = [1, 0, 0, 0], [7, 7, 7, 8]
    assert counted(truth, predicted, DENSE_COUNTS) == {"found": 1}
    assert counted(truth, predicted) == {"missed": 1, "false": 2}
