import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from references import generators
from sklearn import metrics

from voxmill.metrics.events import ClassificationResult, DirectionResult, RegressionResult


@given(generators, st.integers(2, 5))
def test_scores_of_classes_equal_scikit_learns(rng, count):
    # Few values, so that there are ties.
    truth, votes = np.append(np.arange(count), rng.integers(count, size=40)), rng.integers(1, 4, (40 + count, count))
    chances = votes / votes.sum(axis=1, keepdims=True)
    outcome, chosen = ClassificationResult(chances, truth, list("abcde"[:count])), chances.argmax(axis=1)
    area = metrics.roc_auc_score(truth, chances[:, 1] if count == 2 else chances, multi_class="ovr")
    assert outcome.scores() == pytest.approx({"accuracy": metrics.accuracy_score(truth, chosen), "roc_auc": area})
    np.testing.assert_array_equal(outcome.confusion(), metrics.confusion_matrix(truth, chosen))


def test_one_class_alone_has_no_roc():
    assert ClassificationResult(np.array([[0.9, 0.1]]), np.array([0]), "ab").scores() == {
        "accuracy": 1,
        "roc_auc": None,
    }


def test_scores_of_gaussian_errors_are_their_parameters():
    truth, noise = np.random.default_rng(0).normal(size=(2, 200_000))
    scores = RegressionResult(truth + 0.5 + 2 * noise, truth, np.full(len(truth), 4.0), "").scores()
    assert scores.pop("median_absolute_error") == metrics.median_absolute_error(truth, truth + 0.5 + 2 * noise)
    assert scores == pytest.approx({"median_error": 0.5, "interval_68": 2, "coverage_68": 0.9477}, abs=0.01)


@pytest.mark.parametrize("degrees", [1e-7, 30, 90, 180])
def test_the_angular_error_is_accurate_at_any_size(degrees):
    turned = np.array([[np.cos(np.radians(degrees)), 0, np.sin(np.radians(degrees))]])
    assert DirectionResult(turned, np.array([[1.0, 0, 0]])).scores()["angular_error"] == pytest.approx(
        degrees, rel=1e-9
    )


@given(generators)
def test_weighted_scores_of_classes_equal_scikit_learns(rng):
    truth, chances, weights = np.arange(40) % 2, rng.integers(0, 6, 40) / 5, 10 ** rng.uniform(-3, 5, 40)
    scores = ClassificationResult(np.c_[1 - chances, chances], truth, "ab").scores(weights)
    assert scores["roc_auc"] == pytest.approx(metrics.roc_auc_score(truth, chances, sample_weight=weights))
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(truth, chances > 0.5, sample_weight=weights))


def test_an_event_of_weight_three_counts_as_three_events():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(2, 5000, 3))
    vectors /= np.linalg.norm(vectors, axis=2, keepdims=True)
    for arrays, result in [
        ((*rng.normal(size=(2, 5000)), rng.uniform(1, 2, 5000)), lambda *parts: RegressionResult(*parts, "")),
        ((*vectors, rng.uniform(30, 150, 5000)), DirectionResult),
    ]:
        weights = np.where(result(*arrays).pulls > 1, 3, rng.integers(0, 2, 5000))
        repeated = result(*(np.repeat(array, weights, axis=0) for array in arrays))
        assert result(*arrays).scores(weights) == pytest.approx(repeated.scores(), rel=4e-3, abs=1e-3)
        assert result(*arrays).scores() != pytest.approx(repeated.scores(), rel=4e-3, abs=1e-3)
