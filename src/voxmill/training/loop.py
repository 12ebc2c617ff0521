"""The loop. Whatever is not needed to take a step is an observer."""

import math
import random
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from voxmill.sampling.batch import Batch
from voxmill.training.averaging import Average, copied
from voxmill.training.objective import Objective, Pass
from voxmill.training.step import Diverged, Observer, Step
from voxmill.training.team import Team
from voxmill.training.updates import Updates


@dataclass
class Trainer:
    objective: Objective
    updates: Updates
    team: Team
    seed: int
    accumulate: int = 1

    def __post_init__(self) -> None:
        self.shared, self.average = self.team.share(self.objective), Average(self.objective.model)
        self.iteration = self.start
        self.scalars: dict[str, float] = {}
        self.whole = True
        """False while the weights are those of no iteration."""

    @property
    def start(self) -> int:
        """The iteration of the weights that the run began with."""
        return self.updates.schedule.start

    def fit(self, batches: Iterable[Batch], until: int, observers: Sequence[Observer]) -> None:
        asked = time.perf_counter()
        for batch in batches:
            fetched = time.perf_counter()
            step = Step(self.iteration + 1, first=self.iteration == self.start, last=self.iteration + 1 == until)
            with self._undone_on_failure():
                self._differentiate(batch, step)
            self._update(batch, step)
            step.scalars |= {"fetch_time": fetched - asked, "step_time": time.perf_counter() - fetched}
            for observe in observers:
                observe(step)
            if step.last:
                return
            asked = time.perf_counter()

    def _differentiate(self, batch: Batch, step: Step) -> float:
        self.team.meet()
        seed_generators(self.objective.device, self.seed, step.iteration, self.team.rank)
        self.objective.zero_grad()
        step.passes = list(map(Pass, batch.split(self.accumulate)))
        step.gain = self.updates.scaler.get_scale() * self.team.size
        terms = []
        for done in step.passes:
            with nullcontext() if done is step.passes[-1] else self.team.holding_back(self.shared):
                loss = self.shared(done)
                terms += self.team.gather(done.terms)
                self.updates.backward(loss / self.accumulate)
        names = dict.fromkeys(name for part in terms for name in part)
        step.scalars |= {name: sum(part.get(name, 0) for part in terms) / len(terms) for name in names}
        if math.isfinite(norm := self.updates.settle_gradients()):
            step.scalars["gradient_norm"] = norm
        if not math.isfinite(step.scalars["loss"]):
            raise Diverged(step, f"the loss became {step.scalars['loss']}")
        if not math.isfinite(norm) and not self.updates.may_skip:
            raise Diverged(step, "the gradient was not finite")
        return step.scalars["loss"]

    def _update(self, batch: Batch, step: Step) -> None:
        self.whole = False
        step.scalars |= self.updates.apply(step.iteration, lambda: self._differentiate(batch, Step(step.iteration)))
        if not self.updates.weights_are_finite():
            raise Diverged(step, "the optimizer made weights that are not finite")
        self.average.update(step.iteration - self.start)
        self.iteration, self.scalars = step.iteration, step.scalars
        self.whole = True

    @contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        """Until the optimizer steps, only buffers change, such as the statistics of a batch norm."""
        before = copied(dict(self.objective.named_buffers()))
        self.whole = False
        try:
            yield
        except Exception:
            for name in dict(self.objective.named_buffers()):
                part, _, attribute = name.rpartition(".")
                setattr(self.objective.get_submodule(part), attribute, before.get(name))
            self.whole = True
            raise

    def state_dict(self) -> dict[str, Any]:
        """The seed and the iteration are the random state, and the position in the data."""
        return self.updates.state_dict() | {
            "iteration": self.iteration,
            "seed": self.seed,
            "scalars": self.scalars,
            "model_state_dict": self.objective.model.state_dict(),
            "loss_state_dict": self.objective.loss.state_dict(),
            "average_state_dict": self.average.values,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates.load_state_dict(state)
        self.iteration, self.seed, self.scalars = state["iteration"], state["seed"], state["scalars"]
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
