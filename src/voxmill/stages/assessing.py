"""Validation scores during training, of the averaged weights with a decoder that is tuned for them."""

import logging
import sys
import time

from voxmill.metrics.scorer import Scores
from voxmill.stages.assembly import TrainingComponents
from voxmill.stages.outcomes import saved_model
from voxmill.stages.work import JobContext
from voxmill.training.step import Step

log = logging.getLogger(__name__)


class ValidationMetrics:
    """A rung of halving ends with one, since it is judged by that."""

    def __init__(self, context: JobContext, run: TrainingComponents) -> None:
        self.context, self.run = context, run
        self.every = context.settings.training.score_every or sys.maxsize * bool(context.job.rung)

    def __call__(self, step: Step) -> None:
        if step.due(self.every):
            started = time.perf_counter()
            step.scalars |= {f"validation_{name}": value for name, value in self._assess().items() if value is not None}
            step.scalars["scoring_time"] = time.perf_counter() - started

    def ensure_saved(self) -> None:
        """The run may have been past its rung from the start."""
        rung = min(self.context.job.rung, self.run.trainer.iteration)
        if rung and not any(iteration >= rung for iteration in self.context.folder.validation_scores()):
            self._assess()

    def _assess(self) -> Scores:
        context, trainer = self.context, self.run.trainer
        saved = saved_model(context, self.run) | {"model_state_dict": trainer.average.values}
        ranking, scores = context.ranking, context.part("assessment")(context, saved, trainer.objective.device)
        context.folder.update_record(
            ranking=ranking, assessed=context.folder.validation_scores() | {trainer.iteration: scores}
        )
        if scores[ranking] is not None:
            log.info("iteration %d has a validation %s of %.3f", trainer.iteration, ranking, scores[ranking])
        return scores
