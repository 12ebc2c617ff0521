"""Whatever stops a run, it goes on to the same weights. Here the trainer is this process."""

import os
import re
import resource
import signal

import numpy as np
import psutil
import pytest
import torch
import zarr
from projects import Project, assert_same_training

from voxmill.cli import main
from voxmill.pipeline.folders import RunFolder
from voxmill.sampling.random_location import RandomPatches
from voxmill.training import trainer


def fragile(project):
    optimizer = {"kind": "nets.py:FragileSGD", "lr": 0.1, "args": {"momentum": 0.9}}
    loss = {"kind": "nets.py:Scaled", "args": {"start": 0.5}}
    return project.with_own_code().change(loss=loss, training={"iterations": 10, "optimizer": optimizer})


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    return fragile(Project.create(tmp_path_factory.mktemp("straight"))).train()


@pytest.mark.parametrize(
    ("mishap", "saved", "message"),
    [
        ("forward 7 SIGTERM", [4, 7], "stopped by SIGTERM. The same snakemake command carries on."),
        ("backward 3 SIGINT", [3], "stopped by SIGINT"),
        ("optimizer 8 SIGUSR1", [4, 8], "stopped by SIGUSR1"),
        ("forward 1 raise", [], "the model raised ValueError: a mishap\n  nets.py, line"),
        ("forward 7 raise", [4, 6], "iteration 6 has a checkpoint"),
        ("backward 7 raise", [4, 6], "the backward pass raised ValueError"),
        ("optimizer 7 raise", [4], "iteration 7 was half done"),
        ("validation 6 raise", [4, 6], "a mishap"),
        ("validation 10 raise", [4, 8, 10], "a mishap"),
    ],
)
def test_a_stopped_run_ends_as_one_that_never_stopped(project, straight, capsys, monkeypatch, mishap, saved, message):
    monkeypatch.setenv("MISHAP", mishap)
    assert message in fragile(project).failure(capsys)
    assert project.checkpoints == saved
    assert project.record["state"] == ("failed" if "raise" in mishap else "interrupted")
    monkeypatch.delenv("MISHAP")
    assert_same_training(project.change(training={"workers": 2}).train(), straight)
    assert project.checkpoints == [4, 8, 10]
    assert message in (project.run / "train.log").read_text()


@pytest.mark.parametrize(
    ("mishap", "saved"), [("forward 3 SIGTERM", [3]), ("forward 8 raise", [4, 7]), ("optimizer 8 raise", [4])]
)
def test_so_does_one_that_runs_ahead_as_on_a_gpu(project, straight, capsys, monkeypatch, mishap, saved):
    monkeypatch.setitem(trainer.SECONDS_AHEAD, "cpu", 600)
    monkeypatch.setenv("MISHAP", mishap)
    fragile(project).failure(capsys)
    assert project.checkpoints == saved
    monkeypatch.delenv("MISHAP")
    assert_same_training(project.train(), straight)


def test_a_run_keeps_the_derived_settings_that_it_began_with(finished):
    folder = RunFolder(finished.run)
    began_with = folder.record().derived | {"training.augment.noise": {"value": 0.05, "reason": "an earlier rule"}}
    folder.update_record(derived=began_with)
    finished.change(training={"iterations": 8}).train()
    assert folder.record().derived == began_with


@pytest.mark.parametrize("mishap", ["none", "killed", "cut short", "one bit flipped"])
def test_more_iterations_continue_from_the_newest_sound_checkpoint(project, straight, capsys, mishap):
    newest = fragile(project).change(training={"iterations": 6}).train().run / "checkpoints/6.pt"
    content = newest.read_bytes()
    if mishap == "killed":
        newest.rename(newest.with_name(".partial-0123abcd-6.pt"))
        with (project.run / "history.csv").open("a") as history:
            history.write("7,0.1")
    elif mishap == "cut short":
        newest.write_bytes(content[:999])
    elif mishap == "one bit flipped":
        at = content.index(project.checkpoint(6)["model_state_dict"]["body.0.weight"].numpy().tobytes())
        newest.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])

    assert_same_training(project.change(training={"iterations": 10}).train(), straight)
    said = capsys.readouterr().err
    assert f"from iteration {6 if mishap == 'none' else 4} to 10" in said
    assert ("6.pt is damaged" in said) == (mishap not in ("none", "killed"))
    assert not list(project.run.rglob(".partial*"))


