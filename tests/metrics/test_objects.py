import numpy as np
import pytest
from hypothesis import given
from references import blobs, generators, shapes
from scipy.optimize import linear_sum_assignment

from voxmill.images.phantom import tissue
from voxmill.metrics.instances import OBJECTS
from voxmill.metrics.scorer import Scorer


def scores(*images):
    scorer = Scorer([OBJECTS], [""], (1, 1))
    for truth, found in images:
        scorer.add({"": np.array(truth)}, {"": np.array(found)}, np.ones(np.shape(truth), bool))
    return scorer.scores()


def assigned(truth, found, least):
    """The IoUs of the largest matching, and the numbers of objects."""
    ours, theirs = ([labels == id_ for id_ in np.unique(labels) if id_] for labels in (truth, found))
    ious = np.array([[(a & b).sum() / (a | b).sum() for b in theirs] for a in ours]).reshape(len(ours), len(theirs))
    matched = ious[linear_sum_assignment(ious >= least, maximize=True)]
    return matched[matched >= least], len(ours), len(theirs)


@given(shapes, generators)
def test_scores_match_an_optimal_assignment(shape, rng):
    truths = [blobs(shape, rng) for _ in range(3)]
    truths[0].flat[0] = 1
    images = [(truth, np.where(rng.random(shape) < rng.random(), truth, blobs(shape, rng))) for truth in truths]

    def counts(least):
        return np.array([[len(ious), true, found] for ious, true, found in (assigned(*i, least) for i in images)])

    def ap(hits, true, found):
        return hits / (true + found - hits)

    hits, true, found = counts(0.5).sum(axis=0)
    assert scores(*images) == pytest.approx(
        {
            "precision": hits / max(found, 1),
            "recall": hits / true,
            "f1": 2 * hits / (true + found),
            "ap50": ap(hits, true, found),
            "ap50_by_image": np.mean([ap(*row) for row in counts(0.5) if row.any()]),
            "map": np.mean([ap(*counts(percent / 100).sum(axis=0)) for percent in range(50, 100, 5)]),
            "panoptic_quality": sum(assigned(*image, 0.5)[0].sum() for image in images) / ((true + found) / 2),
        }
    )


def test_an_object_cut_in_halves_is_matched_once():
    found = scores(([[1, 1, 1, 1]], [[5, 5, 6, 6]]))
    assert (found["recall"], found["precision"], found["ap50"]) == (1, 0.5, 0.5)


def test_objects_found_in_an_empty_image_count_against():
    assert scores(([[1, 0]], [[1, 0]]), ([[0, 0]], [[0, 3]]))["ap50"] == 0.5


@pytest.mark.slow
def test_scores_match_stardist():
    from stardist.matching import matching_dataset

    truths = [tissue((70, 60 + 20 * seed), seed)[1].astype(int) for seed in range(3)]
    founds = [np.roll(truth // [1, 2, 1][n], 2 + n, axis=1) for n, truth in enumerate(truths)]
    pooled = matching_dataset(truths, founds, np.arange(10, 20) / 20, show_progress=False)
    expected = {name: getattr(pooled[0], name) for name in ("precision", "recall", "f1", "panoptic_quality")}
    expected |= {"ap50": pooled[0].accuracy, "map": np.mean([found.accuracy for found in pooled])}
    expected["ap50_by_image"] = matching_dataset(truths, founds, by_image=True, show_progress=False).accuracy
    assert 0.1 < expected["ap50"] < 0.9
    assert scores(*zip(truths, founds)) == pytest.approx(expected)
