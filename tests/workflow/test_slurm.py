"""The Slurm profile on a real cluster, whose two nodes are on this machine."""

import os
import re
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import zarr
from projects import assert_same_training, call, history_rows

from voxmill.project import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("slurmctld") or os.geteuid() != 0, reason="needs Slurm's programs, and root"),
]

SLEEPING = """
import functools, os, time
if "SLURM_JOB_ID" in os.environ:
    forward = Noisy.forward
    @functools.wraps(forward)
    def sleeping(self, *args, **named):
        time.sleep(self.training / 2)
        return forward(self, *args, **named)
    Noisy.forward = sleeping
"""
# Runs Snakemake, and does its part once a condition holds. Both must be within the cluster's namespaces.
BESIDE = """
"$@" & snakemake=$!
until {condition}; do kill -0 $snakemake || exit 1; sleep 0.2; done
{action}
wait $snakemake
"""
HAS_TRAINED = "[ $(cat results/tiny/runs/*/history.csv 2>/dev/null | wc -l) -gt 5 ]"


def on_slurm(project, *arguments, first="", condition="true", action="", may_fail=False, **variables):
    """Returns Slurm's account of each job, and the arguments of each sbatch."""
    profile = project.folder / "profile"
    profile.mkdir()
    # This cluster keeps no accounts.
    text = re.sub(r"  slurm_account: .*\n", "", (ROOT / "profiles/slurm/config.yaml").read_text())
    (profile / "config.yaml").write_text(text)
    command = project.command(
        *arguments, "--profile", str(profile), "--slurm-no-account", "--slurm-status-command", "squeue"
    )
    command += ["--slurm-init-seconds-before-status-checks", "2", "--seconds-between-status-checks", "2"]
    script = first + BESIDE.format(condition=condition, action=action)
    if may_fail:
        script += "true\n"
    # A socket's path must be short.
    with tempfile.TemporaryDirectory() as home:
        cluster = ["sh", Path(__file__).with_name("slurm.sh"), home]
        call([*cluster, "sh", "-c", script, "sh", *command], project.folder, **variables)
        return [Path(home, name).read_text().splitlines() for name in ("jobs", "sbatch")]


def of_rule(lines, rule):
    return [line for line in lines if f"rule_{rule}_" in line]


def test_a_sweep_runs_in_blocks_on_slurm_while_its_config_is_broken(project):
    server = f"{sys.executable} -m mlflow server --port 5055 --workers 1 --backend-store-uri sqlite:///server.db"
    project.change(training={"device": "auto"}, prediction={"segment_block": [45, 40]}, jobs={"minutes": 0})
    project.change(sweep={"grid": {"training.devices": [1, 2]}}, tracking={"uri": "http://127.0.0.1:5055"})
    config = project.config.read_text()
    jobs, submitted = on_slurm(
        project,
        first=f"MLFLOW_DISABLE_TELEMETRY=true MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false {server} >server.log 2>&1 &",
        condition="squeue --noheader | grep -q .",
        action="echo 'name: [broken' >experiment.yaml",
    )
    project.config.write_text(config)

    assert (project.results / "tiny/leaderboard.csv").read_text().count("scored") == 2
    assert all("JobState=COMPLETED" in job for job in jobs)
    assert len(of_rule(submitted, "segment_dataset")) > 4
    with_gpus = [line for line in submitted if "--gpus" in line]
    assert sorted(with_gpus) == sorted(of_rule(submitted, "train_run") + of_rule(submitted, "predict_dataset"))
    (both,) = (line for line in with_gpus if "--gpus=2" in line)
    assert {"--nodes=1", "--cpus-per-task=2", "gpu"} <= set(both.split())
    assert "--ntasks" not in both
    assert "NumTasks=1 " in next(job for job in jobs if "gres:gpu:2" in job)
    with closing(sqlite3.connect(project.folder / "server.db")) as store:
        assert store.execute("select count(*) from metrics where key = 'loss'").fetchall() == [(12,)]


