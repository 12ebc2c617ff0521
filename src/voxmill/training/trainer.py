"""The loop. Whatever is not needed to take a step is an observer."""

import math
import random
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from voxmill.errors import UserError
from voxmill.sampling.batch import Batch
from voxmill.training.callback import Callback, Diverged, Step
from voxmill.training.devices import AsyncHostCopy
from voxmill.training.distributed import ProcessGroup
from voxmill.training.objective import MicroBatch, Objective
from voxmill.training.optimization import OptimizerStep, WeightEMA, copy_state

# The longest that a GPU goes on without a pause, in which a signal can be heeded or a checkpoint written.
SECONDS_AHEAD = {"cuda": 1.0}


class _Taken(NamedTuple):
    step: Step
    numbers: AsyncHostCopy
    """The norms of the gradient and the weights, and then the terms of each pass."""
    may_skip: bool


@dataclass
class Trainer:
    objective: Objective
    optimizer_step: OptimizerStep
    group: ProcessGroup
    seed: int
    accumulate: int = 1

    def __post_init__(self) -> None:
        self.shared = self.group.share(self.objective)
        self.average = WeightEMA(self.objective.model)
        self.iteration = self.start
        self.scalars: dict[str, float] = {}
        self._intact = True
        self._checked = True

    @property
    def start(self) -> int:
        """The iteration of the weights that the run began with."""
        return self.optimizer_step.schedule.start

    @property
    def whole(self) -> bool:
        """False while the weights are those of no iteration, or are not known to be finite."""
        return self._intact and self._checked

    def fit(
        self, batches: Iterable[Batch], until: int, callbacks: Sequence[Callback], pauses: Sequence[int] = ()
    ) -> None:
        """A GPU is given the next step before the last one's numbers are read, but not at multiples of `pauses`."""
        ahead = SECONDS_AHEAD.get(self.objective.device.type, 0) * (self.group.size == 1)
        batches = iter(batches)
        behind = None
        paused = time.monotonic()
        while self.iteration < until:
            try:
                taken = self._take(batches, until)
            finally:
                if behind:
                    behind.step.next_step_queued = True
                    self._conclude(behind, callbacks)
            step = taken.step
            behind = taken
            if step.first or step.last or any(map(step.due, pauses)) or time.monotonic() - paused >= ahead:
                self._conclude(taken, callbacks)
                behind = None
                paused = time.monotonic()
            if step.last:
                return

    def _take(self, batches: Iterator[Batch], until: int) -> _Taken:
        """The loop itself does not wait for the device here, though a loss or fp16's scaler may."""
        asked = time.perf_counter()
        batch = next(batches)
        fetched = time.perf_counter()
        step = Step(self.iteration + 1, first=self.iteration == self.start, last=self.iteration + 1 == until)
        may_skip = self.optimizer_step.may_skip
        with self._undone_on_failure():
            gradient = self._differentiate(batch, step)
        self._intact = self._checked = False
        try:
            step.scalars |= self.optimizer_step.apply(
                step.iteration, lambda: self._loss_at_present(batch, step.iteration)
            )
        except UserError:
            if not gradient.isfinite():
                raise Diverged(step, "the gradient was not finite") from None
            raise
        self.average.update(step.iteration - self.start)
        self.iteration = step.iteration
        self._intact = True
        found = [
            gradient,
            self.optimizer_step.norm_of_weights(),
            *(t for micro_batch in step.passes for t in micro_batch.terms.values()),
        ]
        device = self.objective.device
        numbers = AsyncHostCopy(torch.stack([one.to(device, torch.float32, non_blocking=True) for one in found]))
        step.scalars |= {"fetch_time": fetched - asked, "step_time": time.perf_counter() - fetched}
        return _Taken(step, numbers, may_skip)

    def _differentiate(self, batch: Batch, step: Step) -> Tensor:
        """Returns the norm of the gradient."""
        self.group.barrier()
        seed_generators(self.objective.device, self.seed, step.iteration, self.group.rank)
        self.objective.zero_grad()
        step.passes = list(map(MicroBatch, batch.split(self.accumulate)))
        step.gain = self.optimizer_step.scaler.get_scale() * self.group.size
        for micro_batch in step.passes:
            with nullcontext() if micro_batch is step.passes[-1] else self.group.no_sync(self.shared):
                loss = self.shared(micro_batch)
                self.group.barrier()
                self.optimizer_step.backward(loss / self.accumulate)
        return self.optimizer_step.unscale_and_clip()

    def _loss_at_present(self, batch: Batch, iteration: int) -> float:
        """With its gradient, for an optimizer that tries several weights in a step."""
        self._differentiate(batch, trial := Step(iteration))
        return self._mean([{"loss": micro_batch.terms["loss"].item()} for micro_batch in trial.passes])["loss"]

    def _conclude(self, taken: _Taken, callbacks: Sequence[Callback]) -> None:
        step = taken.step
        asked = time.perf_counter()
        gradient, weights, *terms = taken.numbers.wait().tolist()
        values = iter(terms)
        losses = self._mean([{name: next(values) for name in micro_batch.terms} for micro_batch in step.passes])
        step.scalars = losses | ({"gradient_norm": gradient} if math.isfinite(gradient) else {}) | step.scalars
        step.scalars["step_time"] += time.perf_counter() - asked
        if not math.isfinite(losses["loss"]):
            raise Diverged(step, f"the loss became {losses['loss']}")
        if not math.isfinite(gradient) and not taken.may_skip:
            raise Diverged(step, "the gradient was not finite")
        if not math.isfinite(weights):
            raise Diverged(step, "the optimizer made weights that are not finite")
        self.scalars = step.scalars
        self._checked = step.iteration == self.iteration
        for observe in callbacks:
            observe(step)

    def _mean(self, own: list[dict[str, float]]) -> dict[str, float]:
        """Over the passes of all processes."""
        passes = [terms for theirs in self.group.gather(own) for terms in theirs]
        names = dict.fromkeys(name for terms in passes for name in terms)
        return {name: sum(terms.get(name, 0) for terms in passes) / len(passes) for name in names}

    @contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        """Until the optimizer steps, only buffers change, such as the statistics of a batch norm."""
        before = copy_state(dict(self.objective.named_buffers()))
        self._intact = False
        try:
            yield
        except Exception:
            for name in dict(self.objective.named_buffers()):
                part, _, attribute = name.rpartition(".")
                setattr(self.objective.get_submodule(part), attribute, before.get(name))
            self._intact = True
            raise

    def state_dict(self) -> dict[str, Any]:
        """The seed and the iteration are the random state, and the position in the data."""
        return self.optimizer_step.state_dict() | {
            "iteration": self.iteration,
            "seed": self.seed,
            "scalars": self.scalars,
            "model_state_dict": self.objective.model.state_dict(),
            "loss_state_dict": self.objective.loss.state_dict(),
            "average_state_dict": self.average.values,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer_step.load_state_dict(state)
        self.iteration = state["iteration"]
        self.seed = state["seed"]
        self.scalars = state["scalars"]
        self.objective.model.load_state_dict(state["model_state_dict"])
        self.objective.loss.load_state_dict(state["loss_state_dict"])
        self.average.load(state["average_state_dict"])


def seed_generators(device: torch.device, *entropy: int) -> None:
    """Dropout, and whatever else a model or loss draws, becomes a function of the iteration, as batches are."""
    seed = int(np.random.SeedSequence(entropy, spawn_key=[1]).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    random.seed(seed)
