"""Weights of events and of classes, and orders of events that would hide a class."""

import json

import detectors
import numpy as np
import pytest
from detectors import read_table
from sklearn import metrics


def weigh_as_simulations_do(events):
    for stem, rows in detectors.SIZES.items():
        columns = detectors.read_events(events.folder / f"cube/{stem}.h5")[1]
        weights = np.where(columns["type"] == 11, 300_000, 10) * np.linspace(1, 2, rows)
        detectors.rewrite(events.folder, stem, weight_w1=weights)
    return events.change(task={"weight": "weight_w1"})


def test_weights_that_starve_a_class_are_refused_and_the_way_out_works(events, capsys):
    said = weigh_as_simulations_do(events).failure(capsys)
    assert "task.weight: with these weights, the class muon has" in said
    assert "Write `class_weights: balanced` in task.heads.particle" in said
    assert not events.history

    events.change(task={"heads": {"particle": {"class_weights": "balanced"}}}).run_stages(until="score")
    batches = detectors.training_batches(events)
    is_muon = batches.targets[:, 0] == 0
    assert batches.weights.mean() == pytest.approx(1)
    assert batches.weights[is_muon].sum() == pytest.approx(batches.weights[~is_muon].sum())
    assert 1.5 < batches.weights[is_muon].max() / batches.weights[is_muon].min() < 2

    table = read_table(events.run / "predictions/unseen.csv")
    scores = json.loads((events.run / "metrics.json").read_text())["unseen"]
    truth, chances = table["particle_true"], table["particle_p_muon"].astype(float)
    for prefix, weights in [("", None), ("weighted_", table["weight_w1"].astype(float))]:
        accuracy = metrics.accuracy_score(truth, table["particle_predicted"], sample_weight=weights)
        assert scores[f"{prefix}accuracy/particle"] == pytest.approx(accuracy)
        area = metrics.roc_auc_score(truth, chances, sample_weight=weights)
        assert scores[f"{prefix}roc_auc/particle"] == pytest.approx(area)


def test_class_weights_are_factors(events):
    events.change(task={"heads": {"particle": {"class_weights": {"electron": 3}}}}).run_stages(until="centre")
    batches = detectors.training_batches(events)
    np.testing.assert_allclose(batches.weights / batches.weights.min(), 1 + 2 * batches.targets[:, 0], rtol=1e-6)


@pytest.mark.parametrize(
    ("weights", "message"),
    [({"moun": 2}, 'no class "moun"'), ({"muon": 0}, "a number above 0"), ("equal", "give `balanced`")],
)
def test_wrong_class_weights_are_refused(events, weights, message):
    assert message in events.change(task={"heads": {"particle": {"class_weights": weights}}}).refusal()


def test_a_rare_class_is_not_taken_for_a_starved_one(events):
    detectors.rewrite(events.folder, "a", type=np.full(37, 13))
    detectors.rewrite(events.folder, "b", type=np.where(np.arange(90) == 40, 11, 13))
    assert events.change(task={"weight": "1 + share"}, training={"shuffle": False}).run_stages(until="configure")


def test_files_of_one_class_each_must_be_shuffled(events, capsys):
    detectors.rewrite(events.folder, "a", type=np.full(37, 13))
    detectors.rewrite(events.folder, "b", type=np.full(90, 11))
    assert events.run_stages(until="configure")
    said = events.change(training={"shuffle": False}).failure(capsys)
    assert "training.shuffle: the training events are sorted by particle" in said
    assert not events.history
