"""The Slurm profile on a real one-node cluster."""

import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest
from projects import call

from voxmill.project import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("slurmctld") or os.geteuid() != 0, reason="needs Slurm's programs, and root"),
]


def test_an_experiment_runs_on_slurm(project):
    project.change(training={"threads": 2, "device": "auto"})
    profile = project.folder / "profile"
    profile.mkdir()
    # This cluster keeps no accounts.
    text = re.sub(r"  slurm_account: .*\n", "", (ROOT / "profiles/slurm/config.yaml").read_text())
    (profile / "config.yaml").write_text(text)
    command = project.command("--profile", str(profile), "--slurm-no-account", "--slurm-status-command", "squeue")
    command += ["--slurm-init-seconds-before-status-checks", "2", "--seconds-between-status-checks", "2"]

    # A socket's path must be short.
    with tempfile.TemporaryDirectory() as home:
        call(["sh", Path(__file__).with_name("slurm.sh"), home, *command], project.folder)
        jobs = Path(home, "jobs").read_text().splitlines()

    assert "scored" in (project.results / "tiny/leaderboard.csv").read_text()
    assert len(jobs) == 18
    on_gpu = [re.search(r"Comment=rule_([a-z]+_[a-z]+)", job)[1] for job in jobs if "gres:gpu" in job]
    assert sorted(on_gpu) == ["predict_dataset", "predict_dataset", "train_run"]
