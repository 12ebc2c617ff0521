import csv
import json

import h5py
import numpy as np
import pytest
import torch
import zarr
from projects import Project, write_h5

from voxmill.runs import RunFolder
from voxmill.synthetic.tissue import tissue


def checkpoint(project, iteration):
    return torch.load(project.run / f"checkpoints/{iteration}.pt", weights_only=True)


def losses(project):
    return [(row["iteration"], row["loss"]) for row in RunFolder(project.run).history()]


@pytest.mark.parametrize("mishap", ["raised", "killed", "damaged"])
def test_a_resumed_run_ends_as_one_that_never_stopped(project, tmp_path, mishap):
    straight = Project.create(tmp_path / "straight").change(training={"iterations": 10})
    straight.run_stages(until="train")

    project.run_stages(until="train")
    if mishap == "killed":
        (project.run / "checkpoints/6.pt").rename(project.run / "checkpoints/.partial-0-6.pt")
        with (project.run / "history.csv").open("a") as history:
            history.write("7,0.1")
    elif mishap == "damaged":
        (project.run / "checkpoints/6.pt").write_bytes((project.run / "checkpoints/6.pt").read_bytes()[:999])
    project.change(training={"iterations": 10, "workers": 1}).run_stages(until="train")

    assert losses(project) == losses(straight)
    assert len(losses(project)) == 10
    assert not list(project.run.rglob(".partial*"))
    for weights in ("model_state_dict", "average_state_dict", "best_state_dict"):
        torch.testing.assert_close(checkpoint(project, 10)[weights], checkpoint(straight, 10)[weights], rtol=0, atol=0)


def test_the_model_has_the_weights_with_the_lowest_validation_loss(project):
    training = {"iterations": 12, "validate_every": 1, "checkpoint_every": 1, "warmup": 12, "optimizer": {"lr": 3}}
    project.change(training=training).run_stages(until="train")
    best = min(RunFolder(project.run).history(), key=lambda row: row["validation_loss"])["iteration"]
    model = torch.load(project.run / "model.pt", weights_only=True)
    assert model["iteration"] == best < 12
    torch.testing.assert_close(model["model_state_dict"], checkpoint(project, int(best))["average_state_dict"])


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
    training = {"patch": [4, 16, 16], "batch_size": 1, "snapshot_every": 4, "augment": {"mirror": False, "swap": False}}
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
    project.run_stages(until="configure")
    found = json.loads(next(project.results.glob("data/configuration-*.json")).read_text())["normalisation"]
    with h5py.File("train.h5") as file:
        raw = file["raw"][:, :64]
    assert found == {"voxels": raw.size, "mean": [pytest.approx(raw.mean())], "std": [pytest.approx(raw.std())]}


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_asking_for_an_absent_gpu_is_an_error(project, capsys):
    with pytest.raises(SystemExit):
        project.change(training={"device": "cuda"}).run_stages()
    assert "training.device: torch sees no CUDA GPU" in capsys.readouterr().err


def test_a_checkpoint_that_cannot_be_read_just_now_is_not_taken_for_damaged(project):
    project.run_stages(until="train")
    newest = project.run / "checkpoints/6.pt"
    newest.unlink()
    newest.symlink_to(project.folder / "unmounted disk")
    with pytest.raises(SystemExit):
        project.change(training={"iterations": 8}).run_stages()
    assert newest.is_symlink()
    assert len(losses(project)) == 6


def test_narrow_validation_data_are_not_padded_to_a_lower_loss(project):
    project.change(training={"patch": [44, 64], "iterations": 1}).run_stages(until="train")
    (row,) = RunFolder(project.run).history()
    assert row["validation_loss"] == pytest.approx(row["loss"], rel=0.3)


def test_a_finished_run_whose_checkpoints_are_all_damaged_is_not_trained_over(project, capsys):
    project.run_stages(until="train")
    for file in project.run.glob("checkpoints/*.pt"):
        file.write_bytes(b"")
    with pytest.raises(SystemExit):
        project.change(training={"iterations": 8}).run_stages()
    assert "has no sound checkpoint" in capsys.readouterr().err
    assert len(losses(project)) == 6
