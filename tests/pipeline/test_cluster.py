"""What a cluster's file system must offer, and a job's time limit. The real Slurm is in workflow/test_slurm.py."""

import errno
import fcntl
import time
from types import SimpleNamespace

import psutil
import pytest
from projects import assert_same_training, wait_for

from voxmill.job import run_job
from voxmill.pipeline.cluster import SUBMITTED, Deadline
from voxmill.session import Session


def test_a_file_system_without_flock_is_refused_at_the_start(project, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(SystemExit, match=r"without working locks .* Set `results`"):
        Session.begin([project.config], {})


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("lustre", "rw,localflock", "mounted with localflock"),
        ("nfs", "rw,vers=3,local_lock=all", "mounted with local_lock=all"),
        ("tmpfs", "rw", "in this node's memory"),
    ],
)
def test_results_that_other_nodes_cannot_share_are_refused(project, monkeypatch, kind, options, cause):
    mounts = [("/", "ext4", "rw"), (str(project.folder), kind, options), (f"{project.folder}/res", "ext4", "rw")]
    mounts = [SimpleNamespace(mountpoint=place, fstype=kind, opts=options) for place, kind, options in mounts]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    session = Session.begin([project.config], {})
    with session.held, pytest.raises(SystemExit, match=cause):
        session.start([], on_cluster=True)


def test_a_workflow_without_a_shared_file_system_is_refused(project):
    done = project.snakemake("--shared-fs-usage", "none", "--dry-run", check=False)
    assert done.returncode == 1
    assert done.stdout.splitlines()[-1].startswith("voxmill's jobs need a file system that all nodes share")


@pytest.mark.parametrize(("minutes", "waited", "left"), [(1, 0, 45), (10, 100, 450), (600, 0, 35_700), (1, 70, -25)])
def test_the_deadline_lies_a_margin_ahead_of_the_time_that_was_asked_for(monkeypatch, minutes, waited, left):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    monkeypatch.setattr(time, "time", lambda: 1000.0)
    assert Deadline.find(minutes) is None
    monkeypatch.setenv(SUBMITTED, str(1000 - waited))
    assert Deadline.find(minutes).time == pytest.approx(1000 + left)
    assert Deadline.find(minutes).has_passed == (left < 0)


def test_a_training_stops_at_its_deadline_and_goes_on_to_the_same_weights(project, monkeypatch):
    project.change(training={"iterations": 10**6, "validate_every": 50, "checkpoint_every": 10**6})
    project.run_stages(until="targets")
    alone = project.copy(project.folder / "alone")
    session = Session.begin([project.config], {})
    job = next(job for job in session.plan.jobs.values() if job.stage == "train")

    def once_it_trains(timer):
        """Let the timer's time be up after some iterations, however long this machine takes to start them."""
        assert 3000 < timer.interval <= 3300
        wait_for(lambda: project.history)
        timer.function()

    with monkeypatch.context() as patch:
        patch.delenv("SLURM_JOB_ID", raising=False)
        patch.setattr("threading.Timer.run", once_it_trains)
        patch.setenv(SUBMITTED, str(time.time()))
        with pytest.raises(SystemExit):
            run_job(session.plan_file, job.id, minutes=60)
    assert "its time limit is near" in (project.run / "train.log").read_text()
    (reached,) = project.checkpoints
    for own in (project, alone):
        own.change(training={"iterations": reached + 3}).train()
    assert_same_training(project, alone)
