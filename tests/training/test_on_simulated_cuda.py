"""The real stages of training and prediction, for every task, on the simulated CUDA device."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from detectors import with_hits
from projects import write_h5
from simulated_cuda import simulated_cuda
from videos import dividing, imaged, write_frames, write_truth

from voxmill.images.phantom import tissue
from voxmill.io import store
from voxmill.losses import AffinityLoss
from voxmill.tasks import kinds
from voxmill.volumes.tiling import BLOCK, CHUNK

CLASSES = {"even": [1], "odd": [2]}
IMAGE_TASKS = {
    "affinities": {},
    "distance": {"classes": CLASSES},
    "embedding": {"free_stds": [0.3]},
    "hot_distance": {"classes": CLASSES},
    "one_hot": {"classes": CLASSES},
    "zeros": {},
}
BRIEFLY = {"iterations": 3, "validate_every": 3, "batch_size": 2, "precision": "fp32"}


def with_task(project, kind, ndim=2):
    for seed, (dataset, name) in enumerate({"cells": "train", "unseen": "test"}.items()):
        raw, labels = tissue((8, 24, 40)[-ndim:], seed)
        write_h5(f"{name}.h5", raw=raw)
        write_h5(
            f"{name}-labels.h5",
            labels=np.where(labels, 1 + labels % 2, 0) if "classes" in IMAGE_TASKS[kind] else labels,
        )
        project.change(datasets={dataset: {"voxel_size": [8, 4, 4][-ndim:], "axes": "zyx"[-ndim:]}})
    project.change(task=None).change(task={"kind": kind} | IMAGE_TASKS[kind])
    return project.change(training=BRIEFLY | {"patch": [4, 16, 16][-ndim:]})


def run_on_the_gpu(project):
    """Train and predict there, and return the prediction of the test data."""
    project.change(training={"device": "cuda"})
    with simulated_cuda() as gpu:
        project.run_stages(until="train")
        assert gpu.operators["optimization.py"]
        gpu.reset_counts()
        project.run_stages(until="predict")
        assert gpu.operators.total()
    assert project.record["state"] == "trained"
    values = prediction(project)
    assert np.isfinite(values).all()
    return values


def prediction(project):
    path = project.run / "predictions/unseen.zarr/prediction"
    return store.open_node(path / "0" if (path / "0").exists() else path)[...]


def losses(project):
    return [row["loss"] for row in project.history]


def test_no_task_is_left_out():
    assert {*IMAGE_TASKS, "events"} == set(kinds())


@pytest.mark.parametrize(
    ("kind", "ndim"), [*((kind, 2) for kind in IMAGE_TASKS), ("affinities", 3), ("embedding", 3)], ids=str
)
def test_a_task_gives_what_it_gives_on_the_cpu(project, tmp_path_factory, kind, ndim):
    with_task(project, kind, ndim).change(training={"optimizer": "SGD"}, prediction={"mirrors": True})
    project.run_all_before_training()
    on_cpu = project.copy(tmp_path_factory.mktemp("cpu") / "project")
    on_cpu.run_stages(until="predict")
    np.testing.assert_allclose(run_on_the_gpu(project), prediction(on_cpu), atol=1e-3)
    assert losses(project) == pytest.approx(losses(on_cpu), rel=1e-3)


@pytest.mark.slow
def test_a_video_is_tracked_in_clips(project):
    labels, parents = dividing()
    project.change(datasets=None, task=None)
    for seed, (name, split) in enumerate({"cells": "train", "held": "validation", "unseen": "test"}.items()):
        write_frames(project.folder / name, "t", imaged(labels, seed))
        write_truth(project.folder / f"{name}_GT", labels, parents)
        project.change(datasets={name: {"split": split, "raw": name, "labels": f"{name}_GT/TRA"}})
    run_on_the_gpu(project.change(task={"kind": "embedding"}, training=BRIEFLY | {"patch": [4, 24, 24]}))


def test_events(events):
    run_on_the_gpu(events.change(training=BRIEFLY | {"batch_size": 8, "score_every": 3}))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_hits(events, precision):
    run_on_the_gpu(with_hits(events).change(training=BRIEFLY | {"batch_size": 8, "precision": precision}))


def test_a_resnet_in_bf16_with_fused_adamw(project):
    with_task(project, "hot_distance").change(model=None).change(model={"kind": "resnet18", "depth": 1})
    run_on_the_gpu(
        project.change(training={"precision": "bf16", "optimizer": "AdamW"}, prediction={"precision": "bf16"})
    )


def test_fp16_with_its_scaler_and_all_that_watches_training(project):
    watching = {"score_every": 3, "snapshot_every": 2, "snapshot_gradients": ["output"], "tensorboard": True}
    run_on_the_gpu(project.change(training=BRIEFLY | watching | {"precision": "fp16", "clip": 1, "accumulate": 2}))
    assert all(row["loss_scale"] > 1 for row in project.history)


def test_a_checkpoint_from_the_cpu_is_resumed_with_warps_from_a_worker(project):
    project.change(training=BRIEFLY | {"augment": {"rotate": 30}, "workers": 1}).train()
    before = losses(project)
    run_on_the_gpu(project.change(training={"iterations": 5}))
    assert losses(project)[:3] == before
    assert len(losses(project)) == 5


def test_a_tensor_that_is_left_on_the_cpu_is_caught(project, monkeypatch, capsys):
    forward = AffinityLoss.forward

    def with_a_mistake(self, output, target, weight):
        return forward(self, output + torch.zeros(output.shape[-1]), target, weight)

    monkeypatch.setattr(AffinityLoss, "forward", with_a_mistake)
    project.change(training={"iterations": 1}).train()
    with simulated_cuda():
        assert "same device" in project.change(training={"iterations": 2, "device": "cuda"}).failure(capsys)


def test_a_step_launches_at_most_200_operators_outside_the_default_network():
    benchmark = runpy.run_path(Path(__file__).parents[2] / "benchmarks/operators.py")
    counts = benchmark["count"](benchmark["unet"](width=8, depth=3), patch=(8, 8, 8))
    assert 0 < counts["of which SOAP"] < counts["outside them"] <= 200


def test_blocks_in_flight_shrink_until_they_fit_and_leave_no_seams(project, monkeypatch, capsys):
    monkeypatch.setitem(BLOCK, "yx", (48, 32))
    monkeypatch.setitem(CHUNK, "yx", (16, 16))
    project.change(training=BRIEFLY, prediction={"rounded": False}).run_stages(until="predict")
    expected = prediction(project)
    project.change(training={"device": "cuda"}, prediction={"block": [48, 32]})
    shutil.rmtree(project.run / "predictions")
    with simulated_cuda(largest_tensor=50_000):
        project.run_stages(until="predict")
    assert "ran out of memory, so blocks are now" in capsys.readouterr().err
    np.testing.assert_allclose(prediction(project), expected, atol=1e-5)


def test_a_prediction_is_rounded_on_the_gpu_and_arrives_as_float32(project):
    with_task(project, "hot_distance", ndim=3).change(prediction={"rounded": False})
    exact = run_on_the_gpu(project)
    with simulated_cuda():
        project.change(prediction={"rounded": True}).run_stages()
    assert (exact * 256 % 1).any()
    np.testing.assert_array_equal(prediction(project), np.rint(exact * 256) / 256, strict=True)
