"""Measurements of a job's time, throughput and peak memory."""

import logging
import resource
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import torch

from voxmill.files import write_json

if TYPE_CHECKING:
    from voxmill.pipeline.folders import ResultsFolder

Timing = dict[str, float]

log = logging.getLogger(__name__)


class Lap(NamedTuple):
    """A stretch of time: its seconds, the network's passes in it, and the seconds in which the network was idle."""

    seconds: float
    passes: int
    idle: float


class Usage:
    """A stopwatch for how busy a network is.

    Laps do not overlap, whichever threads take them, so they add up to the time gone by. The network is idle while no
    thread has a pass under way.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._busy_threads = 0
        self._counted_until = time.perf_counter()
        self._lap = Lap(seconds=0.0, passes=0, idle=0.0)

    @contextmanager
    def busy(self, passes: int = 1) -> Iterator[None]:
        """Time that many passes of the network. Those that fail are not counted."""
        with self._lock:
            self._count_time()
            self._busy_threads += 1
        try:
            yield
        finally:
            with self._lock:
                self._count_time()
                self._busy_threads -= 1
        with self._lock:
            self._lap = self._lap._replace(passes=self._lap.passes + passes)

    def lap(self) -> Lap:
        """Return the lap since the last one, and start the next."""
        with self._lock:
            self._count_time()
            lap = self._lap
            self._lap = Lap(seconds=0.0, passes=0, idle=0.0)
        return lap

    def _count_time(self) -> None:
        now = time.perf_counter()
        seconds = now - self._counted_until
        idle = 0.0 if self._busy_threads else seconds
        self._lap = Lap(self._lap.seconds + seconds, self._lap.passes, self._lap.idle + idle)
        self._counted_until = now


def timing(seconds: float, batches: int, count: int, unit: str, waiting: float | None = None) -> Timing:
    """Return the throughput of `count` units in that many batches. `waiting` is the part of `seconds` spent on data."""
    figures = {"seconds": seconds, "seconds_per_batch": seconds / batches, f"{unit}_per_second": count / seconds}
    return figures if waiting is None else figures | {"waiting_share": waiting / seconds}


def record_prediction_timing(output: "ResultsFolder", dataset: str, figures: Timing) -> None:
    """Write and log how long the prediction of a dataset took."""
    write_json(output.timing_file(dataset), {f"prediction/{dataset}": figures})
    log.debug("predicting %s took %s", dataset, describe(figures))


def peak_memory(device: torch.device) -> Timing:
    """Return the peak memory of this process in MiB, also on the GPU if the device is one."""
    unit = 1 if sys.platform == "darwin" else 1024
    figures = {"peak_memory_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20}
    if device.type == "cuda":
        figures["peak_gpu_memory_mib"] = torch.cuda.max_memory_allocated(device) / 2**20
    return figures


def describe(figures: Timing) -> str:
    """Return the figures of a timing in words.

    >>> describe(timing(30, batches=200, count=10**7, unit="voxels", waiting=3) | {"peak_memory_mib": 512})
    '30.0 s, 0.15 s a batch, 333,333 voxels a second, 10% waiting for data, at most 512 MiB'
    """
    words = {
        "seconds": "{:,.1f} s",
        "seconds_per_batch": "{:.3g} s a batch",
        "voxels_per_second": "{:,.0f} voxels a second",
        "events_per_second": "{:,.0f} events a second",
        "waiting_share": "{:.0%} waiting for data",
        "peak_memory_mib": "at most {:,.0f} MiB",
        "peak_gpu_memory_mib": "{:,.0f} MiB on the GPU",
    }
    return ", ".join(form.format(figures[name]) for name, form in words.items() if name in figures)
