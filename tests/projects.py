"""A user's project in a folder, and the ways to run it."""

import csv
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

import h5py
import pytest
import torch
import yaml

from voxmill.config.reading import deep_merge
from voxmill.errors import UserError
from voxmill.files import read_json
from voxmill.images.phantom import tissue
from voxmill.job import run_job
from voxmill.pipeline.folders import by_iteration
from voxmill.pipeline.halving import decided_needs
from voxmill.planner import make_plan
from voxmill.project import ROOT, SNAKEFILE
from voxmill.session import Session

TINY = {
    "name": "tiny",
    "datasets": {
        "cells": {"split": "train", "raw": "train.h5/raw", "labels": "train-labels.h5", "voxel_size": [4, 4]},
        "unseen": {"split": "test", "raw": "test.h5/raw", "labels": "test-labels.h5", "voxel_size": [4, 4]},
    },
    "task": {"kind": "affinities", "decoder": {"short_bias": [0.4, 0.6], "long_bias": 0.5, "min_size": 10}},
    "model": {"width": 4, "depth": 2},
    "training": {
        "preset": "cpu",
        "iterations": 6,
        "patch": [16, 16],
        "validate_every": 2,
        "checkpoint_every": 4,
        "device": "cpu",
        "threads": 1,
    },
}


def with_what_it_builds_on(config):
    return [config.with_name("tracking.yaml"), config] if config.stem.endswith("_clips") else [config]


def history_rows(run):
    rows = csv.DictReader(text.splitlines()) if (text := _whole_lines(run / "history.csv")) else ()
    return [{name: float(cell) for name, cell in row.items() if cell} for row in rows]


def _whole_lines(file):
    return file.read_text().rpartition("\n")[0] if file.exists() else ""


def write_h5(path, attributes=None, **arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array).attrs.update(attributes or {})