def test_a_job_with_a_gpu_that_torch_cannot_use_stops_and_has_asked_for_the_hosts_memory(project):
    project.change(training={"preset": "gpu", "device": "auto", "budget_mib": 40_000}).run_all_before_training()
    project.change(training={"preset": None})
    _, submitted = on_slurm(project, "train", "--retries", "0", may_fail=True, TELL_OF_GPUS="1")
    # Any other preset would have needed its own `configure` job.
    (training,) = submitted
    assert "--gpus=1" in training
    assert int(re.search(r"--mem (\d+)", training)[1]) < 8000
    (log,) = (project.results / "tiny/logs/train").rglob("*.log")
    assert "the cluster gave this job a GPU, but torch sees no CUDA GPU" in log.read_text()
    assert not project.history


def test_halving_queues_only_the_runs_that_go_on(project):
    project.change(sweep={"grid": {"model.width": [2, 3, 4]}, "halving": {"finalists": 1, "least": 1}})
    project.run_all_before_training()
    _, submitted = on_slurm(project, "train")
    assert (len(of_rule(submitted, "train_run")), of_rule(submitted, "promote_runs")) == (3 + 2 + 1, [])
    assert sorted(len(history_rows(run)) for run in project.runs) == [1, 3, 6]


def slowly(project, iterations):
    """Each step sleeps, so that the time does not depend on the machine. Returns a twin that was left alone."""
    project.with_own_code().change(training={"iterations": iterations, "validate_every": 50, "checkpoint_every": 999})
    with (project.folder / "nets.py").open("a") as file:
        file.write(SLEEPING)
    alone = project.copy(project.folder / "alone").train()
    project.run_all_before_training()
    return alone


def test_a_cancelled_training_comes_back_with_more_memory_and_the_same_weights(project):
    alone = slowly(project, 40)
    _, submitted = on_slurm(project, "train", condition=HAS_TRAINED, action="scancel $(squeue --noheader --format=%i)")
    first, second = (int(re.search(r"--mem (\d+)", line)[1]) for line in submitted)
    assert second == 2 * first
    assert 0 < int(re.findall(r"from iteration (\d+) to", (project.run / "train.log").read_text())[1]) < 40
    assert_same_training(project, alone)


@pytest.mark.parametrize(("mode", "submissions"), [("CANCEL", 2), ("REQUEUE", 1)])
def test_a_preempted_training_comes_back_with_the_same_weights(project, mode, submissions):
    alone = slowly(project, 60)
    preempt = "sbatch --partition urgent --nodes 2 --exclusive --output /dev/null --wrap 'sleep 3'"
    jobs, submitted = on_slurm(project, "train", condition=HAS_TRAINED, action=preempt, PREEMPT_MODE=mode)
    assert len(of_rule(submitted, "train_run")) == submissions
    assert ("JobState=PREEMPTED" if mode == "CANCEL" else "Restarts=1") in jobs[0]
    assert 0 < int(re.findall(r"from iteration (\d+) to", (project.run / "train.log").read_text())[1]) < 60
    assert_same_training(project, alone)


def test_blocks_give_the_same_result_on_two_nodes_as_on_one(project):
    project.change(prediction={"segment_block": [45, 40]}, jobs={"minutes": 0}).run_stages(until="tune")
    alone = project.copy(project.folder / "alone")
    alone.run_stages(until="segment")
    jobs, _ = on_slurm(project, "segment")
    nodes = {re.search(r" NodeList=(\w+)", job)[1] for job in of_rule(jobs, "segment_dataset")}
    assert nodes == {"one", "two"}
    for dataset in ("cells_validation", "unseen"):
        image = f"predictions/{dataset}.zarr/segmentation/0"
        on_one, on_two = (zarr.open_array(place.run / image, mode="r")[...] for place in (alone, project))
        assert on_one.any()
        np.testing.assert_array_equal(on_two, on_one)


def test_a_training_that_needs_three_time_limits_ends_with_the_same_weights(project):
    alone = slowly(project.change(jobs={"longest_minutes": 1}), 190)
    (job,), _ = on_slurm(project, "train", "--retries", "0")
    assert int(re.search(r"Restarts=(\d+)", job)[1]) >= 2
    assert "TimeLimit=00:01:00" in job
    assert_same_training(project, alone)
