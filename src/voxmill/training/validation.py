"""Validation: the loss of the averaged weights on fixed patches picks the best weights."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxmill.sampling.batch import Batch
from voxmill.training.loop import Step, Trainer


class Validation:
    def __init__(self, trainer: Trainer, batches: Sequence[Batch], every: int) -> None:
        self.trainer, self.batches, self.every = trainer, batches, every
        self.best_loss, self.best_iteration = math.inf, 0
        self.best_weights: dict[str, Tensor] = {}

    def __call__(self, step: Step) -> None:
        if step.due(self.every):
            step.scalars["validation_loss"] = self.measure()

    @torch.no_grad()
    def measure(self) -> float:
        model = self.trainer.average
        losses = [self.trainer.forward(model, batch)[1]["loss"].item() for batch in self.batches]
        loss = float(np.average(losses, weights=[len(batch.places) for batch in self.batches]))
        if loss < self.best_loss:
            self.best_loss, self.best_iteration = loss, self.trainer.iteration
            self.best_weights = {name: value.to("cpu", copy=True) for name, value in model.state_dict().items()}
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
