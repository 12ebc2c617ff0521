"""What the report opens with: the outcome, the warnings and the next steps."""

import html
import json
import logging
import re
import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
import yaml
import zarr
from detectors import read_table

from voxmill.images import tune
from voxmill.pipeline.job_warnings import MOST_PER_JOB, collect_warnings
from voxmill.report.advice import next_steps
from voxmill.report.html import write_report
from voxmill.report.outcome import describe_outcome
from voxmill.report.ranking import rank
from voxmill.session import format_outcome


def best(project):
    return rank(project.plan())[0].best


def page(project):
    return html.unescape((project.results / "tiny/report.html").read_text())


def set_scores(project, **by_dataset):
    metrics = json.loads((project.run / "metrics.json").read_text())
    for dataset, scores in by_dataset.items():
        metrics[dataset] |= scores
    (project.run / "metrics.json").write_text(json.dumps(metrics))


def set_curves(project, validation_losses):
    iterations = np.arange(1, 100 * len(validation_losses) + 1)
    history = pd.DataFrame({"iteration": iterations, "loss": 1 / iterations**0.3, "validation_loss": np.nan})
    history.loc[99::100, "validation_loss"] = validation_losses
    history.to_csv(project.run / "history.csv", index=False)


def remedies(project):
    return [step for step in next_steps(project.plan(), rank(project.plan())[0]) if step.is_remedy]


def test_the_counts_are_those_of_the_stored_segmentation(finished):
    predicted = zarr.open_array(finished.run / "predictions/unseen.zarr/segmentation/0", mode="r")[:]
    with h5py.File("test-labels.h5", "a") as file:
        truth = file["labels"][:]
        # So that something is found, and something is not.
        largest = np.bincount(predicted.ravel().astype(int))[1:].argmax() + 1
        truth[(predicted == largest) & (np.arange(80) < 70)] = 9999
        file["labels"][:] = truth
    finished.change(datasets={"unseen": {"labels": {"path": "test-labels.h5", "connected": False}}}).run_stages()
    objects = [truth == id_ for id_ in np.unique(truth) if id_]
    segments = [(predicted == id_) & (truth != 0) for id_ in np.unique(predicted) if id_]
    found = sum(any(2 * (a & b).sum() >= (a | b).sum() for b in segments) for a in objects)
    assert 0 < found < len(objects)
    assert f"{found} of {len(objects)} objects (" in page(finished)


def test_a_hopeless_score_is_not_announced_like_a_good_one(finished):
    def opening(voi):
        set_scores(finished, unseen={"voi": voi})
        write_report(finished.plan())
        return re.search(r'<section class="box outcome (\w+)">\s*<h2>(.*?)</h2>', page(finished)).groups()

    assert opening(0.034) == ("good", "On the test data (unseen), the result is good.")
    assert opening(9.0) == ("useless", "On the test data (unseen), the result is of no use.")
    assert "voxmill predict" not in page(finished)


def test_a_failed_head_is_not_hidden_by_the_one_that_ranks(events):
    events.run_stages()
    table = read_table(events.run / "predictions/unseen.csv")
    set_scores(events, unseen={"roc_auc/particle": 0.99, "angular_error/heading": 0.1})
    set_scores(events, unseen={"median_absolute_error/energy": 1e6})
    (outcome,) = describe_outcome(best(events))
    assert outcome.headline.endswith("the result is mixed: it is poor or worse for energy.")
    right = (table["particle_true"] == table["particle_predicted"]).sum()
    assert f"particle: {right} of {len(table['particle_true'])} events" in " ".join(outcome.findings)


@pytest.mark.parametrize(
    ("losses", "advice", "line"),
    [
        ([0.9, 0.8, 0.7, 0.6, 0.5, 0.4], "Train for longer: the validation loss still fell by 33%", "iterations: 1200"),
        (
            [0.9, 0.5, 0.6, 0.7, 0.8, 0.9],
            "lowest at iteration 200",
            "more: {split: train, raw: IMAGES, labels: LABELS}",
        ),
        ([0.9, 0.5, 0.5, 0.5, 0.5, 0.5], "has levelled off", "more: {split: train, raw: IMAGES, labels: LABELS}"),
    ],
)
def test_advice_follows_the_validation_loss_and_never_the_test_data(finished, losses, advice, line):
    set_curves(finished, losses)
    for test_score in (0.0, 9.0):
        set_scores(finished, cells_validation={"voi": 1.0}, unseen={"voi": test_score})
        (step,) = remedies(finished)
        assert advice in step.text
        assert step.line == line
        set_scores(finished, cells_validation={"voi": 0.001})
        assert not remedies(finished)


def test_the_advised_line_trains_the_same_run_on(finished):
    (step,) = remedies(finished)
    (run,) = finished.change(training=yaml.safe_load(step.line)).plan().runs.values()
    assert (run.name, run.until) == (finished.run.name, 300)


def test_an_image_has_pixels(finished):
    text = re.sub(r"<summary><strong>Settings.*?</details>|data:image/[^\"]*", "", page(finished), flags=re.DOTALL)
    assert "pixels" in text
    assert "voxels" not in text


def test_a_warning_is_shown_for_as_long_as_its_result_is_in_use(finished, monkeypatch):
    def warn(*arguments):
        logging.getLogger("voxmill.images.tune").warning("<b>%s is odd", "cells\x1b[2J.tif")
        return tune_decoder(*arguments)

    tune_decoder = tune.tune_decoder
    with monkeypatch.context() as patch:
        patch.setattr(tune, "tune_decoder", warn)
        finished.change(task={"decoder": {"min_size": 11}}).run_stages()
    shutil.rmtree(finished.results / "tiny/logs")
    (finished.results / "tiny/report.html").unlink()
    assert finished.run_stages() == {"report": 1}
    source = (finished.results / "tiny/report.html").read_text()
    assert source.index("&lt;b&gt;cells") < source.index("What to try next")
    assert "Warning: <b>cells\\x1b[2J.tif is odd." in format_outcome(finished.plan(), [])

    finished.change(task={"decoder": {"min_size": 12}}).run_stages()
    assert "is odd" not in page(finished)


def test_a_warning_of_training_outlasts_more_training_and_many_are_cut_short(project, monkeypatch):
    from voxmill.training import job

    def warn():
        for number in range(100):
            logging.getLogger("voxmill.training").warning("layer %d is odd", number)

    with monkeypatch.context() as patch:
        patch.setattr(job, "prepare_for_training", warn)
        project.train()
    warnings = collect_warnings(project.change(training={"iterations": 8}).train().plan())
    assert "layer 0 is odd." in warnings
    assert len(warnings) == MOST_PER_JOB + 1
