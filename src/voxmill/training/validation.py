"""Validation: the loss of the averaged weights on fixed patches picks the best weights, and may end the run."""

import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from voxmill.models.network import evaluating
from voxmill.sampling.batch import Batch
from voxmill.training.averaging import copy_state
from voxmill.training.loop import Trainer, seed_generators
from voxmill.training.objective import MicroBatch
from voxmill.training.step import Step


class ValidationLoss:
    """With `patience`, the run ends after that many validations in a row without a lower loss."""

    def __init__(self, trainer: Trainer, batches: Sequence[Batch], every: int, patience: int | None = None) -> None:
        self.trainer, self.batches, self.every, self.patience = trainer, batches, every, patience
        self.best_loss, self.best_iteration = math.inf, trainer.start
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
            self.best_loss, self.best_iteration = loss, trainer.iteration
            self.best_weights = copy_state(trainer.average.values, "cpu")
        return loss

    def state_dict(self) -> dict[str, Any]:
        return {
            "best_loss": self.best_loss,
            "best_iteration": self.best_iteration,
            "best_state_dict": self.best_weights,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best_loss, self.best_iteration = state["best_loss"], state["best_iteration"]
        self.best_weights = state["best_state_dict"]