@pytest.mark.parametrize(("keep_last", "kept"), [(None, [3, 6, 9, 11]), (2, [9, 11])])
def test_interim_checkpoints_replace_each_other(project, capsys, monkeypatch, keep_last, kept):
    training = {"iterations": 11, "checkpoint_every": 3, "checkpoint_minutes": 1e-9, "keep_last": keep_last}
    monkeypatch.setenv("MISHAP", "optimizer 9 raise")
    fragile(project).change(training=training).failure(capsys)
    assert project.checkpoints == [3, 6, 8]
    monkeypatch.delenv("MISHAP")
    assert project.train().checkpoints == kept


def test_a_full_disk_costs_no_more_than_the_steps_since_a_checkpoint(project, straight, capsys):
    fragile(project).change(training={"iterations": 4}).train()
    (project.run / "train.log").unlink()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    project.change(training={"iterations": 10}).run_stages(until="targets")
    resource.setrlimit(resource.RLIMIT_FSIZE, ((project.run / "checkpoints/4.pt").stat().st_size - 99, limits[1]))
    try:
        said = project.failure(capsys)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "checkpoints/8.pt: File too large." in said
    assert [file.name for file in (project.run / "checkpoints").iterdir()] == ["4.pt"]
    assert_same_training(project.train(), straight)


