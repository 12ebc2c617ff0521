"""Kill a real workflow at random moments, call the same command again, and compare with a run that was left alone.

It leaves with a failure if anything was lost.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import torch
import yaml

import voxmill.tracking  # noqa: F401  (turns MLflow's telemetry off)
from voxmill.pipeline.folders import RunFolder, by_iteration
from voxmill.project import ROOT, SNAKEFILE

ATTACKS = [
    ("snakemake", "SIGTERM"),
    ("snakemake", "SIGKILL"),
    ("trainer", "SIGTERM"),
    ("trainer", "SIGUSR1"),
    ("trainer", "SIGKILL"),
    ("group", "SIGINT"),
    ("everything", "SIGTERM"),
    ("everything", "SIGKILL"),
    ("last child", "SIGKILL"),
]
ITERATIONS_PER_KILL = 120


class Workflow:
    def __init__(self, folder, devices, iterations, workers):
        self.folder = folder
        folder.mkdir()
        config = yaml.safe_load(
            (ROOT / "config/examples/own_model.yaml").read_text().replace("config/", f"{ROOT}/config/")
        )
        config["training"] |= {"iterations": iterations, "devices": devices, "workers": workers, "threads": 1}
        config["training"] |= {"patch": [40, 40], "checkpoint_every": 25, "keep_last": 2, "device": "cpu"}
        (folder / "soak.yaml").write_text(yaml.safe_dump(config))

    def start(self):
        command = ["-m", "snakemake", "train", "--cores", "2", "--snakefile", SNAKEFILE, "--configfile", "soak.yaml"]
        with (self.folder / "said.txt").open("w") as said:
            return subprocess.Popen(
                [sys.executable, *command], cwd=self.folder, stdout=said, stderr=said, start_new_session=True
            )

    @property
    def said(self):
        return (self.folder / "said.txt").read_text()

    @property
    def run(self):
        return RunFolder(next(self.folder.glob("results/own_model/runs/*"), self.folder / "none"))

    @property
    def saved(self):
        return max(by_iteration(self.run.checkpoints, ".pt"), default=0)

    def weights(self):
        state = torch.load(self.run.checkpoints / f"{self.saved}.pt", weights_only=True)
        return {name: state[name] for name in ("model_state_dict", "loss_state_dict", "best_state_dict")}


def keeps_the_log(process):
    """All jobs have the same command, so this is what tells a trainer."""
    with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
        return any(file.path.endswith("/train.log") for file in process.open_files())


def strike(workflow, victim, name, rng):
    """Returns whether it was training by then, and how many iterations must be taken again."""
    target, early = len(workflow.run.history()) + rng.randint(1, 40), rng.random() < 0.25
    call, deadline = workflow.start(), time.monotonic() + (rng.uniform(1, 9) if early else 600)
    while time.monotonic() < deadline and len(workflow.run.history()) < target:
        assert call.poll() is None, workflow.said
        time.sleep(rng.uniform(0, 0.05))
    training, number = len(workflow.run.history()) >= target, signal.Signals[name]

    main, victims = psutil.Process(call.pid), []
    with suppress(psutil.NoSuchProcess):
        children = main.children(recursive=True)
        trainers = list(filter(keeps_the_log, children))
        below = trainers[0].children(recursive=True) if trainers else []
        victims = {"trainer": trainers[:1], "last child": below[-1:], "everything": [main, *children]}.get(victim, [])
    assert victims or not training or victim in ("snakemake", "group"), f"found no {victim}"
    if victim == "group":
        os.killpg(call.pid, number)
    for process in victims or [main] * (victim != "group"):
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
    assert call.wait(120) != 0, workflow.said
    return training, len(workflow.run.history()) - workflow.saved


def soak(folder, devices, kills, rng):
    from mlflow import MlflowClient

    iterations = ITERATIONS_PER_KILL * (kills + 1)
    straight, killed = (
        Workflow(folder / "straight", devices, iterations, 0),
        Workflow(folder / "killed", devices, iterations, 1),
    )
    assert straight.start().wait() == 0, straight.said
    attacks, moments = rng.sample(ATTACKS, len(ATTACKS)), Counter()
    for number in range(kills):
        victim, name = attacks[number % len(attacks)]
        training, again = strike(killed, victim, name, rng)
        moments[training] += 1
        print(f"{name} to {victim} while {'training' if training else 'starting'}: {again} unsaved", flush=True)
        assert again == 0 or name == "SIGKILL" or not training, killed.said
    assert killed.start().wait() == 0, killed.said

    torch.testing.assert_close(killed.weights(), straight.weights(), rtol=0, atol=0)
    expected = list(straight.run.history().set_index("iteration")["loss"].items())
    assert list(killed.run.history().set_index("iteration")["loss"].items()) == expected
    client = MlflowClient(f"sqlite:///{killed.folder}/results/mlflow.db")
    (tracked,) = client.search_runs([client.get_experiment_by_name("own_model").experiment_id])
    assert sorted((p.step, p.value) for p in client.get_metric_history(tracked.info.run_id, "loss")) == expected
    print(
        f"devices: {devices}, {kills} kills ({moments[False]} while starting), {iterations} iterations: "
        "the same weights and history, and each iteration once in one MLflow run"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="shared out among the numbers of devices")
    parser.add_argument("--devices", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    # A shell starts background commands with Ctrl-C ignored, and the workflow would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for count in arguments.devices:
        with tempfile.TemporaryDirectory() as scratch:
            soak(Path(scratch), count, arguments.kills // len(arguments.devices), random.Random(arguments.seed + count))
