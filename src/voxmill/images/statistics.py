"""What one labelled dataset holds. Its labels are checked here, and those for training are measured further."""

import itertools
import logging
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from voxmill.errors import UserError
from voxmill.files import write_json
from voxmill.images.context import ImageContext
from voxmill.images.label_checks import LabelChecks, LabelledImage
from voxmill.images.plan import PlannedItem
from voxmill.images.tune import apart_by_slab
from voxmill.pipeline.context import FORMAT, write_arrays
from voxmill.sampling.normalisation import IntensityRange, Normalisation, measure_frame
from voxmill.targets.labels import REAL_BACKGROUND, LabelStatistics
from voxmill.targets.partial_labels import profiles_of
from voxmill.targets.symmetry import Arrangement, are_directional
from voxmill.tasks import ImageTask
from voxmill.volumes.box import Box, halve_to_fit
from voxmill.volumes.geometry import fine_axes
from voxmill.volumes.tiling import blocks
from voxmill.volumes.volume import Volume

VOXELS_CHECKED = 2**21
VOXELS_IN_OVERVIEW = 2**20
FRAMES_MEASURED = 8
SIZES_KEPT = 64
log = logging.getLogger(__name__)


class BlockStatistics(NamedTuple):
    """What one block holds."""

    label_statistics: LabelStatistics
    profiles: list[np.ndarray]
    known_profiles: list[np.ndarray]
    fullest: tuple[int, Box]
    """The part with most labelled voxels, after their number."""
    intensities: Normalisation | None
    overview: np.ndarray | None
    """Every so many voxels of the mask, and then of each class."""


def statistics(context: ImageContext, result: Path) -> None:
    dataset = context.dataset
    task = context.run.settings.task
    counted = context.phases.each("count", context.blocks, lambda block: _count(context, *block))
    label_statistics = LabelStatistics.merge(block.label_statistics for block in counted)
    _check_dataset(context, label_statistics)
    _check_masks_are_apart(context)

    checks = LabelChecks(dataset, task, bool(label_statistics.foreground))
    measured = []
    for planned, own in itertools.groupby(zip(context.blocks, counted), key=lambda pair: pair[0][0]):
        by_box = {box: block for (_, box), block in own}
        image = _as_image(context, planned, by_box)
        if not context.run.is_former:
            checks.check(image)
        if dataset.split == "train":
            measured.append(_measure(task, image, by_box))
    checks.finish()

    found: dict[str, Any] = {"format": FORMAT, "labels": asdict(label_statistics)}
    if dataset.split == "train":
        intensities = Normalisation.merge(block.intensities for block in counted if block.intensities)
        found |= {
            "intensities": asdict(intensities),
            "ranges": [list(map(asdict, channels)) for own in measured for channels in own.ranges],
            "backgrounds": [own.background for own in measured if own.background],
            "arrangement": asdict(Arrangement.merge([own.arrangement for own in measured])),
            "directional": 2 * sum(own.is_directional for own in measured) > len(measured),
            "sizes": {name: [n for own in measured for n in own.sizes.get(name, [])] for name in task.class_names},
        }
    write_json(result, found)
    log.debug("Counted %s into %s.", context.job.dataset, context.job.shared)


