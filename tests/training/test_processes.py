"""Real trainers, alone and under torchrun, and real signals."""

import ipaddress
import os
import random
import re
import signal
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
import torch
import zarr
from projects import Project, assert_same_training, wait_for

slow = pytest.mark.slow


def noisy(folder, **training):
    return Project.create(folder).with_own_code().change(training={"validate_every": 50} | training)


@contextmanager
def running(project, **variables):
    """Whatever happens in the test, the trainer ends, and then all that it started."""
    trainer = project.trainer(**variables)
    try:
        yield trainer
    finally:
        trainer.kill()
        trainer.wait()


def finish(project, **variables):
    with running(project, **variables) as trainer:
        return trainer.wait(300)


def reach(project, trainer, iteration):
    """Returns the trainer's processes."""

    def reached():
        assert trainer.poll() is None, project.said
        return len(project.history) >= iteration

    wait_for(reached)
    return [psutil.Process(trainer.pid), *psutil.Process(trainer.pid).children(recursive=True)]


def wait_until_gone(processes):
    def is_gone(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    wait_for(lambda: all(map(is_gone, processes)), seconds=60)


@pytest.mark.parametrize(("devices", "kills"), [(1, 2), pytest.param(1, 8, marks=slow), pytest.param(2, 6, marks=slow)])
@pytest.mark.slow
def test_kills_at_random_moments_lose_nothing(tmp_path, devices, kills):
    rng = random.Random(kills)
    settings = {"iterations": 125 * kills, "devices": devices, "checkpoint_every": 7, "keep_last": 2}
    straight, project = noisy(tmp_path / "straight", **settings), noisy(tmp_path / "killed", workers=1, **settings)
    assert straight.train() if devices == 1 else finish(straight) == 0

    for number in range(kills):
        sent = [signal.SIGTERM, signal.SIGKILL][number % 2]
        with running(project) as trainer:
            processes = reach(project, trainer, len(project.history) + rng.randrange(5, 50) if number else 5)
            time.sleep(rng.uniform(0, 0.05))
            # The job alone, or everything, as a scheduler does.
            for process in processes if number % 4 > 1 else processes[:1]:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(sent)
            assert trainer.wait(60) == (128 + sent if sent == signal.SIGTERM else -sent), project.said
            wait_until_gone(processes)
        if sent == signal.SIGTERM:
            assert project.checkpoints[-1] == len(project.history)

    assert project.train() if devices == 1 else finish(project) == 0
    assert_same_training(project, straight)
    assert "Traceback" not in project.said


def test_a_twin_leaves_at_once_and_names_the_first(tmp_path, capsys):
    project = noisy(tmp_path, iterations=10**6, workers=1)
    with running(project) as first:
        worker = reach(project, first, 10)[-1]
        assert f"is at work here (process {first.pid} on " in project.failure(capsys)
        # A worker that outlives its trainer must not keep the lock.
        worker.suspend()
    try:
        assert project.change(training={"iterations": len(project.history) + 1}).train().record["state"] == "trained"
    finally:
        worker.resume()
    wait_until_gone([worker])


def test_two_processes_match_one(tmp_path):
    """With a layer that is frozen, one that is unused, a loss that learns, and accumulation."""
    training = {"batch_size": 8, "freeze": "first", "clip": 0.1, "warmup": 0, "optimizer": {"kind": "SGD", "lr": 0.5}}
    one, two = (
        Project.create(tmp_path / name)
        .with_own_code("Plain")
        .change(training=training, loss={"kind": "nets.py:Scaled", "args": {"start": 0.5}})
        for name in ("one", "two")
    )
    assert finish(two.change(training={"devices": 2, "accumulate": 2, "other_ranks_log_level": "info"})) == 0, two.said
    for part in ("model_state_dict", "loss_state_dict"):
        torch.testing.assert_close(two.checkpoint(6)[part], one.train().checkpoint(6)[part])
    assert [row["loss"] for row in two.history] == pytest.approx([row["loss"] for row in one.history])
    assert len(re.findall(r": iteration 6 of 6", two.said)) == two.said.count(": [rank 1] iteration 6 of 6") == 1


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    project = noisy(tmp_path_factory.mktemp("straight"), iterations=10, devices=2)
    assert finish(project) == 0
    assert "[rank 1]" not in project.said
    return project


@slow
@pytest.mark.parametrize(
    ("mishap", "saved", "message"),
    [
        ("forward 7 SIGUSR1 1", [4, 7], "stopped by SIGUSR1"),
        ("forward 7 raise 1", [4, 6], "[rank 1] the model raised ValueError"),
        ("backward 7 raise 1", [4, 6], "[rank 1] the backward pass raised ValueError"),
        ("forward 7 raise 0", [4, 6], "the model raised ValueError"),
        ("forward 7 SIGKILL 1", [4, 6], "rank 1 by SIGKILL"),
        ("forward 7 SIGKILL 0", [4], "rank 0 by SIGKILL"),
    ],
)
def test_what_strikes_one_rank_ends_all(tmp_path, straight, mishap, saved, message):
    project = noisy(tmp_path, iterations=10, devices=2)
    assert finish(project, MISHAP=mishap) != 0
    assert project.checkpoints == saved
    assert message in project.said
    assert "Traceback" not in project.said
    assert finish(project) == 0
    assert_same_training(project, straight)


@slow
def test_a_nan_on_another_rank_is_named_and_saved(tmp_path):
    project = noisy(tmp_path, devices=2)
    assert finish(project, MISHAP="forward 3 nan 1") == 0
    offset = zarr.open_array(project.run / "snapshots.zarr/3/batch/1/volumes/raw", mode="r").attrs["offset"]
    assert project.record["reason"] == f"the loss became nan at iteration 3, on cells at {offset}"


@slow
def test_ranks_listen_on_loopback_only_and_stop_on_ctrl_c(tmp_path):
    project = noisy(tmp_path, iterations=10**6, devices=2)
    with running(project) as trainer:
        processes = reach(project, trainer, 5)
        listening = [c.laddr.ip for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
        os.killpg(trainer.pid, signal.SIGINT)
        assert trainer.wait(60) == 130
    assert listening
    assert all(ipaddress.ip_address(address).is_loopback for address in listening)
    assert project.checkpoints[-1] == len(project.history)
