"""The phases of each stage on images, with the time and memory that they are expected to take."""

import math
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from voxmill.images.batch_limits import GPU_VOXELS_PER_MIB, LEAST_BATCH, MOST_SAMPLES
from voxmill.pipeline.jobs import MERGE_PHASE, SCALE_PHASE, Job
from voxmill.pipeline.stage import (
    BASE_MB,
    BYTES_PER_VALUE,
    CUDA_MB,
    TORCH_MB,
    ResourceEstimate,
    estimate_gpu_training,
    estimate_training,
)
from voxmill.volumes.box import Point
from voxmill.volumes.tiling import (
    BLOCK,
    FIRST_GROUP_SIDE,
    block_grid,
    coarser_scales,
    count_blocks,
    decoded_block,
    merged_groups,
    scored_block,
)

if TYPE_CHECKING:
    from voxmill.images.config import ImageTrainingConfig
    from voxmill.images.plan import ImageRun, PlannedArray

# On one core. Arrays that are only copied count each channel.
VOXELS_PER_MINUTE = {
    "copy": 1000e6,
    "statistics": 500e6,
    "targets": 200e6,
    "predict": 40e6,
    "predict on a GPU": 200e6,
    "fragments": 8e6,
    "merge": 2000e6,
    "measure": 1000e6,
    "score": 150e6,
}
MINUTES_PER_ITEM = 0.002
# The bytes on disk for each value, with any coarser scales.
STORED_BYTES = {"prediction": 3.5, "rounded prediction": 0.75, "ids": 0.3, "targets": 0.1}
# Blocks that a mask only touches, and their context, add this factor to the share that lies inside it.
AROUND_MASK = 1.5
# The share of a group's graph that is left for the next level of merging, and of that for each further one.
LEFT_BY_FIRST_LEVEL = 0.3
LEFT_BY_LATER_LEVELS = 0.5
# The memory for each voxel of a block while its targets are made or it is scored, and for each channel of those.
BYTES_PER_VOXEL = 100
BYTES_PER_CHANNEL = 16
DECODING_MB = 2_000
# About how large a derived patch is, for each MiB of `training.budget_mib`.
PATCH_VOXELS_PER_MIB = 800
LARGEST_DERIVED_PATCH = 128**3
VOXELS_PREDICTED_AT_ONCE = 2**21
# Beside a GPU, one block is read, one is on the GPU, and one is written.
BLOCKS_BESIDE_GPU = 3


class _Workload:
    """The items that a job works on: those of its dataset, or else of all datasets of some splits."""

    def __init__(self, run: "ImageRun", job: Job, *splits: str) -> None:
        self.run = run
        self.axes = run.geometry.axes
        self.items = run.datasets[job.dataset].items if job.dataset else [item for _, item in run.items(*splits)]
        self.shapes = Counter(item.region.shape for item in self.items)
        self.voxels = sum(item.region.size for item in self.items)
        self.inside_masks = sum(item.region.size * min(AROUND_MASK * item.masked_share, 1) for item in self.items)

    def stored(self, estimate: ResourceEstimate, kind: str, channels: int = 1) -> ResourceEstimate:
        """Return the estimate of a phase that writes so many channels of that one of `STORED_BYTES`."""
        return estimate._replace(disk_bytes=self.inside_masks * channels * STORED_BYTES[kind])

    def merging(self, graphs: int = 1) -> list[ResourceEstimate]:
        """Return a phase for each level of merging so many graphs of each item."""
        groups = Counter[int]()
        for shape, count in self.shapes.items():
            groups.update(
                {
                    level: own * count
                    for level, own in enumerate(merged_groups(block_grid(shape, self.decoded_block(shape))))
                }
            )
        largest = max(self.shapes, key=math.prod)
        levels = []
        for level, count in sorted(groups.items()):
            share = LEFT_BY_FIRST_LEVEL * LEFT_BY_LATER_LEVELS ** (level - 1) if level else 1
            group = [
                min(side, length * FIRST_GROUP_SIDE << level)
                for side, length in zip(largest, self.decoded_block(largest))
            ]
            mem_mb = BASE_MB + int(share * math.prod(group)) // self.run.merged_per_mb
            minutes = graphs * share * self.inside_masks / VOXELS_PER_MINUTE["merge"]
            levels.append(ResourceEstimate(minutes, mem_mb, MERGE_PHASE.format(level), graphs * count))
        return levels

    def decoded_block(self, shape: Point) -> Point:
        """Return the shape of the blocks that an image of that shape is decoded in."""
        return decoded_block(shape, self.run.decoded_at_once, self.run.settings.prediction.segment_block)

    def block(self, shape: Point) -> Point:
        """Return the shape of the blocks that an image of that shape is usually cut into."""
        return tuple(map(min, shape, BLOCK[self.axes]))

    def phase(self, name: str, rate: str, block_of: Callable[[Point], Point] | None = None) -> ResourceEstimate:
        """Return the estimate of a phase that passes once over all items, at that one of `VOXELS_PER_MINUTE`."""
        block_of = block_of or self.block
        blocks = sum(count_blocks(shape, block_of(shape)) * count for shape, count in self.shapes.items())
        largest_block = max(math.prod(block_of(shape)) for shape in self.shapes)
        mem_mb = BASE_MB + largest_block * (BYTES_PER_VOXEL + BYTES_PER_CHANNEL * self.run.channels) // 2**20
        outside_minutes = (self.voxels - self.inside_masks) / VOXELS_PER_MINUTE["copy"]
        minutes = self.inside_masks / VOXELS_PER_MINUTE[rate] + outside_minutes + len(self.items) * MINUTES_PER_ITEM
        return ResourceEstimate(minutes, mem_mb, name, blocks)

    def scales(self, channels: int) -> list[ResourceEstimate]:
        """Return a phase for each coarser scale of a result with that many channels."""
        values = Counter[int]()
        blocks = Counter[int]()
        for shape, count in self.shapes.items():
            for level, scale in enumerate(coarser_scales(shape, self.run.geometry), start=1):
                values[level] += math.prod(scale.shape) * math.prod(scale.factors) * channels * count
                blocks[level] += count_blocks(scale.shape, BLOCK[self.axes]) * count
        mem_mb = self.phase("", "copy").mem_mb
        return [
            ResourceEstimate(
                values[level] / VOXELS_PER_MINUTE["copy"], mem_mb, SCALE_PHASE.format(level), blocks[level]
            )
            for level in blocks
        ]


