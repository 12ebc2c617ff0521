"""Validation: the loss of the averaged weights on fixed patches picks the best weights, and may end the run."""

import logging
import math
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from voxmill.metrics.scorer import Scores
from voxmill.models.binding import evaluating
from voxmill.pipeline.context import JobContext
from voxmill.sampling.batch import Batch
from voxmill.training.callback import Step
from voxmill.training.objective import MicroBatch
from voxmill.training.optimization import copy_state
from voxmill.training.trainer import Trainer, seed_generators


class ValidationLoss:
    """With `patience`, the run ends after that many validations in a row without a lower loss."""

    def __init__(self, trainer: Trainer, batches: Sequence[Batch], every: int, patience: int | None = None) -> None:
        self.trainer = trainer
        self.batches = batches
        self.every = every
        self.patience = patience
        self.best_loss = math.inf
        self.best_iteration = trainer.start
        self.best_weights: dict[str, Any] = {}

    def __call__(self, step: Step) -> None:
        if step.due(self.every):
            started = time.perf_counter()
            step.scalars |= {"validation_loss": self.measure(), "validation_time": time.perf_counter() - started}
            step.last |= self.out_of_patience

    @property
    def out_of_patience(self) -> bool:
        in_vain = self.trainer.iteration // self.every - self.best_iteration // self.every
        return self.patience is not None and in_vain >= self.patience

    def measure(self) -> float:
        trainer = self.trainer
        seed_generators(trainer.objective.device, trainer.seed)
        with trainer.average.in_place(), evaluating(trainer.objective):
            losses = [trainer.objective(MicroBatch(batch)).item() for batch in self.batches]
        loss = float(np.average(losses, weights=[len(batch.places) for batch in self.batches]))
        if loss < self.best_loss:
            self.best_loss = loss
            self.best_iteration = trainer.iteration
            self.best_weights = copy_state(trainer.average.values, "cpu")
        return loss

    def state_dict(self) -> dict[str, Any]:
        return {
            "best_loss": self.best_loss,
            "best_iteration": self.best_iteration,
            "best_state_dict": self.best_weights,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best_loss = state["best_loss"]
        self.best_iteration = state["best_iteration"]
        self.best_weights = state["best_state_dict"]


# Validation scores during training, of the averaged weights with a decoder that is tuned for them.


log = logging.getLogger(__name__)


class ValidationMetrics:
    """A rung of halving ends with one, since it is judged by that."""

    def __init__(self, context: JobContext, run: Any) -> None:
        self.context = context
        self.run = run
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
        from voxmill.training.run_record import saved_model

        context = self.context
        trainer = self.run.trainer
        saved = saved_model(context, self.run) | {"model_state_dict": trainer.average.values}
        ranking = context.ranking
        scores = context.part("assessment")(context, saved, trainer.objective.device)
        context.folder.update_record(
            ranking=ranking, assessed=context.folder.validation_scores() | {trainer.iteration: scores}
        )
        if scores[ranking] is not None:
            log.info("iteration %d has a validation %s of %.3f", trainer.iteration, ranking, scores[ranking])
        return scores