def _count(context: ImageContext, planned: PlannedItem, box: Box) -> BlockStatistics:
    geometry = context.run.geometry
    item = context.open_labels(planned)
    labels, known = item.read_labels(box)
    parts = box.blocks(halve_to_fit(box.shape, VOXELS_CHECKED))
    filled = [(int(np.count_nonzero(labels[part.relative_to(box).index])), part) for part in parts]
    intensities = overview = None
    if context.dataset.split == "train":
        intensities = Normalisation.of(context.open(planned, "raw").read(box), geometry.ndim)
        steps = -(-np.array(planned.region.shape) // halve_to_fit(planned.region.shape, VOXELS_IN_OVERVIEW))
        sampled: tuple = (..., *(slice(-start % step, None, step) for start, step in zip(box.start, steps)))
        overview = np.concatenate([known[None][sampled], context.run.settings.task.members(item, box)[sampled]])
    return BlockStatistics(
        LabelStatistics.of(labels, known, fine_axes(geometry.spacing)),
        profiles_of(labels != 0),
        profiles_of(known),
        max(filled, key=lambda pair: pair[0]),
        intensities,
        overview,
    )


def _as_image(context: ImageContext, planned: PlannedItem, by_box: dict[Box, BlockStatistics]) -> LabelledImage:
    profiles, known_profiles = ([np.zeros(side, np.int64) for side in planned.region.shape] for _ in range(2))
    for box, block in by_box.items():
        for axis, span in enumerate(box.index[1:]):
            profiles[axis][span] += block.profiles[axis]
            known_profiles[axis][span] += block.known_profiles[axis]
    label_statistics = LabelStatistics.merge(block.label_statistics for block in by_box.values())
    _, part = max((block.fullest for block in by_box.values()), key=lambda pair: pair[0])
    item = context.open_labels(planned)
    raw = context.open(planned, "raw")
    return LabelledImage(planned, item, raw, label_statistics, profiles, known_profiles, part)


class _Measured(NamedTuple):
    """What the derived settings need of one training image."""

    ranges: list[list[IntensityRange]]
    """By channel, of the image or of some frames."""
    background: list[float] | None
    """Where in the range of each channel the background lies, if there is a real one."""
    arrangement: Arrangement
    is_directional: bool
    sizes: dict[str, list[int]]
    """Of some objects of each class."""


def _measure(task: ImageTask, image: LabelledImage, by_box: dict[Box, BlockStatistics]) -> _Measured:
    overview = _joined({box.start: block.overview for box, block in by_box.items() if block.overview is not None})
    sizes = {}
    for name, layer in task.truth(image.item, image.part).items() if task.finds_objects else ():
        objects = apart_by_slab(image.planned, image.part, layer)
        counts = np.sort(np.unique(objects[objects != 0], return_counts=True)[1])
        sizes[name] = counts[:: len(counts) // SIZES_KEPT + 1].tolist()
    arrangement = Arrangement.of(overview[1:], overview[0])
    is_directional = bool(image.raw.channel_shape) and are_directional(image.read_raw(image.part))
    return _Measured(list(_ranges(image)), _background_levels(image), arrangement, is_directional, sizes)


def _joined(by_corner: dict[tuple[int, ...], np.ndarray]) -> np.ndarray:
    """Join the blocks of a grid into one array. They have a channel axis before those that their corners count."""
    if () in by_corner:
        return by_corner[()]
    rows = itertools.groupby(sorted(by_corner), key=lambda corner: corner[0])
    joined = [_joined({corner[1:]: by_corner[corner] for corner in corners}) for _, corners in rows]
    return np.concatenate(joined, axis=-len(next(iter(by_corner))))


def _ranges(image: LabelledImage) -> Iterator[list[IntensityRange]]:
    if "t" not in image.raw.geometry.axes:
        yield image.ranges
        return
    for frame in np.unique(np.linspace(0, image.raw.shape[0] - 1, FRAMES_MEASURED).astype(int)).tolist():
        yield measure_frame(image.raw, frame)


def _background_levels(image: LabelledImage) -> list[float] | None:
    is_background = image.known & (image.labels == 0)
    if (
        image.label_statistics.open_background < REAL_BACKGROUND * image.label_statistics.voxels
        or not is_background.any()
    ):
        return None
    medians = np.median(image.read_raw(image.part)[:, is_background], axis=1).tolist()
    return [(median - own.low) / own.span if own.span else 0 for median, own in zip(medians, image.ranges)]


def _check_dataset(context: ImageContext, label_statistics: LabelStatistics) -> None:
    dataset = context.dataset
    labelled = dataset.labelled(label_statistics)
    if not label_statistics.voxels:
        raise UserError(
            f"no voxel inside its region and mask is annotated, in {labelled.files}. Check "
            "`mask`, `ignore` and `region`; if it is a held-back part, add a `split: validation` dataset.",
            key=f"datasets.{dataset.name}",
        )
    context.run.settings.task.check_labels(labelled)


def _check_masks_are_apart(context: ImageContext) -> None:
    """Planning saw that this test dataset shares raw with others, and that masks might part them."""

    def mask(dataset: str, item: int, box: Box) -> Volume:
        planned = context.run.datasets[dataset].items[item]
        return context.open_labels(planned).mask.crop(box.relative_to(planned.region))

    for shared in context.dataset.shared_parts:
        ours = mask(context.dataset.name, shared.item, shared.box)
        theirs = mask(shared.other_dataset, shared.other_item, shared.other_box)
        boxes = blocks(shared.box.shape, context.run.geometry.axes)
        if voxels := sum(np.count_nonzero(ours.read(box) & theirs.read(box)) for box in boxes):
            other = context.run.datasets[shared.other_dataset]
            files = context.items[shared.item].inputs["mask"], other.items[shared.other_item].inputs["mask"]
            raise UserError(
                f"{files[0]} shares {voxels:,} voxels with {files[1]}, the mask of "
                f"{other.section} (split: {other.split}), so its scores would flatter. Take them out of one mask.",
                key=f"datasets.{context.dataset.name}.mask",
            )


# The sum of a collection's images.


def sums(context: ImageContext, result: Path) -> None:
    raws = [context.open(item, "raw") for item in context.items]
    total = np.zeros(raws[0].channel_shape + raws[0].shape)
    block = halve_to_fit(
        raws[0].shape, context.run.settings.training.centring_mib * 2**20 * raws[0].box.size // total.nbytes
    )
    for raw in raws:
        for box in raw.box.blocks(block):
            total[box.index] += raw.read(box)
    write_arrays(result, {"total": total, "samples": len(raws)})
