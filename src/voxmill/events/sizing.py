"""The size of a training on events for a GPU: the `gpu` preset's defaults, and the memory that an event takes."""

import math
from collections.abc import Mapping
from typing import Any

from voxmill.events.config import EventExperiment
from voxmill.events.hdf5 import Reading
from voxmill.pipeline.presets import GPU_BUDGET_MIB

GPU_WIDTH = 32
GPU_FEATURES = 256
BATCH_SIZES = (64, 128, 256)
# A larger batch would see little but the same events again.
SHARE_IN_A_BATCH = 0.05
EPOCHS = 50
LEAST_ITERATIONS = 2000
MOST_ITERATIONS = 50_000
# A step holds about this many copies of the first level's feature maps, counting all levels and their gradients.
MAPS_HELD = 8
INPUT_BYTES = 8


def event_mib(readings: Mapping[str, Reading], width: int, activation_bytes: int) -> float:
    """Return the MiB that one event takes in a training step. A user's model is taken to need what the CNN does."""
    total = 0
    for reading in readings.values():
        channels, *sides = reading.shape
        total += math.prod(sides) * (MAPS_HELD * width * activation_bytes + INPUT_BYTES * channels)
    return total / 2**20


def gpu_defaults(settings: EventExperiment, readings: Mapping[str, Reading], events: int) -> dict[str, Any]:
    """Return the `gpu` preset's values by dotted key, for that many training events with those inputs."""
    defaults: dict[str, Any] = {}
    width = settings.model.width
    activation_bytes = 4
    if settings.model.is_built_in:
        defaults["training.precision"] = "auto"
        activation_bytes = 2
        if BATCH_SIZES[0] * event_mib(readings, GPU_WIDTH, activation_bytes) <= GPU_BUDGET_MIB:
            defaults |= {"model.width": GPU_WIDTH, "model.features": GPU_FEATURES}
            width = max(width, GPU_WIDTH)
    most = min(GPU_BUDGET_MIB / event_mib(readings, width, activation_bytes), SHARE_IN_A_BATCH * events)
    batch_size = max((size for size in BATCH_SIZES if size <= most), default=BATCH_SIZES[0])
    iterations = int(round(EPOCHS * events / batch_size, -3))
    return defaults | {
        "training.batch_size": batch_size,
        "training.iterations": min(max(iterations, LEAST_ITERATIONS), MOST_ITERATIONS),
    }
