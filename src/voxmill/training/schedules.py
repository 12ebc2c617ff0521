"""The learning rate as a function of the iteration, which counts from 1."""

import math


def constant(iteration: int, peak: float, warmup: int) -> float:
    """It knows no end, so a run can be continued. Averaged weights do what a decay would.

    >>> [constant(iteration, peak=1.0, warmup=2) for iteration in (1, 2, 1000)]
    [0.5, 1.0, 1.0]
    """
    return peak * min(1, iteration / max(warmup, 1))


def one_cycle(iteration: int, peak: float, warmup: int, length: int) -> float:
    """After the warm-up, half a cosine that would reach 0 just after the last iteration.

    >>> [round(one_cycle(iteration, peak=1.0, warmup=2, length=5), 2) for iteration in range(1, 6)]
    [0.5, 1.0, 0.85, 0.5, 0.15]
    """
    if iteration <= warmup:
        return constant(iteration, peak, warmup)
    return peak * (1 + math.cos(math.pi * (iteration - warmup) / (length + 1 - warmup))) / 2
