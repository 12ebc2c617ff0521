import csv
import json
import time

import h5py
import numpy as np
import psutil
import pytest
import torch
import zarr
from projects import history_rows, write_h5
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from voxmill.images.phantom import tissue
from voxmill.pipeline.folders import RunFolder


def test_the_model_has_the_weights_with_the_lowest_validation_loss(project):
    # The validation labels are the opposite of what is learnt, so their loss rises.
    raw, labels = tissue((45, 80), seed=2)
    np.save("raw.npy", raw)
    np.save("opposite.npy", labels == 0)
    project.change(datasets={"held": {"split": "validation", "raw": "raw.npy", "voxel_size": [4, 4]}})
    project.change(datasets={"held": {"labels": {"path": "opposite.npy", "connected": False, "annotated": "all"}}})
    training = {"iterations": 12, "validate_every": 1, "checkpoint_every": 1, "warmup": 1, "optimizer": {"lr": 0.03}}
    project.change(training=training).run_stages(until="train")
    best = min(history_rows(project.run), key=lambda row: row["validation_loss"])["iteration"]
    model = torch.load(project.run / "model.pt", weights_only=True)
    assert model["iteration"] == best < 12
    torch.testing.assert_close(model["model_state_dict"], project.checkpoint(int(best))["average_state_dict"])


def test_a_run_can_end_on_a_checkpoint_from_before_its_first_validation(project):
    project.change(training={"validate_every": 100}).run_stages(until="train")
    (project.run / "checkpoints/6.pt").unlink()
    RunFolder(project.run).update_record(state="interrupted", iterations=0)
    project.change(training={"iterations": 4}).run_stages(until="train")
    assert torch.load(project.run / "model.pt", weights_only=True)["iteration"] == 4


def test_history_has_a_row_for_each_iteration(project):
    project.change(training={"warmup": 4, "optimizer": {"lr": 0.02}}).run_stages(until="train")
    rows = list(csv.DictReader((project.run / "history.csv").read_text().splitlines()))
    assert [float(row["learning_rate"]) for row in rows] == [0.005, 0.01, 0.015, 0.02, 0.02, 0.02]
    assert all(float(row[column]) > 0 for row in rows for column in ("loss", "fetch_time", "step_time"))
    assert [row["iteration"] for row in rows if row["validation_loss"]] == ["2", "4", "6"]


@pytest.mark.parametrize("channels", [(), (2,)])
def test_snapshots_overlay_the_data_in_world_space(project, channels):
    raw, labels = tissue((5, 90, 100), seed=0)
    write_h5("stack.h5", raw=np.broadcast_to(raw, channels + raw.shape), labels=labels)
    dataset = {"raw": "stack.h5/raw", "labels": "stack.h5/labels", "voxel_size": [30, 4, 4], "offset": [60, -8, 100]}
    training = {"patch": [4, 16, 16], "batch_size": 1, "snapshot_every": 4, "augment": False}
    project.change(datasets=None).change(datasets={"cells": dataset}, training=training).run_stages(until="snapshots")

    root = zarr.open_group(project.run / "snapshots.zarr", mode="r")
    assert sorted(root) == sorted(path.stem for path in project.run.glob("snapshots/*.png")) == ["1", "4", "6"]
    arrays = dict(root["4/volumes"].arrays())
    leading = {"raw": channels, "gt": (), "mask": ()} | dict.fromkeys(
        ["target", "weight", "prediction", "gradients"], (5,)
    )
    assert {name: array.shape for name, array in arrays.items()} == {n: (*c, 4, 16, 16) for n, c in leading.items()}
    offset = arrays["gt"].attrs["offset"]
    for name, array in arrays.items():
        assert array.attrs["axes"] == ["c"] * len(leading[name]) + ["z", "y", "x"]
        assert array.attrs["resolution"] == array.attrs["voxel_size"] == [30, 4, 4]
        assert array.attrs["offset"] == offset
        assert array.dtype == (np.uint64 if name == "gt" else np.float32)

    z, y, x = (np.subtract(offset, [60, -8, 100]) / [30, 4, 4]).astype(int)
    np.testing.assert_array_equal(arrays["gt"], labels[z : z + 4, y : y + 16, x : x + 16])
    target, weight, prediction = (arrays[name][:] for name in ("target", "weight", "prediction"))
    np.testing.assert_allclose(arrays["gradients"], weight * (prediction - target) / target.size, atol=1e-9)


