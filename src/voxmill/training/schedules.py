"""The share of the learning rate as a function of the iteration, which counts from 1."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class LRSchedule:
    """The run takes the iterations after `start`, and warms up over the first of them.

    >>> def shares(*settings, **named): return [round(LRSchedule(*settings, **named)(n), 2) for n in range(1, 7)]
    >>> shares("constant", warmup=2)
    [0.5, 1.0, 1.0, 1.0, 1.0, 1.0]
    >>> shares("step", factor=0.1, at=[2, 5]), shares("step", factor=0.5, every=2)
    ([1.0, 1.0, 0.1, 0.1, 0.1, 0.01], [1.0, 1.0, 0.5, 0.5, 0.25, 0.25])
    >>> shares("exponential", factor=0.25, every=2)
    [1.0, 0.5, 0.25, 0.12, 0.06, 0.03]
    >>> shares("cosine", warmup=2, end=6)
    [0.5, 1.0, 0.9, 0.65, 0.35, 0.1]
    """

    kind: str
    warmup: int = 0
    factor: float = 1.0
    every: int | None = None
    at: Sequence[int] | None = None
    start: int = 0
    end: int = 0

    def __call__(self, iteration: int) -> float:
        return min(1, (iteration - self.start) / max(self.warmup, 1)) * self._decay(iteration)

    def _decay(self, iteration: int) -> float:
        if self.kind == "cosine":
            # It would reach 0 just after the last iteration.
            peak = self.start + self.warmup
            return (1 + math.cos(math.pi * max(iteration - peak, 0) / max(self.end + 1 - peak, 1))) / 2
        if self.every:
            periods = (iteration - 1) / self.every
            return self.factor ** (periods if self.kind == "exponential" else math.floor(periods))
        return self.factor ** sum(iteration > milestone for milestone in self.at or ())
