"""Bring one run to its iteration, from its newest checkpoint if it has one."""

import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import torch

from voxmill.config.training import TrainingConfig
from voxmill.errors import Interrupted, UserError
from voxmill.pipeline.cluster import Deadline, requeue
from voxmill.pipeline.context import JobContext
from voxmill.pipeline.folders import by_iteration
from voxmill.pipeline.runner import run_job
from voxmill.pipeline.user_code import copy_code
from voxmill.training import checkpoints, dataloader, run_record
from voxmill.training.build import TrainingComponents, build_components
from voxmill.training.callback import Callback, Diverged, Step
from voxmill.training.devices import claimed_devices, prepare_for_training, use_device
from voxmill.training.distributed import ProcessGroup, SignalHandler, launch
from voxmill.training.loggers import HistoryLogger, ProgressLogger, TensorBoardLogger
from voxmill.training.snapshots import Sample
from voxmill.training.validation import ValidationMetrics


def train(context: JobContext) -> list[Path]:
    folder = context.folder
    training = context.settings.training
    with claimed_devices(training.device, training.devices) as devices:
        if len(devices) > 1:
            launch(context, devices)
        else:
            fit(context, use_device(devices[0], context.threads), ProcessGroup())
    return [folder.record_file] if folder.diverged else [folder.record_file, folder.model_file]


if __name__ == "__main__":
    plan_file, job, log_file, threads = sys.argv[1:]
    run_job(plan_file, job, log_file, int(threads))


# One process's part in bringing a run to its iteration. Rank 0 alone writes.


log = logging.getLogger(__name__)


def fit(context: JobContext, device: torch.device, group: ProcessGroup) -> None:
    prepare_for_training()
    (_run_rank_zero if group.rank == 0 else _run_other_rank)(context, device, group)


def _run_rank_zero(context: JobContext, device: torch.device, group: ProcessGroup) -> None:
    folder = context.folder
    training = context.settings.training
    with folder.lock(), ExitStack() as stack:
        copy_code(context.run.code, folder.code)
        checkpoint = group.broadcast(_newest_checkpoint(context))
        run = build_components(context, device, group, resumed=checkpoint is not None)
        history = HistoryLogger(folder.history_file)
        parts: list[checkpoints.Stateful] = [run.trainer, run.validation, history]
        rhythm = training.checkpoint_every, training.checkpoint_minutes * 60, training.keep_last
        saver = checkpoints.Checkpointer(folder.checkpoints, parts, *rhythm)
        if checkpoint:
            saver.load_state_dict(checkpoints.load(checkpoint))
        else:
            history.rewind(0)

        assessor = ValidationMetrics(context, run)
        if 0 < context.job.rung <= run.trainer.iteration and folder.record().get("state") == "trained":
            # It got past this rung before, and its model and scores stay as they are.
            assessor.ensure_saved()
            group.broadcast(True)  # The other ranks wait to hear whether to stop.
            return

        interruptions = stack.enter_context(SignalHandler(group))
        run_record.record_start(context, run)
        # Validation adds to what the others record, and a checkpoint vouches for all before it.
        scored: list[Callback] = [run.validation, assessor, history]
        recorders: list[Callback] = [*scored, *_summaries(context, run, stack), run.snapshots, saver]
        with _recording_the_outcome(context, run, saver):
            if checkpoint and history.iteration < run.trainer.iteration:
                _catch_up(run, scored, context.until)
            _take_steps(context, run, [*recorders, ProgressLogger(context.until), interruptions])
            assessor.ensure_saved()


def _run_other_rank(context: JobContext, device: torch.device, group: ProcessGroup) -> None:
    checkpoint: Path | None = group.broadcast(None)
    run = build_components(context, device, group, resumed=checkpoint is not None)
    if checkpoint:
        run.trainer.load_state_dict(checkpoints.load(checkpoint))
    with SignalHandler(group) as interruptions:
        try:
            _take_steps(context, run, [ProgressLogger(context.until), interruptions])
        except Diverged as error:
            _whole_batch(run, error.step)
        except Interrupted:
            # Wait until rank 0 is gone. Once one rank has left, torchrun gives the others only half a minute.
            with suppress(UserError):
                group.barrier()
            raise


