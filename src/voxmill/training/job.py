"""A train job: bring one run to its iteration, from its newest checkpoint if it has one.

With several devices, each has a process of its own, and that of rank 0 alone writes.
"""

import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from voxmill.errors import Interrupted, UserError
from voxmill.metrics.scorer import Scores
from voxmill.pipeline import cluster
from voxmill.pipeline.context import JobContext
from voxmill.pipeline.folders import RunFolder, by_iteration
from voxmill.pipeline.job_warnings import recording_warnings
from voxmill.pipeline.plan import Plan
from voxmill.pipeline.runner import exit_on_error, log_to
from voxmill.pipeline.user_code import copy_code
from voxmill.pipeline.watchdog import stop_with_parent
from voxmill.training import checkpoints, run_record, torchrun
from voxmill.training.build import TrainingComponents, build_components
from voxmill.training.callback import Callback, Diverged, Step
from voxmill.training.copies import host_memory
from voxmill.training.dataloader import load_batches
from voxmill.training.devices import claimed_devices, prepare_for_training, use_device
from voxmill.training.distributed import DistributedGroup, ProcessGroup, SignalHandler
from voxmill.training.loggers import HistoryLogger, ProgressLogger, TensorBoardLogger
from voxmill.training.out_of_memory import explaining_out_of_memory
from voxmill.training.snapshots import Sample
from voxmill.training.trainer import Trainer
from voxmill.training.validation import ValidationMetrics

log = logging.getLogger(__name__)


def train_run(context: JobContext) -> list[Path]:
    """Train the job's run on the devices that it asks for, and return the files that say how that ended."""
    folder = context.folder
    training = context.settings.training
    # Snakemake empties a job's log whenever it starts the job again, so the run has a log of its own too.
    log_to([context.plan.paths.log(context.job.id), folder.log_file], context.job.label, training.log_level)
    with _stop_before_time_limit(context), claimed_devices(training.device, training.devices) as devices:
        if len(devices) > 1:
            torchrun.launch(context, devices)
        else:
            _run_rank_zero(context, use_device(devices[0], context.threads), ProcessGroup())
    return [folder.record_file] if folder.diverged else [folder.record_file, folder.model_file]


def run_rank(plan: Plan, job_id: str, folder: str, threads: str, *devices: str) -> None:
    """Do one process's part of a train job that torchrun has started. The processes meet in that folder."""
    rank = int(os.environ["RANK"])
    context = JobContext.of(plan, job_id, int(threads))
    training = context.run.settings.training
    level = training.other_ranks_log_level if rank else training.log_level
    log_to([plan.paths.log(job_id), context.folder.log_file], context.run.name, level, rank)
    with exit_on_error(context.folder.log_file), stop_with_parent(), recording_warnings(context.job, plan.paths):
        device = use_device(devices[rank], context.threads)
        group = DistributedGroup(f"{folder}/ranks", rank, len(devices), device)
        if rank == 0:
            _run_rank_zero(context, device, group)
        else:
            _run_other_rank(context, device, group)


def _run_rank_zero(context: JobContext, device: torch.device, group: ProcessGroup) -> None:
    folder = context.folder
    training = context.settings.training
    prepare_for_training()
    with folder.lock(), ExitStack() as stack:
        copy_code(context.run.code, folder.code)
        checkpoint = group.broadcast(_newest_checkpoint(folder))
        with explaining_out_of_memory(context, device):
            components = build_components(context, device, group, resumed=checkpoint is not None)
        trainer = components.trainer
        history = HistoryLogger(folder.history_file)
        checkpointer = checkpoints.Checkpointer(
            folder.checkpoints,
            parts=[trainer, components.validation, history],
            every=training.checkpoint_every,
            seconds=training.checkpoint_minutes * 60,
            keep_last=training.keep_last,
        )
        if checkpoint:
            checkpointer.load_state_dict(checkpoints.load(checkpoint))
        else:
            history.rewind(0)
        metrics = _validation_metrics(context, components)
        if 0 < context.job.rung <= trainer.iteration and folder.record().state == "trained":
            # It got past this rung before, and its model and scores stay as they are.
            _ensure_rung_is_scored(context, metrics)
            group.broadcast(True)  # The other ranks wait to hear whether to stop.
            return

        signals = stack.enter_context(SignalHandler(group))
        run_record.record_start(context, components)
        # Validation adds to what the others record, and a checkpoint vouches for all before it.
        scoring: list[Callback] = [components.validation, metrics, history]
        callbacks = list(scoring)
        if training.tensorboard:
            intervals = training.tensorboard.model_dump()
            tensorboard = TensorBoardLogger(folder.summaries, trainer, components.snapshots.samples, **intervals)
            callbacks.append(stack.enter_context(closing(tensorboard)))
        callbacks += [components.snapshots, checkpointer, ProgressLogger(context.until, context.ranking), signals]
        with _recording_the_outcome(context, components, checkpointer):
            if checkpoint and history.iteration < trainer.iteration:
                _repeat_callbacks(trainer, scoring, context.until)
            _fit(context, components, callbacks)
            _ensure_rung_is_scored(context, metrics)


def _run_other_rank(context: JobContext, device: torch.device, group: ProcessGroup) -> None:
    prepare_for_training()
    checkpoint: Path | None = group.broadcast(None)
    with explaining_out_of_memory(context, device):
        components = build_components(context, device, group, resumed=checkpoint is not None)
    if checkpoint:
        components.trainer.load_state_dict(checkpoints.load(checkpoint))
    with SignalHandler(group) as signals:
        try:
            _fit(context, components, [ProgressLogger(context.until), signals])
        except Diverged as error:
            _gather_samples(components, error.step)
        except Interrupted:
            # Wait until rank 0 is gone. Once one rank has left, torchrun gives the others only half a minute.
            with suppress(UserError):
                group.barrier()
            raise


