"""The steps of each stage on images, with the time and memory that they are expected to take."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

from voxmill.images.plan import ImageRun, PlannedArray, PlannedItem
from voxmill.pipeline.jobs import SCALE_PHASE
from voxmill.pipeline.stage import BASE_MB, BYTES_PER_VALUE, TORCH_MB, ResourceEstimate, estimate_training
from voxmill.volumes.box import Point
from voxmill.volumes.tiling import BLOCK, coarser_scales, count_blocks, decoded_block, scored_block

# Of one core. Those of arrays that are only copied count each channel.
VOXELS_PER_MINUTE = {
    "copy": 1000e6,
    "statistics": 500e6,
    "targets": 200e6,
    "predict": 40e6,
    "fragments": 8e6,
    "merge": 2000e6,
    "score": 150e6,
}
MINUTES_PER_ITEM = 0.002
# For each voxel of a block: while its targets are made, or it is scored; and for each channel of those.
BYTES_PER_VOXEL = 100
BYTES_PER_CHANNEL = 16
DECODING_MB = 2_000
PATCH_VOXELS_PER_MIB = 800


class ImageEstimates:
    """It has a method for each stage whose work depends on the data."""

    def __init__(self, run: ImageRun, items: Sequence[PlannedItem], role: str) -> None:
        self.run = run
        self.items = items
        self.role = role
        self.axes = run.geometry.axes
        self.shapes = Counter(item.region.shape for item in items)

    def of(self, stage: str) -> list[ResourceEstimate]:
        return getattr(self, stage)() if hasattr(self, stage) else [self._step("", "statistics")._replace(blocks=1)]

    def prepare(self) -> list[ResourceEstimate]:
        sources = [item.inputs[self.role] for item in self.items]
        values = sum(max(own.box.size, math.prod(own.layout.shape)) * own.layout.channels for own in sources)
        minutes = values / VOXELS_PER_MINUTE["copy"] + len(sources) * MINUTES_PER_ITEM
        held = max(math.prod(own.layout.shape) if own.is_cleaned else self._block(own.box.shape) for own in sources)
        mem_mb = BASE_MB + held * (BYTES_PER_VOXEL // 2 + BYTES_PER_CHANNEL * sources[0].layout.channels) // 2**20
        return [ResourceEstimate(minutes, mem_mb, "copy", sum(map(self._readers, sources)))]

    def statistics(self) -> list[ResourceEstimate]:
        return [self._step("count", "statistics")]

    def targets(self) -> list[ResourceEstimate]:
        return [self._step("compute", "targets")]

    def train(self) -> list[ResourceEstimate]:
        training = self.run.settings.training
        channels = self.run.channels
        data_bytes = sum(item.region.size for item in self.items) * (16 + 2 * channels)
        return [
            estimate_training(
                training, math.prod(training.patch or [training.budget_mib * PATCH_VOXELS_PER_MIB]), data_bytes
            )
        ]

    def predict(self) -> list[ResourceEstimate]:
        prediction = self.run.settings.prediction
        load = self._step("predict", "predict")
        at_once = min(math.prod(prediction.block or [2**21]), max(map(self._block, self.shapes)))
        mem_mb = load.mem_mb + TORCH_MB + at_once * BYTES_PER_VALUE // 2**20
        minutes = load.minutes * 2 ** (len(self.axes) * prediction.mirrors)
        return [load._replace(minutes=minutes, mem_mb=mem_mb), *self._scales(self.run.channels)]

    def tune(self) -> list[ResourceEstimate]:
        return [
            ResourceEstimate(self._step("", "statistics").minutes + 2 + len(self.items) / 4, TORCH_MB + DECODING_MB)
        ]

    def segment(self) -> list[ResourceEstimate]:
        def block(shape: Point) -> Point:
            return decoded_block(shape, self.run.decoded_at_once, self.run.settings.prediction.segment_block)

        decoding = self._step("fragments", "fragments", block)._replace(mem_mb=BASE_MB + DECODING_MB)
        if self.run.settings.task.finds_tracks(self.run.geometry) or decoding.blocks == len(self.items):
            return [decoding._replace(step="paint", blocks=len(self.items)), *self._scales(1)]
        merging_mb = BASE_MB + (max(map(math.prod, self.shapes)) // per_mb if (per_mb := self.run.merged_per_mb) else 0)
        merging = self._step("merge", "merge", lambda shape: shape)._replace(mem_mb=merging_mb)
        painting = self._step("paint", "statistics")
        painting = painting._replace(mem_mb=painting.mem_mb + (merging_mb - BASE_MB) // 20)
        joining = [decoding, self._step("link", "copy", block), merging] * bool(per_mb)
        return [*joining, painting, *self._scales(1)]

    def score(self) -> list[ResourceEstimate]:
        return [self._step("compare", "score", lambda shape: scored_block(shape, self.axes))]

    def export(self) -> list[ResourceEstimate]:
        load = self._step("", "copy")
        return [ResourceEstimate(load.minutes * 4 * self.run.channels, load.mem_mb + TORCH_MB)]

    def _step(self, name: str, rate: str, block_of: Callable[[Point], Point] | None = None) -> ResourceEstimate:
        block_of = block_of or (lambda shape: tuple(map(min, shape, BLOCK[self.axes])))
        voxels = sum(math.prod(shape) * count for shape, count in self.shapes.items())
        blocks = sum(count_blocks(shape, block_of(shape)) * count for shape, count in self.shapes.items())
        held = max(math.prod(block_of(shape)) for shape in self.shapes)
        mem_mb = BASE_MB + held * (BYTES_PER_VOXEL + BYTES_PER_CHANNEL * self.run.channels) // 2**20
        return ResourceEstimate(
            voxels / VOXELS_PER_MINUTE[rate] + len(self.items) * MINUTES_PER_ITEM, mem_mb, name, blocks
        )

    def _scales(self, channels: int) -> list[ResourceEstimate]:
        values = Counter[int]()
        blocks = Counter[int]()
        mem_mb = self._step("", "copy").mem_mb
        for shape, count in self.shapes.items():
            for level, scale in enumerate(coarser_scales(shape, self.run.geometry), start=1):
                values[level] += math.prod(scale.shape) * math.prod(scale.factors) * channels * count
                blocks[level] += count_blocks(scale.shape, BLOCK[self.axes]) * count
        return [
            ResourceEstimate(values[n] / VOXELS_PER_MINUTE["copy"], mem_mb, SCALE_PHASE.format(n), blocks[n])
            for n in blocks
        ]

    def _block(self, shape: Point) -> int:
        return math.prod(map(min, shape, BLOCK[self.axes]))

    def _readers(self, source: PlannedArray) -> int:
        """How many can share it without each decoding what the others do."""
        if source.decoded_whole or source.is_cleaned:
            return 1
        is_stacked = source.origin and source.origin.stacked
        return count_blocks(source.box.shape[: 1 if is_stacked else None], BLOCK[self.axes])
