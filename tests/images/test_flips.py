"""Mirrors and swaps follow the data, and no input is dropped or scrambled."""

import json

import numpy as np
import pytest
import torch
from scenes import balls, experiment

from voxmill.cli import main
from voxmill.images.phantom import tissue
from voxmill.io.store import open_image
from voxmill.targets import affinities

RAW, LABELS = balls((96, 96))
TWO_CLASSES = {"kind": "one_hot", "classes": {"front": [1], "back": [2]}}
ROWS, COLUMNS = np.indices(LABELS.shape)


@pytest.fixture(autouse=True)
def _in_the_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def turns(project):
    """The derived mirrors with their reason, and the swaps."""
    project.run_stages(until="configure")
    newest = max(project.results.glob("data/configuration-*.json"), key=lambda file: file.stat().st_mtime_ns)
    derived = json.loads(newest.read_text())["derived"]
    mirror, swap = (derived[f"training.augment.{name}"] for name in ("mirror", "swap"))
    return mirror["value"], swap["value"], mirror["reason"]


def test_classes_in_one_order_give_their_axis_a_direction(tmp_path):
    one_each = np.where(COLUMNS // 16 == ROWS // 16, LABELS, 0)
    labels = np.where(one_each, np.where(ROWS % 16 < 8, 1, 2), 0)
    dataset = {"raw": RAW, "labels": {"path": labels, "annotated": "all"}}
    project = experiment(tmp_path, {"organs": dataset}, TWO_CLASSES)
    assert turns(project) == (["x"], False, "along y, front comes before back in 100% of the rows that cross both")

    project.change(prediction={"mirrors": True}).run_stages()
    assert torch.load(project.run / "model.pt", weights_only=True)["mirrored_axes"] == ["x"]
    np.save("mirrored.npy", RAW[:, ::-1])
    predictions = []
    for name, *flags in [("organs-raw",), ("mirrored",), ("organs-raw", "--mirrors")]:
        main(["predict", str(project.run), f"{name}.npy", "out.zarr", "--overwrite", *flags])
        predictions.append(open_image(tmp_path / "out.zarr/prediction").read())
    np.testing.assert_allclose(predictions[2], (predictions[0] + predictions[1][..., ::-1]) / 2, atol=1e-3)


def test_a_class_that_keeps_to_one_side_gives_that_axis_a_direction(tmp_path):
    raws, labels = zip(*(balls((48, 48), seed) for seed in range(8)))
    left = [(own == 1 + 3 * (seed % 3)).astype(np.uint8) for seed, own in enumerate(labels)]
    dataset = {"raw": list(raws), "labels": {"path": left, "annotated": "all"}, "axes": "yx"}
    assert turns(experiment(tmp_path, {"organs": dataset}, {"kind": "one_hot", "classes": {"left": [1]}}))[:2] == (
        ["y"],
        False,
    )


def test_classes_that_run_in_different_directions_are_not_swapped(tmp_path):
    labels = np.where(ROWS % 32 == 16, 1, np.where(COLUMNS % 32 == 16, 2, 0))
    assert turns(experiment(tmp_path, {"lines": {"raw": RAW + labels, "labels": labels}}, TWO_CLASSES))[:2] == (
        True,
        False,
    )


@pytest.mark.parametrize("task", ["hot_distance", TWO_CLASSES], ids=["objects", "classes within each other"])
def test_labels_without_a_direction_get_all_turns(tmp_path, task):
    in_the_middle = np.hypot(ROWS % 16 - 8, COLUMNS % 16 - 8) < 2
    labels = LABELS if task == "hot_distance" else (LABELS != 0) * (1 + in_the_middle)
    assert turns(experiment(tmp_path, {"cells": {"raw": RAW, "labels": labels}}, task))[:2] == (True, True)


@pytest.fixture
def with_affinities():
    raw, labels = tissue((80, 80), 0)
    return raw, labels, affinities(labels, [[1, 0], [0, 1]]).astype(np.float32)


def test_affinities_as_raw_are_not_turned(tmp_path, with_affinities):
    raw, labels, edges = with_affinities
    stained = {"raw": np.stack([raw, 255 - raw // 2]), "labels": labels, "axes": "cyx"}
    assert turns(experiment(tmp_path, {"cells": stained}, "affinities"))[:2] == (True, True)
    assert turns(experiment(tmp_path, {"cells": stained | {"raw": edges}}, "affinities"))[:2] == (False, False)


def test_an_array_of_several_channels_is_turned_only_if_it_is_said_to_be_plain(tmp_path, with_affinities):
    raw, labels, edges = with_affinities
    datasets = {"cells": {"raw": raw, "labels": labels, "arrays": {"prior": edges}}}
    project = experiment(tmp_path, datasets, "affinities", model={"inputs": ["raw", "prior"]})
    assert "would scramble the array" in project.change(training={"augment": {"mirror": True}}).refusal()
    assert turns(project.change(training={"augment": None}))[:2] == (False, False)
    project.change(datasets={"cells": {"arrays": {"prior": {"path": "cells-arrays-prior.npy", "directional": False}}}})
    assert turns(project)[:2] == (True, True)


def test_what_the_user_says_of_directions_holds(tmp_path):
    project = experiment(tmp_path, {"cells": {"raw": RAW, "labels": LABELS}}, training={"augment": {"mirror": "y"}})
    project.run_stages(until="configure")
    (configuration,) = project.results.glob("data/configuration-*.json")
    assert json.loads(configuration.read_text())["derived"]["training.augment.swap"]["value"] is False

    flow = {"flow": {"path": "cells-raw.npy", "directional": True}}
    project.change(datasets={"cells": {"arrays": flow}}, model={"inputs": ["raw", "flow"]}, training={"augment": None})
    assert turns(project)[:2] == (False, False)


def test_the_unet_takes_an_array_or_is_told_to_leave_it(tmp_path):
    noise = np.random.default_rng(0).normal(size=RAW.shape)
    dataset = {"raw": noise, "labels": LABELS, "arrays": {"stain": 30_000 * RAW}}
    training = {"iterations": 60, "warmup": 2, "patch": [32, 32], "optimizer": {"lr": 0.02}}
    project = experiment(tmp_path, {"cells": dataset}, training=training)
    assert "write `model: {inputs: [raw, stain]}`" in project.refusal()
    assert project.change(model={"inputs": ["raw"]}).plan().runs

    project.change(model={"inputs": ["raw", "stain"]}).run_stages()
    assert float(project.leaderboard[0]["cells_validation/dice"]) > 0.9
    main(["predict", str(project.run), "cells-raw.npy", "out.zarr", "--array", "stain", "cells-arrays-stain.npy"])
    assert len(np.unique(open_image(tmp_path / "out.zarr/segmentation").read())) == 37
