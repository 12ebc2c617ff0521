"""What would not fit in memory is refused before any job starts."""

from voxmill.config.schema import Experiment
from voxmill.errors import UserError, by
from voxmill.planning.plan import PlannedDataset
from voxmill.volumes.box import Box
from voxmill.volumes.geometry import Geometry

LARGEST_WARP = 2**26


def check_sizes(settings: Experiment, datasets: dict[str, PlannedDataset], geometry: Geometry) -> None:
    """The settings have their derived values."""
    largest = settings.task.largest_decodable()
    for dataset in datasets.values():
        if dataset.split != "train" and (size := max(item.region.size for item in dataset.items)) > largest:
            raise UserError(
                f"datasets.{dataset.name}: it has {size:,} voxels, and this task segments at most {largest:,} "
                "at once. Give a smaller dataset of this split, with a `region`."
            )
    extent = Box.of(settings.training.patch or ()).grow(settings.task.context(geometry))
    if settings.training.augment.warps and extent.size > LARGEST_WARP:
        raise UserError(
            f"training.augment: with the task's context, each patch would warp {by(extent.shape)} voxels, and the "
            f"limit is {LARGEST_WARP:,}. Give a smaller patch, or a task with shorter lengths, or do not warp."
        )
