"""The loop. Whatever is not needed to take a step is an observer."""

import copy
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from voxmill.sampling.batch import Batch
from voxmill.training.binding import call

# The average spans about the last 1/AVERAGING of the run, however long that has become.
AVERAGING = 9


@dataclass
class Step:
    """One iteration. Its outputs keep their gradients; observers may add to its scalars."""

    iteration: int
    last: bool
    batch: Batch
    outputs: dict[str, Tensor]
    scalars: dict[str, float]

    def due(self, every: int) -> bool:
        return self.last or self.iteration % every == 0


Observer = Callable[[Step], None]


class Diverged(Exception):
    """The loss of `step` was not finite. The optimizer has not taken that step."""

    def __init__(self, step: Step) -> None:
        places = "; ".join(map(str, step.batch.places))
        super().__init__(f"the loss became {step.scalars['loss']} at iteration {step.iteration}, on {places}")
        self.step = step


class Trainer:
    def __init__(
        self, model: nn.Module, loss: nn.Module, optimizer: torch.optim.Optimizer, schedule: Callable[[int], float]
    ) -> None:
        self.model, self.loss, self.optimizer, self.schedule = model, loss, optimizer, schedule
        self.average = copy.deepcopy(model).requires_grad_(False).eval()
        self.device = next(model.parameters()).device
        self.iteration = 0

    def fit(self, batches: Iterable[Batch], until: int, observers: Sequence[Observer]) -> None:
        self.model.train()
        asked = time.perf_counter()
        for batch in batches:
            fetched = time.perf_counter()
            step = self._step(batch, until)
            step.scalars |= {"fetch_time": fetched - asked, "step_time": time.perf_counter() - fetched}
            for observe in observers:
                observe(step)
            asked = time.perf_counter()

    def forward(self, model: nn.Module, batch: Batch) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The model's outputs, and the terms of the loss."""
        tensors = {name: torch.from_numpy(array).to(self.device) for name, array in batch.arrays.items()}
        outputs = call(model, tensors, "output")
        return outputs, call(self.loss, tensors | outputs, "loss")

    def _step(self, batch: Batch, until: int) -> Step:
        iteration = self.iteration + 1
        rate = self.schedule(iteration)
        for group in self.optimizer.param_groups:
            group["lr"] = rate

        outputs, terms = self.forward(self.model, batch)
        for output in outputs.values():
            output.retain_grad()
        self.optimizer.zero_grad()
        terms["loss"].backward()

        scalars = {name: term.item() for name, term in terms.items()} | {"learning_rate": rate}
        step = Step(iteration, iteration == until, batch, outputs, scalars)
        if not math.isfinite(scalars["loss"]):
            raise Diverged(step)
        self.optimizer.step()
        self.iteration = iteration
        self._update_average()
        return step

    @torch.no_grad()
    def _update_average(self) -> None:
        share = AVERAGING / (self.iteration - 1 + AVERAGING)
        pairs = zip(*([*module.parameters(), *module.buffers()] for module in (self.average, self.model)))
        for average, current in pairs:
            if average.is_floating_point():
                average.lerp_(current, share)
            else:
                average.copy_(current)

    def state_dict(self) -> dict[str, Any]:
        return {
            "iteration": self.iteration,
            "model_state_dict": self.model.state_dict(),
            "average_state_dict": self.average.state_dict(),
            "optimizer_state_dict": self.optimizer.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.iteration = state["iteration"]
        self.model.load_state_dict(state["model_state_dict"])
        self.average.load_state_dict(state["average_state_dict"])
        self.optimizer.load_state_dict(state["optimizer_state_dict"])