@pytest.mark.parametrize(
    ("fate", "message"),
    [(lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed by SIGKILL"), (lambda: 1 / 0, "ZeroDivisionError")],
)
def test_a_worker_that_dies_ends_the_run_with_its_cause(project, straight, capsys, monkeypatch, fate, message):
    fetch = RandomPatches.__getitem__
    with monkeypatch.context() as patch:
        patch.setattr(RandomPatches, "__getitem__", lambda self, n: fate() if n == 6 else fetch(self, n))
        assert re.search(f"a data worker .*{message}", fragile(project).change(training={"workers": 2}).failure(capsys))
    assert project.checkpoints == [4, 5]
    assert not [child for child in psutil.Process().children() if child.cmdline() == psutil.Process().cmdline()]
    assert_same_training(project.train(), straight)


@pytest.mark.parametrize(
    ("mishap", "cause"), [("forward 12 nan", "the loss became nan"), ("backward 12 nan", "the gradient was not finite")]
)
def test_divergence_names_and_saves_its_batch_and_reaches_no_checkpoint(project, monkeypatch, mishap, cause):
    monkeypatch.setenv("MISHAP", mishap)
    fragile(project).change(training={"batch_size": 4, "accumulate": 2, "checkpoint_every": 1}).train()
    assert project.checkpoints == [row["iteration"] for row in project.history] == [1, 2, 3, 4, 5]
    assert all(value.isfinite().all() for value in project.checkpoint(5)["model_state_dict"].values())

    snapshot = zarr.open_group(project.run / "snapshots.zarr/6", mode="r")
    suspects = [snapshot[f"batch/{n}/volumes/raw"] for n in range(2 if "forward" in mishap else 0, 4)]
    places = "; ".join(f"cells at {raw.attrs['offset']}" for raw in suspects)
    assert (project.record["state"], project.record["reason"]) == ("diverged", f"{cause} at iteration 6, on {places}")
    np.testing.assert_array_equal(snapshot["volumes/raw"], suspects[0])


def test_weights_that_an_optimizer_spoils_reach_no_checkpoint(project, monkeypatch):
    monkeypatch.setenv("MISHAP", "optimizer 8 nan")
    assert (
        fragile(project)
        .train()
        .record["reason"]
        .startswith("the optimizer made weights that are not finite at iteration 8")
    )
    assert project.checkpoints == [4]


def test_the_scaler_does_not_skip_for_ever(project):
    project.with_own_code("Plain").change(loss="nets.py:kinked", training={"precision": "fp16", "iterations": 99})
    assert project.train().record["reason"].startswith("the gradient was not finite at iteration 17")


def test_an_awkward_model_resumes_exactly_too(project, tmp_path):
    straight = Project.create(tmp_path / "straight").with_own_code("Awkward").train()
    project.with_own_code("Awkward").change(training={"iterations": 4}).run_stages()
    project.change(training={"iterations": 6}).train()
    losses = [[row["validation_loss"] for row in each.history[1::2]] for each in (project, straight)]
    assert losses[0] == losses[1]
    assert np.isfinite(losses).all()
    assert project.checkpoint(6)["model_state_dict"]["_extra_state"]["steps"] == 6


def test_state_that_could_not_be_resumed_fails_at_the_first_step(project, capsys):
    assert "Keep only tensors and Python's plain values" in project.with_own_code("Awkward", note=1).failure(capsys)
    assert len(project.history) == 1


def test_a_step_that_the_scaler_skips_is_no_failure_and_its_scale_is_resumed(project, capsys, monkeypatch):
    fragile(project).change(training={"precision": "fp16", "checkpoint_every": 1, "iterations": 5})
    monkeypatch.setenv("MISHAP", "backward 5 nan")
    project.train()
    monkeypatch.delenv("MISHAP")
    scales = [row["loss_scale"] for row in project.change(training={"iterations": 6}).train().history]
    assert scales[3] / 2 == scales[4] == scales[5]
    before, skipped, after = (project.checkpoint(n)["model_state_dict"]["head.1.weight"] for n in (4, 5, 6))
    assert torch.equal(before, skipped)
    assert not torch.equal(skipped, after)


def test_a_diverged_run_that_is_set_aside_does_not_pass_for_scored(project, capsys):
    with pytest.raises(SystemExit):
        project.change(training={"optimizer": {"lr": 1e30}}).run_stages()
    main(["set-aside", "experiment.yaml", "--run", f"{project.run}/"])
    main(["leaderboard", "experiment.yaml"])
    assert "unfinished" in capsys.readouterr().out


def test_a_run_that_is_set_aside_is_kept_and_trained_afresh(project, capsys):
    first = project.train().record["id"]
    with pytest.raises(SystemExit, match=f'no run "run" .* {project.run.name}'):
        main(["set-aside", "experiment.yaml", "--run", "run"])
    for _ in range(2):
        main(["set-aside", "experiment.yaml", "--run", project.run.name])
        assert project.run_stages(until="train") == {"train": 1}
    assert project.record["id"] != first
    assert len(list(project.results.glob("tiny/set-aside/*/checkpoints/6.pt"))) == 2


def test_a_checkpoint_that_cannot_be_read_just_now_is_not_taken_for_damaged(project):
    project.run_stages(until="train")
    newest = project.run / "checkpoints/6.pt"
    newest.unlink()
    newest.symlink_to(project.folder / "unmounted disk")
    with pytest.raises(SystemExit):
        project.change(training={"iterations": 8}).run_stages()
    assert newest.is_symlink()
    assert len(project.history) == 6


def test_a_finished_run_whose_checkpoints_are_all_damaged_is_not_trained_over(project, capsys):
    project.run_stages(until="train")
    for file in project.run.glob("checkpoints/*.pt"):
        file.write_bytes(b"")
    with pytest.raises(SystemExit):
        project.change(training={"iterations": 8}).run_stages()
    assert "has no sound checkpoint" in capsys.readouterr().err
    assert len(project.history) == 6
