import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from references import blobs, generators, nearest, shapes, voxel_sizes
from scipy.ndimage import binary_dilation
from sklearn import metrics

from voxmill.metrics.classes import VOXELS, surface_distance
from voxmill.metrics.scorer import Scorer


@given(shapes, generators, st.data())
def test_scores_match_scikit_learn_and_a_search_through_all_voxels(shape, rng, data):
    size, known = data.draw(voxel_sizes(len(shape))), rng.random(shape) < 0.9
    layers = [blobs(shape, rng) > 1 for _ in range(2)]
    true, found = (layer & known for layer in layers)
    rims = [layer & binary_dilation(known & ~layer) for layer in (true, found)]
    assume(rims[0].any() and rims[1].any())
    scorer = Scorer([VOXELS, surface_distance(4)], [""], size)
    scorer.add({"": layers[0]}, {"": layers[1]}, known)

    def between(one, other):
        return nearest(shape, np.argwhere(other), size)[one]

    precision, recall = (between(found, true) <= 4).mean(), (between(true, found) <= 4).mean()
    surface = np.concatenate([between(*rims), between(*rims[::-1])])
    assert scorer.scores() == pytest.approx(
        {
            "dice": metrics.f1_score(true[known], found[known]),
            "jaccard": metrics.jaccard_score(true[known], found[known]),
            "voxel_precision": metrics.precision_score(true[known], found[known]),
            "voxel_recall": metrics.recall_score(true[known], found[known]),
            "tolerant_precision": precision,
            "tolerant_recall": recall,
            "tolerant_f1": 2 * precision * recall / (precision + recall or 1),
            "surface_distance": surface.mean(),
            "surface_distance_95": np.percentile(surface, 95),
        }
    )


def test_a_class_that_is_absent_has_no_score_and_one_that_is_missed_has_a_bad_one():
    scorer, some, none = (
        Scorer([VOXELS, surface_distance(1)], ["hit", "missed", "absent", "unmarked"], [1]),
        [1, 0],
        [0, 0],
    )
    truth = {"hit": some, "missed": some, "absent": none}
    found = {"hit": some, "missed": none, "absent": some, "unmarked": some}
    scorer.add(*({name: np.array(layer) for name, layer in own.items()} for own in (truth, found)), np.ones(2, bool))
    scores = scorer.scores()
    assert [scores[f"dice/{name}"] for name in found] == [1, 0, None, None]
    assert [scores[f"surface_distance/{name}"] for name in found] == [0, None, None, None]
    assert (scores["dice"], scores["surface_distance"]) == (0.5, None)


def test_there_is_no_distance_across_frames():
    truth = np.zeros((3, 1, 9), bool)
    truth[:, :, 2:5] = True
    found, scorer = np.roll(truth, 1, axis=2), Scorer([surface_distance(2, by_frame=True)], [""], (1e6, 2, 2))
    found[1] = False
    scorer.add({"": truth}, {"": found}, np.ones_like(truth))
    assert list(scorer.scores().values()) == pytest.approx([1, 2 / 3, 0.8, 2, 2])
