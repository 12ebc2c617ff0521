"""A line of progress now and then. Lines, not a bar: runs share a terminal, and cluster jobs have none."""

import logging
import statistics
import time
from datetime import timedelta

from voxmill.training.step import Step

SECONDS_BETWEEN_LINES = 15
log = logging.getLogger(__name__)


class ProgressLogger:
    def __init__(self, until: int) -> None:
        self.until = until
        self.started = self.reported = time.monotonic()
        self.steps = 0
        self.losses: list[float] = []
        self.validation = ""

    def __call__(self, step: Step) -> None:
        self.steps += 1
        self.losses.append(step.scalars["loss"])
        if "validation_loss" in step.scalars:
            self.validation = f", validation {step.scalars['validation_loss']:.4f}"
        now = time.monotonic()
        if step.last or now - self.reported >= SECONDS_BETWEEN_LINES:
            rate = self.steps / (now - self.started)
            left = timedelta(seconds=round((self.until - step.iteration) / rate))
            losses = f"loss {statistics.fmean(self.losses):.4f}{self.validation}"
            log.info("iteration %d of %d, %s, %.1f a second, %s left", step.iteration, self.until, losses, rate, left)
            self.reported, self.losses = now, []
