"""What a stage declares: its function, its version, and the time, memory and GPUs that its jobs need."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeVar

from voxmill.config.experiment import Jobs
from voxmill.config.training import TrainingConfig
from voxmill.pipeline.hashing import digest

if TYPE_CHECKING:
    from voxmill.pipeline.jobs import Job

Context = TypeVar("Context")
GpuUse = Literal["none", "one", "all"]

# A job asks for this long to start, and for this many times its estimated work.
START_MINUTES = 10
SAFETY_FACTOR = 4
# A job that is tried again asks for up to this many times its memory and time.
MOST_GROWTH = 4
BASE_MB = 1_500
TORCH_MB = 3_000
# The memory that training holds for each value of its input, and how many values it takes a minute on a few cores.
BYTES_PER_VALUE = 2_000
VALUES_PER_MINUTE = 30e6
# Beside a GPU, the host holds CUDA's libraries and the batches, and no activations.
CUDA_MB = 2_000
WORKER_MB = 200
# Each worker has one batch in the making and two in shared memory. The trainer has some on their way to the GPU.
BATCHES_PER_WORKER = 3
BATCHES_IN_TRAINER = 4
# A slow GPU takes 3e7 values a second. On any GPU, launching a step's kernels takes some time, however small they are.
GPU_VALUES_PER_MINUTE = 60 * 3e7
GPU_MINUTES_PER_STEP = 0.05 / 60


class ResourceEstimate(NamedTuple):
    """The expected time and memory of one phase of a stage."""

    minutes: float = 0
    mem_mb: int = BASE_MB
    phase: str = ""
    blocks: int = 1
    """The number of blocks in the phase, and so the most shards that it can be split into."""
    disk_bytes: float = 0
    """The size of what the phase adds to the results."""

    def count_shards(self, settings: Jobs) -> int:
        """Return how many jobs the phase is split into."""
        wanted = math.ceil(self.minutes / settings.minutes) if settings.minutes else self.blocks
        return max(min(wanted, self.blocks, settings.most), 1)


class ResourceRequest(NamedTuple):
    """What a job asks a cluster for. Snakemake's `--set-resources` overrides it."""

    mem_mb: int
    minutes: int

    @staticmethod
    def of(estimates: Sequence[ResourceEstimate], shards: int = 1) -> "ResourceRequest":
        """Return the request of a job that does those phases, or one of that many shards of them."""
        work_minutes = sum(estimate.minutes for estimate in estimates)
        mem_mb = max((estimate.mem_mb for estimate in estimates), default=BASE_MB)
        return ResourceRequest(mem_mb, START_MINUTES + math.ceil(SAFETY_FACTOR * work_minutes / shards))

    def on_attempt(self, attempt: int, settings: Jobs) -> "ResourceRequest":
        """Return the request for that attempt. Snakemake does not say why a job failed, so memory and time grow."""
        factor = min(2 ** (attempt - 1), MOST_GROWTH)
        return ResourceRequest(self.mem_mb * factor, min(self.minutes * factor, settings.longest_minutes))


Estimator = Callable[[Any, "Job"], list[ResourceEstimate]]
"""A function of a planned run and one of its jobs, which returns an estimate for each phase of that job."""


def estimate_small_job(run: object, job: "Job") -> list[ResourceEstimate]:
    """Return the estimate of a job whose work does not grow with the data."""
    return [ResourceEstimate(1, 2 * BASE_MB)]


def estimate_training(training: TrainingConfig, sample_values: int, data_bytes: int) -> ResourceEstimate:
    """Return the estimate of training on the CPU, on samples of that many values out of that many bytes of data."""
    data_mb = min(data_bytes // 2**20, training.memory_mib)
    step_mb = training.samples_at_once * sample_values * BYTES_PER_VALUE // 2**20
    minutes = training.iterations * training.batch * sample_values / VALUES_PER_MINUTE / training.devices
    return ResourceEstimate(minutes, training.devices * (TORCH_MB + data_mb + step_mb))


def estimate_gpu_training(
    training: TrainingConfig, batch_values: int, batch_bytes: int, worker_bytes: int, data_bytes: int
) -> ResourceEstimate:
    """Return the time of training on GPUs, and the memory that their host needs.

    Args:
        training: The run's settings.
        batch_values: The input values in one batch, over all devices.
        batch_bytes: The size of that batch on the host.
        worker_bytes: What a data worker needs while it makes one sample.
        data_bytes: The size of the training data.
    """
    workers = training.threads - 1 if training.workers is None else training.workers
    batches_mb = (workers * BATCHES_PER_WORKER + BATCHES_IN_TRAINER) * batch_bytes // 2**20
    workers_mb = max(workers, 1) * (WORKER_MB + worker_bytes // 2**20)
    data_mb = min(data_bytes // 2**20, training.memory_mib)
    step_minutes = max(batch_values / training.devices / GPU_VALUES_PER_MINUTE, GPU_MINUTES_PER_STEP)
    mem_mb = training.devices * (TORCH_MB + CUDA_MB + data_mb + workers_mb) + batches_mb
    return ResourceEstimate(training.iterations * step_minutes, mem_mb)


@dataclass(frozen=True)
class Stage(Generic[Context]):
    """One kind of job, such as `predict`. Declare one by putting `@stage(...)` on its function."""

    name: str
    function: Callable[[Context], list[Path]]
    """Does one job, and returns the results that it wrote."""
    version: int
    """Raise this when the same settings and inputs give another result, as after a changed default."""
    estimate: Estimator
    gpus: GpuUse
    """Whether a job takes no GPU, one, or all of the run's `training.devices`."""
    on_request: bool
    """Whether the report does without it, so that it runs only when it is named."""
    after_divergence: bool
    """Whether it still has work to do once its run has diverged."""
    outdates: Sequence[str]
    """The stages whose results for the same dataset are withdrawn when this one delivers a new result."""
    add_jobs: Callable[[Any], list[str]] | None
    """Adds its jobs to a run's `JobGraph`, and returns their ids. Only a stage that no other needs has this."""

    def key(self, *depends_on: Any) -> str:
        """Return the key of a result of this stage, from the keys and settings that it depends on."""
        return digest(self.name, self.version, *depends_on)

    def count_devices(self, training: TrainingConfig) -> int:
        """Return how many devices a job of this stage runs a network on."""
        return {"none": 0, "one": 1, "all": training.devices}[self.gpus]


def stage(
    *,
    version: int,
    estimate: Estimator = estimate_small_job,
    gpus: GpuUse = "none",
    on_request: bool = False,
    after_divergence: bool = False,
    outdates: Sequence[str] = (),
    add_jobs: Callable[[Any], list[str]] | None = None,
) -> Callable[[Callable[[Context], list[Path]]], Stage[Context]]:
    """Return a decorator that makes a function the stage of its name. The arguments are the fields of `Stage`.

    Planning imports all stages, so the function imports torch, Zarr and the like in its body.
    """

    def declare(function: Callable[[Context], list[Path]]) -> Stage[Context]:
        name = function.__name__
        return Stage(name, function, version, estimate, gpus, on_request, after_divergence, outdates, add_jobs)

    return declare
