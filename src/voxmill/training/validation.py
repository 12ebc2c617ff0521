"""The callbacks that validate the averaged weights: by their loss, which picks the best, and by the task's scores."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from voxmill.metrics.scorer import Scores
from voxmill.models.binding import evaluating
from voxmill.sampling.batch import Batch
from voxmill.training.callback import Callback, Step
from voxmill.training.objective import MicroBatch
from voxmill.training.optimization import copy_state
from voxmill.training.trainer import Trainer, seed_generators


class ValidationLoss(Callback):
    """Measures the loss on fixed batches `every` so many iterations, and keeps the best weights.

    With `patience`, it ends the run after that many validations in a row without a lower loss.
    """

    def __init__(self, trainer: Trainer, batches: Sequence[Batch], every: int, patience: int | None = None) -> None:
        self.trainer = trainer
        self.batches = batches
        self.every = every
        self.patience = patience
        self.best_loss = math.inf
        self.best_iteration = trainer.start
        self.best_weights: dict[str, Any] = {}

    def needs_weights(self, step: Step) -> bool:
        """Tell whether a validation is due."""
        return step.due(self.every)

    def on_step_end(self, step: Step) -> None:
        """Add the validation loss to a step at which it is due, and end the run if patience has run out."""
        if step.due(self.every):
            started = time.perf_counter()
            step.scalars["validation_loss"] = self.measure()
            step.scalars["validation_time"] = time.perf_counter() - started
            step.last |= self.out_of_patience

    @property
    def out_of_patience(self) -> bool:
        """Whether the loss has not fallen for `patience` validations."""
        without_gain = self.trainer.iteration // self.every - self.best_iteration // self.every
        return self.patience is not None and without_gain >= self.patience

    def measure(self) -> float:
        """Return the loss of the averaged weights, and keep them if it is the lowest so far."""
        trainer = self.trainer
        seed_generators(trainer.objective.device, trainer.seed)
        with trainer.ema.in_place(), evaluating(trainer.objective):
            losses = [trainer.objective(MicroBatch(batch)).item() for batch in self.batches]
        loss = float(np.average(losses, weights=[len(batch.places) for batch in self.batches]))
        if loss < self.best_loss:
            self.best_loss = loss
            self.best_iteration = trainer.iteration
            self.best_weights = copy_state(trainer.ema.values, "cpu")
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Return the best weights so far, for a checkpoint."""
        return {
            "best_loss": self.best_loss,
            "best_iteration": self.best_iteration,
            "best_state_dict": self.best_weights,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from a checkpoint."""
        self.best_loss = state["best_loss"]
        self.best_iteration = state["best_iteration"]
        self.best_weights = state["best_state_dict"]


class ValidationMetrics(Callback):
    """Takes the task's scores on validation data `every` so many iterations and at the end; with 0, never.

    `score` takes weights and returns their scores. `record` stores those of an iteration.
    """

    def __init__(
        self,
        trainer: Trainer,
        every: int,
        score: Callable[[dict[str, Any]], Scores],
        record: Callable[[int, Scores], None],
    ) -> None:
        self.trainer = trainer
        self.every = every
        self.score = score
        self.record = record

    def needs_weights(self, step: Step) -> bool:
        """Tell whether scores are due."""
        return step.due(self.every)

    def on_step_end(self, step: Step) -> None:
        """Add the scores to a step at which they are due."""
        if step.due(self.every):
            started = time.perf_counter()
            step.scalars |= {f"validation_{name}": value for name, value in self.measure().items() if value is not None}
            step.scalars["scoring_time"] = time.perf_counter() - started

    def measure(self) -> Scores:
        """Score the averaged weights, record their scores, and return them."""
        scores = self.score(self.trainer.ema.values)
        self.record(self.trainer.iteration, scores)
        return scores
