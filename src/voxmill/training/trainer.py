"""The training loop. Whatever is not needed to take a step is a callback."""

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
from voxmill.training.copies import AsyncHostCopy
from voxmill.training.distributed import ProcessGroup
from voxmill.training.objective import MicroBatch, Objective
from voxmill.training.optimization import OptimizerStep, WeightEMA, copy_state

# By type of device: the longest that it is kept a step ahead without a pause, in which a signal can be heeded or a
# checkpoint written.
SECONDS_AHEAD = {"cuda": 1.0}


class _QueuedStep(NamedTuple):
    """A step that the device has been given, and whose numbers the host has not read yet."""

    step: Step
    numbers: AsyncHostCopy
    """The norms of the gradient and of the weights, and then the loss terms of each micro-batch."""
    may_skip: bool
    """Whether fp16's scaler may skip it for an overflow."""


@dataclass
class Trainer:
    """Takes steps on a model and its loss, and keeps an average of the weights."""

    objective: Objective
    optimizer_step: OptimizerStep
    group: ProcessGroup
    seed: int
    accumulate: int = 1

    def __post_init__(self) -> None:
        self.ddp = self.group.wrap_ddp(self.objective)
        self.ema = WeightEMA(self.objective.model)
        self.iteration = self.start
        self.scalars: dict[str, float] = {}
        self._is_between_updates = True
        self._is_known_finite = True

    def fit(self, batches: Iterable[Batch], until: int, callbacks: Sequence[Callback]) -> None:
        """Train to that iteration, or until a callback ends the run.

        A GPU is given the next step before the numbers of the last are read, unless a callback needs the weights.
        """
        seconds_ahead = SECONDS_AHEAD.get(self.objective.device.type, 0) if self.group.size == 1 else 0
        batches = iter(batches)
        unfinished = None
        last_pause = time.monotonic()
        while self.iteration < until:
            try:
                queued = self._queue_step(batches, until)
            finally:
                if unfinished:
                    unfinished.step.next_step_queued = True
                    self._finish_step(unfinished, callbacks)
            unfinished = queued
            step = queued.step
            needs_weights = step.first or step.last or any(callback.needs_weights(step) for callback in callbacks)
            if needs_weights or time.monotonic() - last_pause >= seconds_ahead:
                self._finish_step(queued, callbacks)
                unfinished = None
                last_pause = time.monotonic()
            if step.last:
                return

    @property
    def start(self) -> int:
        """The iteration of the weights that the run began with."""
        return self.optimizer_step.schedule.start

    @property
    def can_be_saved(self) -> bool:
        """Whether the weights are those of a whole iteration, and are known to be finite."""
        return self._is_between_updates and self._is_known_finite

    def _queue_step(self, batches: Iterator[Batch], until: int) -> _QueuedStep:
        """Take the next step. The loop itself does not wait for the device here, though a loss or fp16's scaler may."""
        started = time.perf_counter()
        batch = next(batches)
        fetched = time.perf_counter()
        step = Step(self.iteration + 1, first=self.iteration == self.start, last=self.iteration + 1 == until)
        may_skip = self.optimizer_step.may_skip
        with self._restoring_buffers_on_failure():
            gradient_norm = self._compute_gradients(batch, step)

        self._is_between_updates = False
        self._is_known_finite = False
        try:
            step.scalars |= self.optimizer_step.apply(step.iteration, lambda: self._closure(batch, step.iteration))
        except UserError:
            if not gradient_norm.isfinite():
                raise Diverged(step, "the gradient was not finite") from None
            raise
        self.ema.update(step.iteration - self.start)
        self.iteration = step.iteration
        self._is_between_updates = True

        numbers = [gradient_norm, self.optimizer_step.norm_of_weights()]
        numbers += [term for micro_batch in step.micro_batches for term in micro_batch.terms.values()]
        stacked = torch.stack(
            [number.to(self.objective.device, torch.float32, non_blocking=True) for number in numbers]
        )
        copy = AsyncHostCopy(stacked)
        step.scalars |= {"fetch_time": fetched - started, "step_time": time.perf_counter() - fetched}
        return _QueuedStep(step, copy, may_skip)

    def _compute_gradients(self, batch: Batch, step: Step) -> Tensor:
        """Accumulate the gradients of a batch, and return their norm."""
        self.group.barrier()
        seed_generators(self.objective.device, self.seed, step.iteration, self.group.rank)
        self.objective.zero_grad()
        step.micro_batches = [MicroBatch(part) for part in batch.split(self.accumulate)]
        step.gradient_scale = self.optimizer_step.scaler.get_scale() * self.group.size
        for micro_batch in step.micro_batches:
            is_last = micro_batch is step.micro_batches[-1]
            with nullcontext() if is_last else self.group.no_sync(self.ddp):
                loss = self.ddp(micro_batch)
                self.group.barrier()
                self.optimizer_step.backward(loss / self.accumulate)
        return self.optimizer_step.unscale_and_clip()

    def _closure(self, batch: Batch, iteration: int) -> float:
        """Return the loss at the present weights, with its gradients, for an optimizer that tries several in a step."""
        trial = Step(iteration)
        self._compute_gradients(batch, trial)
        losses = [{"loss": micro_batch.terms["loss"].item()} for micro_batch in trial.micro_batches]
        return self._mean_over_processes(losses)["loss"]

    def _finish_step(self, queued: _QueuedStep, callbacks: Sequence[Callback]) -> None:
        """Wait for a step's numbers, check that they are finite, and call the callbacks."""
        step = queued.step
        started = time.perf_counter()
        gradient_norm, weight_norm, *terms = queued.numbers.wait().tolist()
        values = iter(terms)
        by_micro_batch = [{name: next(values) for name in micro_batch.terms} for micro_batch in step.micro_batches]
        scalars = self._mean_over_processes(by_micro_batch)
        if math.isfinite(gradient_norm):
            scalars["gradient_norm"] = gradient_norm
        step.scalars = scalars | step.scalars
        step.scalars["step_time"] += time.perf_counter() - started

        if not math.isfinite(scalars["loss"]):
            raise Diverged(step, f"the loss became {scalars['loss']}")
        if not math.isfinite(gradient_norm) and not queued.may_skip:
            raise Diverged(step, "the gradient was not finite")
        if not math.isfinite(weight_norm):
            raise Diverged(step, "the optimizer made weights that are not finite")
        self.scalars = step.scalars
        self._is_known_finite = step.iteration == self.iteration
        for callback in callbacks:
            callback.on_step_end(step)

    def _mean_over_processes(self, local_terms: list[dict[str, float]]) -> dict[str, float]:
        """Return the mean of each loss term over the micro-batches of all processes."""
        all_terms = [terms for of_process in self.group.gather(local_terms) for terms in of_process]
        names = dict.fromkeys(name for terms in all_terms for name in terms)
        return {name: sum(terms.get(name, 0) for terms in all_terms) / len(all_terms) for name in names}

    @contextmanager
    def _restoring_buffers_on_failure(self) -> Iterator[None]:
        """Undo a pass that fails. Until the optimizer steps, only buffers change, such as a batch norm's statistics."""
        before = copy_state(dict(self.objective.named_buffers()))
        self._is_between_updates = False
        try:
            yield
        except Exception:
            for name in dict(self.objective.named_buffers()):
                module, _, attribute = name.rpartition(".")
                setattr(self.objective.get_submodule(module), attribute, before.get(name))
            self._is_between_updates = True
            raise

    def state_dict(self) -> dict[str, Any]:
        """Return the trainer's part of a checkpoint. Seed and iteration fix the random state and the next batch."""
        return self.optimizer_step.state_dict() | {
            "iteration": self.iteration,
            "seed": self.seed,
            "scalars": self.scalars,
            "model_state_dict": self.objective.model.state_dict(),
            "loss_state_dict": self.objective.loss.state_dict(),
            "average_state_dict": self.ema.values,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from a checkpoint."""
        self.optimizer_step.load_state_dict(state)
        self.iteration = state["iteration"]
        self.seed = state["seed"]
        self.scalars = state["scalars"]
        self.objective.model.load_state_dict(state["model_state_dict"])
        self.objective.loss.load_state_dict(state["loss_state_dict"])
        self.ema.load(state["average_state_dict"])


def seed_generators(device: torch.device, *entropy: int) -> None:
    """Seed all global generators, so that dropout and the like are a function of the iteration, as batches are."""
    seed = int(np.random.SeedSequence(entropy, spawn_key=[1]).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    random.seed(seed)