def _take_steps(context: JobContext, run: TrainingComponents, callbacks: list[Callback]) -> None:
    trainer = run.trainer
    until = context.until
    device = trainer.objective.device
    group = trainer.group
    if group.broadcast(run.validation.out_of_patience):
        return
    where = f"{device}, threads: {context.threads}" + f", in each of {group.size} processes" * (group.size > 1)
    log.info("training on %s, from iteration %d to %d", where, trainer.iteration, until)
    with closing(dataloader.load_batches(run.source, range(trainer.iteration + 1, until + 1), run.workers)) as batches:
        trainer.fit(batches, until, callbacks, _pauses(context.settings.training))


def _pauses(training: TrainingConfig) -> list[int]:
    """The intervals of the observers that need a step's weights."""
    histograms = training.tensorboard.histograms_every if training.tensorboard else 0
    return [training.validate_every, training.score_every or 0, training.checkpoint_every, histograms]


def _newest_checkpoint(context: JobContext) -> Path | None:
    folder = context.folder
    found = checkpoints.latest_valid(reversed(by_iteration(folder.checkpoints, ".pt").values()))
    if not found and folder.record().get("iterations"):
        raise UserError(f"{folder.path} was trained, but has no sound checkpoint. `voxmill set-aside` starts afresh.")
    return found


def _summaries(context: JobContext, run: TrainingComponents, stack: ExitStack) -> list[Callback]:
    if not (settings := context.settings.training.tensorboard):
        return []
    summaries = TensorBoardLogger(context.folder.summaries, run.trainer, run.snapshots.samples, **settings.model_dump())
    return [stack.enter_context(closing(summaries))]


def _catch_up(run: TrainingComponents, callbacks: list[Callback], until: int) -> None:
    """The checkpoint's step was taken, and then its validation or its row failed."""
    step = Step(run.trainer.iteration, last=run.trainer.iteration == until, scalars=run.trainer.scalars)
    for observe in callbacks:
        observe(step)


def _whole_batch(run: TrainingComponents, step: Step) -> list[Sample]:
    return [sample for own in run.trainer.group.gather(list(run.snapshots.samples(step))) for sample in own]


@contextmanager
def _recording_the_outcome(
    context: JobContext, run: TrainingComponents, saver: checkpoints.Checkpointer
) -> Iterator[None]:
    try:
        yield
        # A run can end on a checkpoint from before its first validation, if `iterations` was lowered to it.
        validated = bool(run.validation.best_weights) or math.isfinite(run.validation.measure())
        saver.ensure_saved(run.trainer.iteration, last=True)
        run_record.record_end(context, run, validated)
    except Diverged as error:
        run_record.record_divergence(context, run, error, _whole_batch(run, error.step))
    except Exception as error:
        _rescue(run, saver)
        with suppress(OSError):
            run_record.record_failure(context, error)
        raise
    finally:
        with suppress(OSError):
            run_record.record_timing(context, run)


def _rescue(run: TrainingComponents, saver: checkpoints.Checkpointer) -> None:
    """Keep the steps since the last checkpoint, unless the weights are in the middle of one."""
    trainer = run.trainer
    if not trainer.whole:
        log.warning("iteration %d was half done, so the newest checkpoint stays as it is", trainer.iteration + 1)
    elif trainer.iteration > trainer.start:
        try:
            saver.ensure_saved(trainer.iteration)
            log.info("iteration %d has a checkpoint", trainer.iteration)
        except Exception as error:
            log.warning("no checkpoint of iteration %d could be written: %s", trainer.iteration, error)


# Training within a cluster's time limit.


@contextmanager
def stop_before_time_limit(context: JobContext, minutes: float | None) -> Iterator[None]:
    """At the deadline, training is interrupted as by a signal. If it got anywhere, its job is queued again."""
    if not (deadline := Deadline.find(minutes)):
        yield
        return

    def stop() -> None:
        log.info("its time limit is near")
        os.kill(os.getpid(), signal.SIGUSR1)

    def reached() -> int:
        return max(by_iteration(context.folder.checkpoints, ".pt"), default=0)

    # A signal ends a trainer that is still starting, which has nothing to save.
    timer = threading.Timer(deadline.time - time.time(), stop)
    before = reached()
    timer.start()
    try:
        yield
    except Interrupted:
        if deadline.has_passed and reached() > before and requeue():
            log.info("it is queued again, to go on from iteration %d", reached())
        raise
    finally:
        timer.cancel()