def prepare(run: "ImageRun", job: Job) -> list[ResourceEstimate]:
    """Estimate the copying of one array of a dataset."""
    workload = _Workload(run, job)
    arrays = [item.inputs[job.role] for item in workload.items]
    written = [array.prepared_box.size * array.layout.channels for array in arrays]
    values = sum(size * max(math.prod(array.resampling.ratio), 1) for size, array in zip(written, arrays))
    disk_bytes = sum(written) * (min(arrays[0].bytes_per_value, 4) if job.role == "raw" else STORED_BYTES["ids"])
    minutes = values / VOXELS_PER_MINUTE["copy"] + len(arrays) * MINUTES_PER_ITEM
    at_once = max(
        math.prod(array.layout.shape if array.is_cleaned else workload.block(array.box.shape)) for array in arrays
    )
    mem_mb = BASE_MB + at_once * (BYTES_PER_VOXEL // 2 + BYTES_PER_CHANNEL * arrays[0].layout.channels) // 2**20
    readers = sum(_count_readers(array, workload.axes) for array in arrays)
    return [ResourceEstimate(minutes, mem_mb, "copy", readers, disk_bytes)]


def _count_readers(array: "PlannedArray", axes: str) -> int:
    """Return how many jobs can copy an array without each decoding what the others do."""
    if array.decoded_whole or array.is_cleaned:
        return 1
    is_stacked = array.origin and array.origin.stacked
    shape = array.prepared_box.shape
    return count_blocks(shape[:1] if is_stacked else shape, BLOCK[axes])


def statistics(run: "ImageRun", job: Job) -> list[ResourceEstimate]:
    """Estimate the counting of one dataset."""
    return [_Workload(run, job).phase("count", "statistics")]


def sums(run: "ImageRun", job: Job) -> list[ResourceEstimate]:
    """Estimate the adding up of one dataset's images, which is never split."""
    return [_Workload(run, job).phase("", "statistics")._replace(blocks=1)]


def targets(run: "ImageRun", job: Job) -> list[ResourceEstimate]:
    """Estimate the targets of one dataset."""
    workload = _Workload(run, job)
    return [workload.stored(workload.phase("compute", "targets"), "targets", run.channels)]


def train(run: "ImageRun", job: Job) -> list[ResourceEstimate]:
    """Estimate a whole training."""
    training = run.settings.training
    data_voxels = sum(item.region.size for item in _Workload(run, job, "train").items)
    stored_bytes = 16 + 2 * run.channels
    if not training.asks_for_gpu:
        patch_voxels = math.prod(training.patch) if training.patch else training.budget_mib * PATCH_VOXELS_PER_MIB
        return [estimate_training(training, patch_voxels, data_voxels * stored_bytes)]
    batch_voxels = _bound_batch(training, data_voxels)
    patch_voxels = math.prod(training.patch) if training.patch else min(batch_voxels, LARGEST_DERIVED_PATCH)
    worker_bytes = patch_voxels * (BYTES_PER_VOXEL + BYTES_PER_CHANNEL * run.channels)
    batch_bytes = batch_voxels * stored_bytes
    return [estimate_gpu_training(training, batch_voxels, batch_bytes, worker_bytes, data_voxels * stored_bytes)]


def _bound_batch(training: "ImageTrainingConfig", data_voxels: int) -> int:
    """Return about the most voxels that a batch will have. What is derived of it is not known until labels are read."""
    voxels_per_mib = GPU_VOXELS_PER_MIB if training.preset == "gpu" else 2 * PATCH_VOXELS_PER_MIB
    in_budget = training.budget_mib * voxels_per_mib
    if not training.patch:
        return min(in_budget, (training.batch_size or max(LEAST_BATCH.values())) * data_voxels)
    patch_voxels = math.prod(training.patch)
    if training.batch_size:
        return training.batch_size * patch_voxels
    return max(training.batch * patch_voxels, min(in_budget, MOST_SAMPLES * patch_voxels))


def predict(run: "ImageRun", job: Job) -> list[ResourceEstimate]:
    """Estimate the prediction of one dataset, and its coarser scales."""
    workload = _Workload(run, job)
    settings = run.settings.prediction
    training = run.settings.training
    # With the cpu preset, `device: auto` may well come to mean the CPU.
    is_fast = training.asks_for_gpu and training.preset == "gpu"
    estimate = workload.phase("predict", "predict on a GPU" if is_fast else "predict")
    estimate = workload.stored(estimate, "rounded prediction" if run.rounding_step else "prediction", run.channels)
    largest_block = max(math.prod(workload.block(shape)) for shape in workload.shapes)
    at_once = min(math.prod(settings.block) if settings.block else VOXELS_PREDICTED_AT_ONCE, largest_block)
    passes = 2 ** len(workload.axes) if settings.mirrors else 1
    passes *= 2 if run.settings.model.auto_context else 1
    passes *= sum(run.datasets[job.dataset].fold in (0, fold) for fold in run.members.values()) or 1
    if training.asks_for_gpu:
        mem_mb = BASE_MB + BLOCKS_BESIDE_GPU * (estimate.mem_mb - BASE_MB) + TORCH_MB + CUDA_MB
    else:
        mem_mb = estimate.mem_mb + TORCH_MB + at_once * BYTES_PER_VALUE // 2**20
    return [estimate._replace(minutes=estimate.minutes * passes, mem_mb=mem_mb), *workload.scales(run.channels)]


def tune(run: "ImageRun", job: Job) -> list[ResourceEstimate]:
    """Estimate the tuning of a decoder, which reads all validation data but decodes only parts of each item."""
    workload = _Workload(run, job, "validation")
    minutes = workload.phase("", "statistics").minutes + 2 + len(workload.items) / 4
    return [ResourceEstimate(minutes, TORCH_MB + DECODING_MB)]


def segment(run: "ImageRun", job: Job) -> list[ResourceEstimate]:
    """Estimate the decoding of one dataset, the joining of its blocks if it has several, and its coarser scales."""
    workload = _Workload(run, job)
    task = run.settings.task
    images = 2 if run.keeps(run.datasets[job.dataset], "fragments") else 1
    decoding = workload.phase("fragments", "fragments", workload.decoded_block)._replace(mem_mb=BASE_MB + DECODING_MB)
    painting = workload.stored(workload.phase("paint", "statistics"), "ids", images)
    has_objects = task.finds_objects and not task.finds_tracks(run.geometry)
    last_phases = [workload.phase("measure", "measure")] if has_objects else []
    last_phases += workload.scales(images)
    if task.finds_tracks(run.geometry) or (decoding.blocks == len(workload.items) and images == 1):
        return [
            decoding._replace(phase="paint", blocks=len(workload.items), disk_bytes=painting.disk_bytes),
            *last_phases,
        ]
    if not run.merged_per_mb:
        return [painting, *last_phases]
    merging = workload.merging()
    painting = painting._replace(mem_mb=painting.mem_mb + (merging[-1].mem_mb - BASE_MB) // 2)
    return [decoding, workload.phase("link", "copy", workload.decoded_block), *merging, painting, *last_phases]


def agglomerate(run: "ImageRun", job: Job) -> list[ResourceEstimate]:
    """Estimate the further segmentations of one dataset, as if none were there yet."""
    workload = _Workload(run, job)
    count = len(run.settings.prediction.thresholds or ())
    merging = workload.merging(count)
    painting = workload.stored(workload.phase("paint", "statistics"), "ids", count)
    mem_mb = painting.mem_mb + (merging[-1].mem_mb - BASE_MB) // 2
    return [*merging, painting._replace(minutes=count * painting.minutes, mem_mb=mem_mb), *workload.scales(count)]


def score(run: "ImageRun", job: Job) -> list[ResourceEstimate]:
    """Estimate the scoring of all validation and test data."""
    workload = _Workload(run, job, "validation", "test")
    return [workload.phase("compare", "score", lambda shape: scored_block(shape, workload.axes))]


def review(run: "ImageRun", job: Job) -> list[ResourceEstimate]:
    """Estimate the review of the labels of all folds, which is never split."""
    workload = _Workload(run, job, "validation")
    return [workload.phase("", "score", lambda shape: scored_block(shape, workload.axes))._replace(blocks=1)]


def export(run: "ImageRun", job: Job) -> list[ResourceEstimate]:
    """Estimate the export of one dataset's results."""
    copying = _Workload(run, job).phase("", "copy")
    return [ResourceEstimate(copying.minutes * 4 * run.channels, copying.mem_mb + TORCH_MB)]
