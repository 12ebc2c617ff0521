"""Bring one run to its iteration, from its newest checkpoint if it has one."""

import logging
import math
import platform
import sys
import uuid
from dataclasses import asdict
from functools import partial
from importlib import metadata
from pathlib import Path

import torch

from voxmill.config.dotted import as_data
from voxmill.errors import UserError
from voxmill.files import remove_partials
from voxmill.models.unet import UNet
from voxmill.runs import by_iteration
from voxmill.stages.execution import execute
from voxmill.stages.network import build_network, choose_device
from voxmill.stages.patches import open_patches
from voxmill.stages.work import Work
from voxmill.training import checkpoints, loading, schedules
from voxmill.training.history import History
from voxmill.training.loop import Diverged, Observer, Trainer
from voxmill.training.progress import Progress
from voxmill.training.snapshots import Snapshots
from voxmill.training.validation import Validation

RECORDED_PACKAGES = ("voxmill", "torch", "numpy", "scipy", "zarr", "mwatershed", "snakemake")
log = logging.getLogger("voxmill.stages.train")


def train(work: Work) -> list[Path]:
    folder, training, until = work.folder, work.settings.training, work.run.until
    device = choose_device(training.device, work.threads)
    model = _build_model(work).to(device)
    source, validation_batches = open_patches(work, model.step)
    trainer = _build_trainer(work, model, device)
    validation = Validation(trainer, validation_batches, training.validate_every)
    saver = checkpoints.Checkpoints(folder.checkpoints, [trainer, validation], training.checkpoint_every)
    saver.resume(reversed(by_iteration(folder.checkpoints, ".pt").values()))
    if not trainer.iteration and folder.record().get("iterations"):
        raise UserError(f"{folder.path} was trained, but has no sound checkpoint. Move it away to start afresh.")
    _record_start(work)

    snapshots = Snapshots(folder.snapshots, work.settings.task.activate, training.snapshot_every)
    history = History(folder.history_file, trainer.iteration, training.checkpoint_every)
    observers: list[Observer] = [validation, history, snapshots, saver, Progress(until)]
    workers = training.workers if training.workers is not None else (work.threads - 1) * (device.type != "cpu")
    log.info("training on %s, threads: %d, from iteration %d to %d", device, work.threads, trainer.iteration, until)
    try:
        trainer.fit(loading.load(source, range(trainer.iteration + 1, until + 1), workers), until, observers)
    except Diverged as error:
        snapshots.save(error.step)
        return _record_divergence(work, str(error))
    except BaseException:
        folder.update_record(state="interrupted")
        raise
    # A run can end on a checkpoint from before its first validation, if `iterations` was lowered to it.
    if not validation.best_weights and not math.isfinite(validation.measure()):
        return _record_divergence(work, "the validation loss was never finite")

    _save_model(work, validation)
    folder.update_record(state="trained", iterations=trainer.iteration, best_iteration=validation.best_iteration)
    return [folder.record_file, folder.model_file]


def _build_model(work: Work) -> UNet:
    settings, geometry = work.settings, work.run.geometry
    torch.manual_seed(settings.training.seed)
    inputs, outputs = len(work.configuration["normalisation"]["mean"]), len(settings.task.channels(geometry))
    return build_network(settings.model, geometry, inputs, outputs)


def _build_trainer(work: Work, model: UNet, device: torch.device) -> Trainer:
    settings = work.settings
    training, optimizer = settings.training, settings.training.optimizer
    schedule = (
        schedules.constant
        if training.schedule == "constant"
        else partial(schedules.one_cycle, length=training.iterations)
    )
    return Trainer(
        model,
        settings.task.loss().to(device),
        torch.optim.AdamW(model.parameters(), weight_decay=optimizer.weight_decay, fused=True),
        partial(schedule, peak=optimizer.lr, warmup=training.warmup),
    )


def _record_start(work: Work) -> None:
    folder = work.folder
    for place in (folder.path, folder.checkpoints, folder.snapshots):
        remove_partials(place)
    # Scores are of the weights that they were taken with.
    folder.metrics_file.unlink(missing_ok=True)
    folder.write_config(as_data(work.settings))
    changeable = [name for name in work.settings.unkeyed() if name not in work.run.swept]
    folder.update_record(
        id=folder.record().get("id", uuid.uuid4().hex),
        key=work.run.key,
        state="training",
        reason=None,
        swept=work.run.swept,
        changeable=changeable,
        derived=work.configuration["derived"],
        versions={"python": platform.python_version()} | {name: _version(name) for name in RECORDED_PACKAGES},
    )


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "unknown"


def _record_divergence(work: Work, reason: str) -> list[Path]:
    """This is an outcome, not a fault: the job succeeds, so that the rest of the sweep is reported."""
    log.error("diverged: %s. Try a lower training.optimizer.lr.", reason)
    work.folder.update_record(state="diverged", reason=reason)
    return [work.folder.record_file]


def _save_model(work: Work, validation: Validation) -> None:
    settings = as_data(work.settings)
    state = {
        "model_state_dict": validation.best_weights,
        "iteration": validation.best_iteration,
        "validation_loss": validation.best_loss,
        "model": settings["model"],
        "task": settings["task"],
        "geometry": asdict(work.run.geometry),
        "normalisation": work.configuration["normalisation"],
    }
    checkpoints.save(work.folder.model_file, state)


if __name__ == "__main__":
    plan_file, job, log_file, threads = sys.argv[1:]
    execute(train, plan_file, job, log_file, int(threads))
