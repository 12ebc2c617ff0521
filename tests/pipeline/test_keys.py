"""What a change redoes, and what it leaves."""

import os
import shutil
from collections import Counter

import h5py
import pytest
import zarr

from voxmill.errors import UserError
from voxmill.images.phantom import tissue
from voxmill.pipeline import hashing

DECODING = Counter(tune=1, segment=2, score=1, report=1)
TRAINING = DECODING + Counter(train=1, snapshots=1, predict=2)


def pending(project):
    plan = project.plan()
    return Counter(job.stage for job in plan.jobs.values() if job.id not in plan.done and not job.on_request)


@pytest.mark.parametrize(
    ("change", "redone"),
    [
        ({}, {}),
        ({"training": {"workers": 3, "device": "auto", "threads": 1, "snapshot_every": 2, "checkpoint_every": 1}}, {}),
        ({"training": {"seed": 0, "optimizer": {"kind": "SOAP"}}, "model": {"pooling": "auto"}}, {}),
        ({"training": {"devices": 2, "keep_last": 1, "checkpoint_minutes": 1, "tensorboard": True}}, {}),
        ({"prediction": {"block": [8, 8]}, "tracking": {"uri": "sqlite:///other.db"}}, {}),
        ({"task": {"decoder": {"min_size": 5}}}, DECODING),
        ({"task": {"decoder": {"background": True}}}, DECODING),
        ({"training": {"iterations": 8}}, TRAINING),
        ({"training": {"seed": 1}}, TRAINING),
        ({"task": {"balance": "none"}}, TRAINING),
        ({"model": {"width": 2}}, TRAINING + Counter(configure=1)),
        ({"task": {"lsds": {"sigma": 12}}}, TRAINING + Counter(configure=1, targets=2)),
        (
            {"datasets": {"unseen": {"region": {"y": [0, 20]}}}},
            Counter(statistics=1, predict=1, segment=1, score=1, report=1),
        ),
    ],
)
def test_a_changed_setting(finished, change, redone):
    assert pending(finished.change(**change)) == redone


def test_a_renamed_file_is_the_same_input(finished):
    (finished.folder / "train.h5").rename("renamed.h5")
    assert not pending(finished.change(datasets={"cells": {"raw": "renamed.h5"}}))


@pytest.mark.parametrize(
    ("name", "redone"),
    [
        ("test-labels.h5", Counter(prepare=1, statistics=1, score=1, report=1)),
        ("train-labels.h5", TRAINING + Counter(prepare=1, statistics=2, configure=1, targets=2)),
    ],
)
def test_changed_labels_even_with_their_old_time(finished, name, redone):
    assert not pending(finished)
    before = (finished.folder / name).stat()
    with h5py.File(name, "a") as file:
        file["labels"][3, 3] += 1
    os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert pending(finished) == redone


@pytest.mark.parametrize("largest_hashed", [2**30, 0], ids=["by content", "by names, sizes and times"])
def test_one_changed_chunk_of_a_zarr(finished, monkeypatch, largest_hashed):
    monkeypatch.setattr(hashing, "LARGEST_HASHED", largest_hashed)
    group = zarr.open_group("test.zarr")
    raw, labels = (
        group.create_array(name, data=a, chunks=(16, 16)) for name, a in zip(["raw", "labels"], tissue((45, 80), 1))
    )
    finished.change(datasets={"unseen": {"raw": "test.zarr/raw", "labels": "test.zarr/labels"}}).run_stages()
    labels[20, 20] += 1
    assert finished.run_stages() == Counter(prepare=1, statistics=1, score=1, report=1)
    raw[44, 79] += 1
    assert pending(finished) == Counter(prepare=1, statistics=1, predict=1, segment=1, score=1, report=1)


def test_a_change_behind_an_external_link(finished):
    with h5py.File("link.h5", "w") as file:
        file["labels"] = h5py.ExternalLink("test-labels.h5", "labels")
    assert not pending(finished.change(datasets={"unseen": {"labels": "link.h5/labels"}}))
    with h5py.File("test-labels.h5", "a") as file:
        file["labels"][3, 3] += 1
    assert pending(finished) == Counter(prepare=1, statistics=1, score=1, report=1)


def test_a_decoder_that_changes_back_is_applied_again(finished):
    scores = (finished.run / "metrics.json").read_text()
    finished.change(task={"decoder": {"short_bias": 1, "long_bias": 1}}).run_stages()
    assert (finished.run / "metrics.json").read_text() != scores
    assert finished.change(task={"decoder": {"short_bias": [0.4, 0.6], "long_bias": 0.5}}).run_stages() == DECODING
    assert (finished.run / "metrics.json").read_text() == scores


def test_a_sweep_finds_the_run_that_it_had_before_and_keeps_its_name(finished):
    plan = finished.change(sweep={"grid": {"training.seed": [0, 1]}}).plan()
    assert [name[:-9] for name in plan.runs] == ["run", "seed-1"]
    of_ensemble = Counter(promote=1, assemble=1, predict=2, tune=1, segment=2, score=1)
    assert pending(finished) == TRAINING + of_ensemble


def test_lowering_the_iterations_undoes_nothing(finished):
    plan = finished.change(training={"iterations": 3}).plan()
    assert "has 6 iterations already" in plan.notes[-1]
    assert pending(finished) == Counter(report=1)


def test_a_schedule_with_an_end_has_its_length_in_the_key(project):
    plans = [project.change(training={"schedule": "cosine", "iterations": n}).plan() for n in (6, 8)]
    assert plans[0].runs.keys() != plans[1].runs.keys()
    assert "starts new runs" in plans[1].notes[-1]


def test_swept_settings_that_are_otherwise_unkeyed_get_a_run_each(project):
    plan = project.change(sweep={"grid": {"training.iterations": [2, 4], "task.decoder.min_size": [1, 2]}}).plan()
    assert sorted(run.until for run in plan.runs.values()) == [2, 2, 4, 4]


def test_another_experiment_shares_data_and_targets(finished):
    assert pending(finished.change(name="other")) == TRAINING


@pytest.mark.parametrize(
    ("deleted", "redone"),
    [
        ("predictions/unseen.zarr", Counter(predict=1, segment=1, score=1, report=1)),
        ("metrics.json", Counter(score=1, report=1)),
        (".", TRAINING),
    ],
)
def test_what_was_deleted_is_made_again(finished, deleted, redone):
    path = finished.run / deleted
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert finished.run_stages() == redone
    assert path.exists()


def test_a_run_without_its_checkpoints_is_never_trained_over(finished):
    shutil.rmtree(finished.run / "checkpoints")
    assert pending(finished.change(training={"iterations": 3})) == Counter(report=1)
    with pytest.raises(UserError, match="was trained to iteration 6, but has no checkpoint"):
        finished.change(training={"iterations": 8}).plan()


@pytest.mark.slow
def test_a_change_to_another_array_of_the_same_hdf5_file_is_none(finished):
    with h5py.File("train.h5", "a") as file:
        file["notes"] = [1, 2, 3]
    assert not pending(finished)
