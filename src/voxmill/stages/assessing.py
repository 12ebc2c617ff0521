"""Validation scores during training, of the averaged weights with a decoder that is tuned for them."""

import logging
import sys
import time

from voxmill.metrics.scorer import Scores
from voxmill.stages.assembly import Assembly
from voxmill.stages.outcomes import saved_model
from voxmill.stages.work import Work
from voxmill.training.step import Step

log = logging.getLogger(__name__)


class Assessor:
    """A rung of halving ends with one, since it is judged by that."""

    def __init__(self, work: Work, run: Assembly) -> None:
        self.work, self.run = work, run
        self.every = work.settings.training.score_every or sys.maxsize * bool(work.job.rung)

    def __call__(self, step: Step) -> None:
        if step.due(self.every):
            started = time.perf_counter()
            step.scalars |= {f"validation_{name}": value for name, value in self._assess().items() if value is not None}
            step.scalars["scoring_time"] = time.perf_counter() - started

    def secure(self) -> None:
        """The run may have been past its rung from the start."""
        rung = min(self.work.job.rung, self.run.trainer.iteration)
        if rung and not any(iteration >= rung for iteration in self.work.folder.assessments()):
            self._assess()

    def _assess(self) -> Scores:
        work, trainer = self.work, self.run.trainer
        saved = saved_model(work, self.run) | {"model_state_dict": trainer.average.values}
        ranking, scores = work.ranking, work.part("assessment")(work, saved, trainer.objective.device)
        work.folder.update_record(ranking=ranking, assessed=work.folder.assessments() | {trainer.iteration: scores})
        if scores[ranking] is not None:
            log.info("iteration %d has a validation %s of %.3f", trainer.iteration, ranking, scores[ranking])
        return scores