def _fit(context: JobContext, components: TrainingComponents, callbacks: list[Callback]) -> None:
    trainer = components.trainer
    if trainer.group.broadcast(components.validation.out_of_patience):
        return
    device = trainer.objective.device
    if device.type == "cpu" and context.settings.training.preset == "gpu":
        log.warning("this run has the gpu preset, and will be slow on the CPU. `training: {preset: cpu}` is for that.")
    where = f"{device}, threads: {context.threads}"
    if trainer.group.size > 1:
        where += f", in each of {trainer.group.size} processes"
    log.info("training on %s, from iteration %d to %d", where, trainer.iteration, context.until)
    iterations = range(trainer.iteration + 1, context.until + 1)
    allocate = partial(host_memory, device=device)
    explaining = explaining_out_of_memory(context, device, has_stepped=lambda: trainer.iteration >= iterations.start)
    with explaining, closing(load_batches(components.source, iterations, components.workers, allocate)) as batches:
        trainer.fit(batches, context.until, callbacks)


def _newest_checkpoint(folder: RunFolder) -> Path | None:
    checkpoint = checkpoints.latest_valid(reversed(by_iteration(folder.checkpoints, ".pt").values()))
    if not checkpoint and folder.record().iterations:
        raise UserError(f"{folder.path} was trained, but has no sound checkpoint. `voxmill set-aside` starts afresh.")
    return checkpoint


def _validation_metrics(context: JobContext, components: TrainingComponents) -> ValidationMetrics:
    def score(weights: dict[str, Any]) -> Scores:
        return components.setup.score(run_record.as_saved_model(context, components, weights))

    # A rung of halving is judged by its scores, so it is scored at least at its last step.
    every = context.settings.training.score_every or (sys.maxsize if context.job.rung else 0)
    return ValidationMetrics(components.trainer, every, score, partial(run_record.record_scores, context))


def _ensure_rung_is_scored(context: JobContext, metrics: ValidationMetrics) -> None:
    """Score a run that was past its rung from the start, and so took no step at which to be scored."""
    rung = min(context.job.rung, metrics.trainer.iteration)
    if rung and not any(iteration >= rung for iteration in context.folder.record().validation_scores):
        metrics.measure()


def _repeat_callbacks(trainer: Trainer, callbacks: list[Callback], until: int) -> None:
    """Call them for the checkpoint's own step, which was taken before its validation or its row of history failed."""
    step = Step(trainer.iteration, last=trainer.iteration == until, scalars=trainer.scalars)
    for callback in callbacks:
        callback.on_step_end(step)


def _gather_samples(components: TrainingComponents, step: Step) -> list[Sample]:
    """Return the samples of a step's whole batch, from all ranks."""
    by_rank = components.trainer.group.gather(list(components.snapshots.samples(step)))
    return [sample for samples in by_rank for sample in samples]


@contextmanager
def _recording_the_outcome(
    context: JobContext, components: TrainingComponents, checkpointer: checkpoints.Checkpointer
) -> Iterator[None]:
    validation = components.validation
    try:
        yield
        # A run can end on a checkpoint from before its first validation, if `iterations` was lowered to it.
        is_validated = bool(validation.best_weights) or math.isfinite(validation.measure())
        checkpointer.ensure_saved(components.trainer.iteration, last=True)
        run_record.record_end(context, components, is_validated)
    except Diverged as error:
        run_record.record_divergence(context, components, error, _gather_samples(components, error.step))
    except Exception as error:
        _save_progress(components.trainer, checkpointer)
        with suppress(OSError):
            run_record.record_failure(context, error)
        raise
    finally:
        with suppress(OSError):
            run_record.record_timing(context, components)


def _save_progress(trainer: Trainer, checkpointer: checkpoints.Checkpointer) -> None:
    """Keep the steps since the last checkpoint, unless the weights are in the middle of one."""
    if not trainer.can_be_saved:
        log.warning("iteration %d was half done, so the newest checkpoint stays as it is", trainer.iteration + 1)
    elif trainer.iteration > trainer.start:
        try:
            checkpointer.ensure_saved(trainer.iteration)
            log.info("iteration %d has a checkpoint", trainer.iteration)
        except Exception as error:
            log.warning("no checkpoint of iteration %d could be written: %s", trainer.iteration, error)


@contextmanager
def _stop_before_time_limit(context: JobContext) -> Iterator[None]:
    """Interrupt training ahead of a cluster's time limit, as a signal would. If it got anywhere, queue it again."""
    deadline = cluster.Deadline.find(context.minutes)
    if not deadline:
        yield
        return

    def stop() -> None:
        log.info("its time limit is near")
        # This also ends a trainer that is still starting, which has nothing to save.
        os.kill(os.getpid(), signal.SIGUSR1)

    def saved_iteration() -> int:
        return max(by_iteration(context.folder.checkpoints, ".pt"), default=0)

    started_from = saved_iteration()
    timer = threading.Timer(deadline.time - time.time(), stop)
    timer.start()
    try:
        yield
    except Interrupted:
        if deadline.has_passed and saved_iteration() > started_from and cluster.requeue():
            log.info("it is queued again, to go on from iteration %d", saved_iteration())
        raise
    finally:
        timer.cancel()
