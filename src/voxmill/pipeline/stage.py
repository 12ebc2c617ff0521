"""What a stage has to do, and what its jobs ask a cluster for. `--set-resources` overrides that."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from voxmill.config.experiment import Jobs
from voxmill.config.training import TrainingConfig

START_MINUTES = 10
SAFETY = 4
BASE_MB = 1_500
TORCH_MB = 3_000
# What training holds for each value of its input, and how many it takes a minute, on a few cores.
BYTES_PER_VALUE = 2_000
VALUES_PER_MINUTE = 30e6
MOST_GROWTH = 4


class ResourceEstimate(NamedTuple):
    """One step of a stage."""

    minutes: float = 0
    mem_mb: int = BASE_MB
    step: str = ""
    blocks: int = 1
    """How many jobs could share it."""

    def jobs(self, settings: Jobs) -> int:
        wanted = math.ceil(self.minutes / settings.minutes) if settings.minutes else self.blocks
        return max(min(wanted, self.blocks, settings.most), 1)


class ResourceRequest(NamedTuple):
    mem_mb: int
    minutes: int

    @staticmethod
    def of(loads: Sequence[ResourceEstimate], jobs: int = 1) -> "ResourceRequest":
        minutes = START_MINUTES + math.ceil(SAFETY * sum(load.minutes for load in loads) / jobs)
        return ResourceRequest(max((load.mem_mb for load in loads), default=BASE_MB), minutes)

    def on_attempt(self, attempt: int, settings: Jobs) -> "ResourceRequest":
        """Snakemake does not say why a job failed, so both grow."""
        factor = min(2 ** (attempt - 1), MOST_GROWTH)
        return ResourceRequest(self.mem_mb * factor, min(self.minutes * factor, settings.longest_minutes))


def estimate_training(training: TrainingConfig, sample_values: int, data_bytes: int) -> ResourceEstimate:
    held_mb = min(data_bytes // 2**20, training.memory_mib)
    step_mb = training.samples_at_once * sample_values * BYTES_PER_VALUE // 2**20
    minutes = training.iterations * training.batch * sample_values / VALUES_PER_MINUTE / training.devices
    return ResourceEstimate(minutes, training.devices * (TORCH_MB + held_mb + step_mb))
