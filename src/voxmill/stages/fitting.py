"""One process's part in bringing a run to its iteration. Rank 0 alone writes."""

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import torch

from voxmill.config.training import Training
from voxmill.errors import Interrupted, UserError
from voxmill.runs import by_iteration
from voxmill.stages import outcomes
from voxmill.stages.assembly import Assembly, assemble
from voxmill.stages.assessing import Assessor
from voxmill.stages.devices import prepare_for_training
from voxmill.stages.own_code import copy_code
from voxmill.stages.work import Work
from voxmill.training import checkpoints, loading
from voxmill.training.history import History
from voxmill.training.interruptions import Interruptions
from voxmill.training.progress import Progress
from voxmill.training.snapshots import Sample
from voxmill.training.step import Diverged, Observer, Step
from voxmill.training.summaries import Summaries
from voxmill.training.team import Team

log = logging.getLogger(__name__)


def fit(work: Work, device: torch.device, team: Team) -> None:
    prepare_for_training()
    (_lead if team.rank == 0 else _follow)(work, device, team)


def _lead(work: Work, device: torch.device, team: Team) -> None:
    folder, training = work.folder, work.settings.training
    with folder.sole_writer(), ExitStack() as stack:
        copy_code(work.run.code, folder.code)
        checkpoint = team.decide(_newest_checkpoint(work))
        run, history = assemble(work, device, team, resumed=checkpoint is not None), History(folder.history_file)
        parts: list[checkpoints.Stateful] = [run.trainer, run.validation, history]
        rhythm = training.checkpoint_every, training.checkpoint_minutes * 60, training.keep_last
        saver = checkpoints.Checkpoints(folder.checkpoints, parts, *rhythm)
        if checkpoint:
            saver.load_state_dict(checkpoints.load(checkpoint))
        else:
            history.rewind(0)

        assessor = Assessor(work, run)
        if 0 < work.job.rung <= run.trainer.iteration and folder.record().get("state") == "trained":
            # It got past this rung before, and its model and scores stay as they are.
            assessor.secure()
            team.decide(True)  # The other ranks wait to hear whether to stop.
            return

        interruptions = stack.enter_context(Interruptions(team))
        outcomes.record_start(work, run)
        # Validation adds to what the others record, and a checkpoint vouches for all before it.
        scored: list[Observer] = [run.validation, assessor, history]
        recorders: list[Observer] = [*scored, *_summaries(work, run, stack), run.snapshots, saver]
        with _recording_the_outcome(work, run, saver):
            if checkpoint and history.iteration < run.trainer.iteration:
                _catch_up(run, scored, work.until)
            _take_steps(work, run, [*recorders, Progress(work.until), interruptions])
            assessor.secure()


def _follow(work: Work, device: torch.device, team: Team) -> None:
    checkpoint: Path | None = team.decide(None)
    run = assemble(work, device, team, resumed=checkpoint is not None)
    if checkpoint:
        run.trainer.load_state_dict(checkpoints.load(checkpoint))
    with Interruptions(team) as interruptions:
        try:
            _take_steps(work, run, [Progress(work.until), interruptions])
        except Diverged as error:
            _whole_batch(run, error.step)
        except Interrupted:
            # Wait until rank 0 is gone. Once one rank has left, torchrun gives the others only half a minute.
            with suppress(UserError):
                team.meet()
            raise


def _take_steps(work: Work, run: Assembly, observers: list[Observer]) -> None:
    trainer, until = run.trainer, work.until
    device, team = trainer.objective.device, trainer.team
    if team.decide(run.validation.out_of_patience):
        return
    where = f"{device}, threads: {work.threads}" + f", in each of {team.size} processes" * (team.size > 1)
    log.info("training on %s, from iteration %d to %d", where, trainer.iteration, until)
    with closing(loading.load(run.source, range(trainer.iteration + 1, until + 1), run.workers)) as batches:
        trainer.fit(batches, until, observers, _pauses(work.settings.training))


def _pauses(training: Training) -> list[int]:
    """The intervals of the observers that need a step's weights."""
    histograms = training.tensorboard.histograms_every if training.tensorboard else 0
    return [training.validate_every, training.score_every or 0, training.checkpoint_every, histograms]


def _newest_checkpoint(work: Work) -> Path | None:
    folder = work.folder
    found = checkpoints.newest_sound(reversed(by_iteration(folder.checkpoints, ".pt").values()))
    if not found and folder.record().get("iterations"):
        raise UserError(f"{folder.path} was trained, but has no sound checkpoint. `voxmill set-aside` starts afresh.")
    return found


def _summaries(work: Work, run: Assembly, stack: ExitStack) -> list[Observer]:
    if not (settings := work.settings.training.tensorboard):
        return []
    summaries = Summaries(work.folder.summaries, run.trainer, run.snapshots.samples, **settings.model_dump())
    return [stack.enter_context(closing(summaries))]


def _catch_up(run: Assembly, observers: list[Observer], until: int) -> None:
    """The checkpoint's step was taken, and then its validation or its row failed."""
    step = Step(run.trainer.iteration, last=run.trainer.iteration == until, scalars=run.trainer.scalars)
    for observe in observers:
        observe(step)


def _whole_batch(run: Assembly, step: Step) -> list[Sample]:
    return [sample for own in run.trainer.team.gather(list(run.snapshots.samples(step))) for sample in own]


@contextmanager
def _recording_the_outcome(work: Work, run: Assembly, saver: checkpoints.Checkpoints) -> Iterator[None]:
    try:
        yield
        # A run can end on a checkpoint from before its first validation, if `iterations` was lowered to it.
        validated = bool(run.validation.best_weights) or math.isfinite(run.validation.measure())
        saver.secure(run.trainer.iteration, last=True)
        outcomes.record_end(work, run, validated)
    except Diverged as error:
        outcomes.record_divergence(work, run, error, _whole_batch(run, error.step))
    except Exception as error:
        _rescue(run, saver)
        with suppress(OSError):
            outcomes.record_failure(work, error)
        raise
    finally:
        with suppress(OSError):
            outcomes.record_timing(work, run)


def _rescue(run: Assembly, saver: checkpoints.Checkpoints) -> None:
    """Keep the steps since the last checkpoint, unless the weights are in the middle of one."""
    trainer = run.trainer
    if not trainer.whole:
        log.warning("iteration %d was half done, so the newest checkpoint stays as it is", trainer.iteration + 1)
    elif trainer.iteration > trainer.start:
        try:
            saver.secure(trainer.iteration)
            log.info("iteration %d has a checkpoint", trainer.iteration)
        except Exception as error:
            log.warning("no checkpoint of iteration %d could be written: %s", trainer.iteration, error)