@dataclass
class Project:
    folder: Path

    @staticmethod
    def create(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for seed, name in enumerate(["train", "test"]):
            raw, labels = tissue((45, 80), seed)
            write_h5(folder / f"{name}.h5", raw=raw)
            write_h5(folder / f"{name}-labels.h5", labels=labels)
        project = Project(folder)
        project.config.write_text(yaml.safe_dump(TINY))
        return project

    @property
    def config(self):
        return self.folder / "experiment.yaml"

    @property
    def results(self):
        return self.folder / "results"

    @property
    def runs(self):
        return sorted((self.results / "tiny" / "runs").iterdir())

    @property
    def run(self):
        (only,) = self.runs
        return only

    def copy(self, folder):
        """With new times on all files."""
        return Project(shutil.copytree(self.folder, folder, copy_function=shutil.copyfile))

    def change(self, **settings):
        self.config.write_text(
            yaml.safe_dump(deep_merge(yaml.safe_load(self.config.read_text()), settings), sort_keys=False)
        )
        return self

    def with_own_code(self, model="Noisy", **args):
        shutil.copyfile(Path(__file__).with_name("own_nets.py"), self.folder / "nets.py")
        return self.change(model=None).change(model={"kind": f"nets.py:{model}", "args": args})

    def checkpoint(self, iteration):
        return torch.load(self.run / f"checkpoints/{iteration}.pt", weights_only=True)

    @property
    def checkpoints(self):
        return list(by_iteration(self.run / "checkpoints", ".pt"))

    @property
    def history(self):
        """A dict for each row, without its empty cells."""
        if not (self.results / "tiny/runs").exists() or not self.runs:
            return []
        return history_rows(self.run)

    @property
    def record(self):
        return read_json(self.run / "run.json")

    def plan(self):
        with chdir(self.folder):
            return make_plan([self.config])

    def refusal(self):
        with pytest.raises(UserError) as caught:
            self.plan()
        assert not self.results.exists()
        return str(caught.value)

    def run_stages(self, until="report"):
        """Call the pending jobs' stages in this process, which saves their start-up. Counts them by stage."""
        with chdir(self.folder):
            session = Session.begin([self.config], {})
            pending = [job for job in session.plan.jobs.values() if job.id not in session.done]
            pending = [job for job in pending if not job.on_request or job.stage == until]
            needed = {need for job in pending for need in job.needs if not job.is_temporary}
            dropped = {job.name for job in pending if job.is_temporary and not job.shard and job.id not in needed}
            pending = [job for job in pending if job.name not in dropped]
            last = max((n for n, job in enumerate(pending) if job.stage == until), default=-1)
            chosen = [job for job in pending[: last + 1] if until != "prepare" or job.stage == until]
            for job in chosen:
                run_job(session.plan_file, job.id)
        return Counter(job.stage for job in chosen)

    def run_all_before_training(self):
        """Training also waits for the checks of the test data, which may be planned after the targets."""
        for stage in ("targets", "statistics"):
            self.run_stages(until=stage)

    def run_halving(self):
        """The same for a sweep whose jobs are not known ahead."""
        counts = Counter()

        def make(job):
            if job.after:
                make(jobs[job.after])
            if job.id not in session.done:
                for need in decided_needs(job, jobs, session.plan.paths):
                    make(jobs[need])
                run_job(session.plan_file, job.id)
                session.done.add(job.id)
                counts[job.stage] += 1

        with chdir(self.folder):
            session = Session.begin([self.config], {})
            jobs = session.plan.jobs
            make(session.plan.report)
        return counts

    @property
    def leaderboard(self):
        return list(csv.DictReader((self.results / "tiny/leaderboard.csv").read_text().splitlines()))

    def train(self):
        self.run_stages(until="train")
        return self

    def failure(self, capsys):
        """What training says as it fails."""
        with pytest.raises(SystemExit) as left:
            self.train()
        said = capsys.readouterr().err
        assert left.value.code
        assert "Traceback" not in said
        return said

    def trainer(self, **variables):
        """The train job as a process, in a group of its own. What it says goes to `said`."""
        self.run_stages(until="targets")
        with chdir(self.folder):
            session = Session.begin([self.config], {})
        job = next(job for job in session.plan.jobs.values() if job.stage == "train")
        with (self.folder / "said.txt").open("a") as said:
            return subprocess.Popen(
                [sys.executable, "-m", "voxmill.job", str(session.plan_file), job.id],
                cwd=self.folder,
                env=os.environ | variables,
                stderr=said,
                start_new_session=True,
            )

    @property
    def said(self):
        return (self.folder / "said.txt").read_text()

    def command(self, *arguments, snakefile=SNAKEFILE, python=sys.executable):
        places = ["--snakefile", snakefile, "--directory", self.folder, "--configfile", self.config]
        return [python, "-m", "snakemake", *arguments, "--cores", "2", *map(str, places)]

    def snakemake(self, *arguments, check=True, **places):
        return call(self.command(*arguments, **places), cwd=ROOT.parent, check=check)


def call(command, cwd, check=True, **variables):
    """Standard output and error together are the result's `stdout`. Its `account` is Snakemake's log of this call."""
    folder = Path(command[command.index("--directory") + 1] if "--directory" in command else cwd)
    earlier_logs = set(folder.glob(".snakemake/log/*"))
    environment = os.environ | variables
    done = subprocess.run(
        command, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=1800
    )
    done.account = "".join(log.read_text() for log in set(folder.glob(".snakemake/log/*")) - earlier_logs)
    assert done.returncode == 0 or not check, done.stdout[-6000:]
    return done


def assert_same_training(one, other):
    """Bit for bit."""
    ours, theirs = ([{n: v for n, v in row.items() if "time" not in n} for row in p.history] for p in (one, other))
    assert ours == theirs
    last = int(ours[-1]["iteration"])
    for part in ("model_state_dict", "loss_state_dict", "average_state_dict", "best_state_dict"):
        torch.testing.assert_close(one.checkpoint(last)[part], other.checkpoint(last)[part], rtol=0, atol=0)


def rules_run(done):
    """How many jobs of each rule Snakemake says that it finished. A bundle counts as its members."""
    counts = Counter(re.findall(r"Finished jobid: \d+ \(Rule: (\w+_\w+)\)", done.account))
    for rule, log in re.findall(
        r"^(?:local)?rule (\w+):\n(?:    .*\n)*?    log: (.*/bundles/.*)", done.account, re.MULTILINE
    ):
        folder = Path(done.args[done.args.index("--directory") + 1])
        counts[rule] += int(re.search(r"bundle of (\d+) jobs", (folder / log).read_text())[1]) - 1
    return counts


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