def test_statistics_come_from_the_training_region_alone(project):
    project.change(training={"normalise": "dataset"}).run_stages(until="configure")
    found = json.loads(next(project.results.glob("data/configuration-*.json")).read_text())["normalisation"]
    with h5py.File("train.h5") as file:
        raw = file["raw"][:, :64]
    assert found.pop("scaling") is None
    assert found == {"voxels": raw.size, "mean": [pytest.approx(raw.mean())], "std": [pytest.approx(raw.std())]}


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_asking_for_an_absent_gpu_is_an_error(project, capsys):
    with pytest.raises(SystemExit):
        project.change(training={"device": "cuda"}).run_stages()
    assert "training.device: torch sees no CUDA GPU" in capsys.readouterr().err


def test_narrow_validation_data_are_not_padded_to_a_lower_loss(project):
    project.change(training={"patch": [44, 64], "iterations": 1}).run_stages(until="train")
    (row,) = history_rows(project.run)
    assert row["validation_loss"] == pytest.approx(row["loss"], rel=0.3)


def test_the_log_and_the_folder_have_the_timing(project):
    project.run_stages()
    timing, history = RunFolder(project.run).timing(), project.history
    assert list(timing) == ["training", "validation", "prediction/cells_validation", "prediction/unseen"]
    waiting, stepping = (sum(row[column] for row in history) for column in ("fetch_time", "step_time"))
    seconds = waiting + stepping
    expected = {"seconds": seconds, "seconds_per_batch": seconds / 6, "waiting_share": waiting / seconds}
    expected |= {
        "voxels_per_second": 6 * 2 * 16 * 16 / seconds,
        "peak_memory_mib": timing["training"]["peak_memory_mib"],
    }
    assert timing["training"] == pytest.approx(expected)
    assert timing["training"]["peak_memory_mib"] >= psutil.Process().memory_info().rss / 2**20 / 2
    assert timing["prediction/unseen"]["voxels_per_second"] == 45 * 80 / timing["prediction/unseen"]["seconds"]
    assert "waiting for data" in (project.run / "train.log").read_text()
    assert ">prediction/unseen</td>" in (project.results / "tiny/report.html").read_text()


def test_a_run_stops_early_and_stays_stopped(project):
    training = {"iterations": 40, "patience": 2, "warmup": 12, "optimizer": {"lr": 3}, "checkpoint_every": 100}
    project.change(training=training).train()
    losses = {row["iteration"]: row["validation_loss"] for row in project.history if "validation_loss" in row}
    last = min(losses, key=losses.get) + 2 * 2
    assert project.checkpoints == [max(losses)] == [last]
    assert last < 40
    assert (project.run / f"snapshots.zarr/{last:.0f}").exists()
    assert project.change(training={"iterations": 60}).train().record["iterations"] == last


def test_tensorboard_has_each_kind_at_its_interval_and_no_iteration_twice(project):
    intervals = {"scalars_every": 1, "images_every": 3, "histograms_every": 4}
    project.change(training={"tensorboard": intervals}).train()
    (project.run / "checkpoints/6.pt").unlink()
    time.sleep(1)  # Event files are read in the order of the second in their names.
    project.change(training={"iterations": 8}).train()
    events = EventAccumulator(str(project.run / "tensorboard"), {"images": 0, "histograms": 0}).Reload()
    assert [(point.step, point.value) for point in events.Scalars("loss")] == [
        (row["iteration"], pytest.approx(row["loss"])) for row in project.history
    ]
    assert [image.step for image in events.Images("prediction")] == [3, 6, 8]
    assert [histogram.step for histogram in events.Histograms("gradients/head.weight")] == [4, 8]
