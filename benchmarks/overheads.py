"""What voxmill adds to torch's own work: in a training step and in prediction.

Each function works in the current folder, and returns its figures.
"""

import itertools
import time
from pathlib import Path
from statistics import median

import torch
from jobs import example, run_jobs

from voxmill.images.stages import predict
from voxmill.modalities import load_plan
from voxmill.pipeline.context import JobContext
from voxmill.session import Session
from voxmill.training import dataloader
from voxmill.training.build import build_components
from voxmill.training.devices import prepare_for_training
from voxmill.training.distributed import ProcessGroup, SignalHandler
from voxmill.training.expansion import batch_on_device
from voxmill.training.loggers import HistoryLogger

CPU = torch.device("cpu")
ROUNDS, STEPS = 9, 20
PREDICTIONS = 5
PREPARATION = ("prepare", "statistics", "configure", "targets")
LARGE = {"split": "predict", "phantom": {"shape": [128, 256, 256]}, "voxel_size": [10, 10, 10], "unit": "nm"}


def step(name, workers):
    """Rounds of each loop take turns, so that a machine's changing speed touches both alike.

    With `workers` of None, voxmill's loop has its batch in memory too.
    """
    config = example(name)
    config["training"] |= {"device": "cpu", "workers": workers}
    work = _work(config, "train")
    prepare_for_training()
    run, bare = (build_components(work, CPU, ProcessGroup(), resumed=False) for _ in range(2))
    trainer, arrays = run.trainer, batch_on_device(bare.source[1], CPU)
    model, loss, optimizer = bare.trainer.objective.model, bare.setup.loss, bare.trainer.optimizer_step.optimizer
    batches = dataloader.load_batches(run.source, range(1, ROUNDS * STEPS + 1), workers or 0)
    given = itertools.repeat(run.source[1]) if workers is None else batches

    def bare_loop():
        for _ in range(STEPS):
            optimizer.zero_grad()
            terms = loss(model(arrays["raw"]), arrays["target"], arrays["weight"])
            (terms.get("loss", sum(terms.values())) if isinstance(terms, dict) else terms).backward()
            optimizer.step()

    with SignalHandler(ProcessGroup()) as interruptions:
        (history := HistoryLogger(Path("history.csv"))).rewind(0)
        callbacks = [history, interruptions]
        own = [lambda: trainer.fit(given, trainer.iteration + STEPS, callbacks), bare_loop]
        rounds = [list(map(_seconds, own)) for _ in range(ROUNDS)][1:]
    batches.close()
    return {"rate": median(theirs / ours for ours, theirs in rounds), "ms": 1000 / STEPS * median(r[0] for r in rounds)}


def prediction(*names):
    """The whole stage, from stored voxels to stored predictions with their coarser scales."""
    config = example(*names)
    config["training"] |= {"device": "cpu", "iterations": 100}
    config["datasets"]["large"], config["prediction"] = LARGE, {}
    work, passes = _work(config, "predict", "train", dataset="large"), []

    def note(module, inputs):
        if hasattr(module, "context"):
            passes.append((module, inputs[0]))

    def one_round():
        passes.clear()
        with torch.nn.modules.module.register_module_forward_pre_hook(note):
            ours = _seconds(lambda: predict.function(work))
        with torch.inference_mode():
            return ours, sum(_seconds(lambda model=model, raw=raw: model(raw)) for model, raw in passes)

    rounds = [one_round() for _ in range(PREDICTIONS)]
    rate = median(theirs / ours for ours, theirs in rounds)
    voxels, seen = sum(item.region.size for item in work.items), sum(raw.numel() for _, raw in passes)
    return {"rate": rate, "halo": 1 - voxels / seen, "voxels_per_second": voxels / median(ours for ours, _ in rounds)}


def _work(config, stage, *before, dataset=""):
    list(run_jobs(config, *PREPARATION, *before))
    session = Session.begin([Path("config.yaml")], {})
    job = next(job for job in session.plan.jobs.values() if job.stage == stage and job.dataset == dataset)
    return JobContext.of(load_plan(session.plan_file, job.id), job.id, 1)


def _seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
