"""The size of a training on events for a GPU: the `gpu` preset's defaults, and the memory that an event takes."""

import math
from collections.abc import Mapping
from typing import Any

from voxmill.events.config import HIT_DEPTH, HIT_WIDTH, EventExperiment, EventModelConfig
from voxmill.events.readings import HitReading, Reading, hit_readings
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
# For each edge convolution, a step holds about this many copies of a hit's features, and this many of an edge's.
COPIES_PER_HIT = 16
COPIES_PER_EDGE = 2


def event_mib(readings: Mapping[str, Reading], model: EventModelConfig, activation_bytes: int) -> float:
    """Return the MiB that one event takes in a training step. A user's model counts as the built-in one."""
    total = 0
    for reading in readings.values():
        if isinstance(reading, HitReading):
            copies = (model.depth or HIT_DEPTH) * (COPIES_PER_HIT + COPIES_PER_EDGE * model.neighbours)
            total += reading.usual_length * copies * HIT_WIDTH * model.width * activation_bytes
        else:
            channels, *sides = reading.shape
            total += math.prod(sides) * (MAPS_HELD * model.width * activation_bytes + INPUT_BYTES * channels)
    return total / 2**20


def gpu_defaults(settings: EventExperiment, readings: Mapping[str, Reading], events: int) -> dict[str, Any]:
    """Return the `gpu` preset's values by dotted key, for that many training events with those inputs."""
    defaults: dict[str, Any] = {}
    model = settings.model
    activation_bytes = 4
    if model.is_built_in:
        # The 8 bits of bf16 cannot tell a hit's position from its neighbour's.
        if not hit_readings(readings):
            defaults["training.precision"] = "auto"
            activation_bytes = 2
        wide = model.model_copy(update={"width": GPU_WIDTH})
        if BATCH_SIZES[0] * event_mib(readings, wide, activation_bytes) <= GPU_BUDGET_MIB:
            defaults |= {"model.width": GPU_WIDTH, "model.features": GPU_FEATURES}
            model = model if model.width > GPU_WIDTH else wide
    most = min(GPU_BUDGET_MIB / event_mib(readings, model, activation_bytes), SHARE_IN_A_BATCH * events)
    batch_size = max((size for size in BATCH_SIZES if size <= most), default=BATCH_SIZES[0])
    iterations = int(round(EPOCHS * events / batch_size, -3))
    return defaults | {
        "training.batch_size": batch_size,
        "training.iterations": min(max(iterations, LEAST_ITERATIONS), MOST_ITERATIONS),
    }
