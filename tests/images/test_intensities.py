"""One trained model, on images of any brightness."""

import json

import mlflow
import numpy as np
import pytest
import torch
from scenes import balls, experiment, stop_before_training

from voxmill.cli import main
from voxmill.io.store import open_image
from voxmill.metrics.instances import match
from voxmill.pipeline.folders import RunFolder
from voxmill.volumes.ids import Overlaps

RAW, LABELS = balls((64, 64), seed=1)
RNG = np.random.default_rng(0)
CHANGED = {
    "twelve_bits": (RAW * 4095).astype(np.uint16),
    "floats": RAW,
    "dim_with_an_offset": (RAW * 60 + 1800).astype(np.uint16),
    "hot_pixels": np.where(RNG.random(RAW.shape) < 0.002, 65535, RAW * 300).astype(np.uint16),
}
EMPTY = RNG.normal(100, 4, (128, 128)).astype(np.uint16)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    raw, labels = balls((96, 128))
    raw = (100 + raw * 200).astype(np.uint16)
    raw[5, 5] = 65535
    datasets = {"cells": {"raw": raw, "labels": labels}}
    datasets |= {name: {"split": "predict", "raw": own} for name, own in CHANGED.items()}
    datasets["control"] = {"split": "test", "raw": EMPTY, "labels": np.zeros_like(EMPTY)}
    training = {"iterations": 80, "warmup": 5, "patch": [32, 32], "batch_size": 4, "optimizer": {"lr": 0.02}}
    project = experiment(tmp_path_factory.mktemp("trained"), datasets, training=training)
    project.run_stages()
    return project


def assert_all_are_found(segmentation):
    matches = match(Overlaps.of(LABELS, segmentation))
    assert (len(matches.ious), matches.found) == (16, 16)


@pytest.mark.parametrize("name", CHANGED)
def test_in_the_workflow(trained, name):
    assert_all_are_found(open_image(trained.run / f"predictions/{name}.zarr/segmentation").read())


@pytest.mark.filterwarnings("ignore")  # MLflow's own
def test_at_the_command_line_in_blocks_and_in_python(trained, tmp_path):
    name = "hot_pixels"
    source, output = trained.folder / f"{name}-raw.npy", tmp_path / "out.zarr"
    main(["predict", str(trained.run), str(source), str(output), "--block", "16", "24"])
    in_workflow = open_image(trained.run / f"predictions/{name}.zarr/prediction").read()
    np.testing.assert_allclose(open_image(output / "prediction").read(), in_workflow, atol=1 / 512 + 1e-4)
    assert_all_are_found(mlflow.pyfunc.load_model(str(trained.results / "tiny/model")).predict(CHANGED[name]))


def test_an_empty_field_has_no_object_and_is_a_fine_test_set(trained):
    assert not open_image(trained.run / "predictions/control.zarr/segmentation").read().any()
    assert RunFolder(trained.run).scores()["control/ap50"] is None
    assert trained.leaderboard[0]["state"] == "scored"


def test_a_tie_keeps_the_least_size_that_the_labels_suggest(trained):
    areas = np.bincount(balls((96, 128))[1].ravel())[1:]
    tuned = json.loads((trained.run / "decoder.json").read_text())
    assert sum(own["ap50"] == 1 for own in tuned["candidates"]) > 20
    assert areas.min() / 8 < tuned["chosen"]["min_size"] < areas.min() / 2


def test_an_empty_field_lies_on_the_background_even_where_objects_fill_most_of_the_training_images(tmp_path):
    rows = np.indices((96, 96))[0]
    labels = np.where(rows < 64, 1 + rows // 16, 0)
    raw = RNG.normal(100 + 400 * (labels != 0), 5)
    project = experiment(tmp_path, {"cells": {"raw": raw, "labels": labels, "region": {"x": [0, 80]}}})
    project.change(
        datasets={"held": {"split": "validation", "raw": "cells-raw.npy", "labels": "cells-labels.npy"}}
    ).train()
    scaling = torch.load(project.run / "model.pt", weights_only=True)["normalisation"]["scaling"]
    assert scaling["median_level"] == pytest.approx([0], abs=0.05)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda raw: np.full(raw.shape, 7, np.uint8), "has no contrast: it is a constant 7"),
        (lambda raw: raw.astype(np.float64) + 1e9, "Subtract the offset"),
    ],
)
def test_training_data_without_contrast_are_refused(tmp_path, capsys, change, said):
    project = experiment(tmp_path, {"cells": {"raw": change(RAW), "labels": LABELS}})
    message = stop_before_training(project, capsys)
    assert said in message
    assert "datasets.cells.raw: cells-raw.npy" in message


@pytest.mark.parametrize(
    ("air", "given", "by_image"), [(-1000, None, False), (0, "dataset", False), (-1000, "image", True)]
)
def test_calibrated_values_are_normalised_alike(tmp_path, air, given, by_image):
    raw = (air + (RAW - 0.2) * 1500).astype(np.int16)
    project = experiment(tmp_path, {"cells": {"raw": raw, "labels": LABELS}}, training={"normalise": given}).train()
    normalisation = torch.load(project.run / "model.pt", weights_only=True)["normalisation"]
    assert bool(normalisation["scaling"]) == by_image
    if not by_image:
        assert normalisation["mean"] == pytest.approx([raw[:51].mean()])


def test_a_model_that_normalises_all_alike_warns_of_another_scale_in_the_workflow(tmp_path, capsys):
    datasets = {"cells": {"raw": RAW, "labels": LABELS}, "new": {"split": "predict", "raw": RAW * 4095}}
    experiment(tmp_path, datasets, training={"normalise": "dataset"}).run_stages(until="predict")
    assert "standard deviations from the intensities of training" in capsys.readouterr().err
