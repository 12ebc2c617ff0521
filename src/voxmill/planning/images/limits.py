"""What would not fit in memory is refused before any job starts."""

import math

from voxmill.config.images.experiment import ImageExperiment
from voxmill.errors import UserError, by
from voxmill.planning.images.plan import PlannedDataset
from voxmill.volumes.box import Box, Point
from voxmill.volumes.geometry import Geometry

LARGEST_WARP, LARGEST_SCORED = 2**26, 2**29


def decoded_at_once(shape: Point, clip: int | None) -> int:
    return min(shape[0], clip or shape[0]) * math.prod(shape[1:])


def check_sizes(settings: ImageExperiment, datasets: dict[str, PlannedDataset], geometry: Geometry) -> None:
    """The settings have their derived values."""
    task, patch = settings.task, settings.training.patch
    largest, clip = task.largest_decodable(), patch[0] if patch and task.finds_tracks(geometry) else None
    for dataset in (dataset for dataset in datasets.values() if dataset.split != "train"):
        way_out = "Give a smaller dataset of this split, with a `region`."
        if (size := max(decoded_at_once(item.region.shape, clip) for item in dataset.items)) > largest:
            raise UserError(
                f"datasets.{dataset.name}: it has {size:,} voxels{' in a clip' * bool(clip)}, and this task segments "
                f"at most {largest:,} at once. {way_out}"
            )
        if dataset.split != "predict" and (size := max(item.region.size for item in dataset.items)) > LARGEST_SCORED:
            raise UserError(
                f"datasets.{dataset.name}: it has {size:,} voxels, and {LARGEST_SCORED:,} can be scored. {way_out}"
            )
    extent = Box.of(settings.training.patch or ()).grow(settings.task.context(geometry))
    if settings.training.augment.warps and extent.size > LARGEST_WARP:
        raise UserError(
            f"training.augment: with the task's context, each patch would warp {by(extent.shape)} voxels, and the "
            f"limit is {LARGEST_WARP:,}. Give a smaller patch, or a task with shorter lengths, or do not warp."
        )
