"""What would not fit in memory is refused before any job starts."""

import math

from voxmill.config.images.experiment import ImageExperiment
from voxmill.errors import UserError, error_prefix, format_shape
from voxmill.planning.images.plan import PlannedDataset
from voxmill.tasks import ImageTask
from voxmill.volumes.blocks import CHUNK
from voxmill.volumes.box import Box, Point
from voxmill.volumes.geometry import Geometry

LARGEST_WARP, LARGEST_CLIP, LARGEST_PLANES = 2**26, 2**26, 2**28
# How many times what the task decodes at once by itself a block may be.
LARGEST_BLOCK = 16
SMALLEST_BLOCK = 64
LARGEST_NIFTI = 2**31


def check_clips(shape: Point, frames: int) -> None:
    """Tracking cannot cut a frame."""
    if (size := min(shape[0], frames) * math.prod(shape[1:])) > LARGEST_CLIP:
        raise UserError(f"it has {size:,} voxels in a clip, and tracking takes {LARGEST_CLIP:,}. Give a part of it.")


def check_sizes(settings: ImageExperiment, datasets: dict[str, PlannedDataset], geometry: Geometry) -> None:
    """The settings have their derived values."""
    task, patch, prediction = settings.task, settings.training.patch, settings.prediction
    for dataset in (dataset for dataset in datasets.values() if dataset.split != "train"):
        for shape in {item.region.shape for item in dataset.items}:
            with error_prefix(f"datasets.{dataset.name}"):
                if patch and task.finds_tracks(geometry):
                    check_clips(shape, patch[0])
                for kind in prediction.export or ():
                    check_export(kind, shape, geometry)
    with error_prefix("prediction.segment_block"):
        check_segment_block(prediction.segment_block, task, geometry)
    extent = Box.of(settings.training.patch or ()).grow(settings.task.context(geometry))
    if settings.training.augment.warps and extent.size > LARGEST_WARP:
        raise UserError(
            f"training.augment: with the task's context, each patch would warp {format_shape(extent.shape)} voxels, and the "
            f"limit is {LARGEST_WARP:,}. Give a smaller patch, or a task with shorter lengths, or do not warp."
        )


def check_export(kind: str, shape: Point, geometry: Geometry) -> None:
    """A TIFF is written plane by plane, from whole chunks, and a NIfTI at once."""
    if kind == "tiff" and math.prod(map(min, shape, (*CHUNK[geometry.axes][:-2], *shape[-2:]))) > LARGEST_PLANES:
        raise UserError(f"its {format_shape(shape)} voxels are too many for a TIFF. Use Zarr or HDF5.")
    if kind == "nifti" and math.prod(shape) > LARGEST_NIFTI:
        raise UserError(
            f"its {format_shape(shape)} voxels are more than the {LARGEST_NIFTI:,} of a NIfTI. Use Zarr or HDF5."
        )


def check_segment_block(block: list[int] | None, task: ImageTask, geometry: Geometry) -> None:
    if block and task.finds_tracks(geometry):
        raise UserError("tracks are found clip by clip, in whole frames. Remove this.")
    if block and len(block) != geometry.ndim:
        raise UserError(f"give one number each for {', '.join(geometry.axes)}.")
    most = LARGEST_BLOCK * task.decoded_at_once()
    if block and not SMALLEST_BLOCK <= math.prod(block) <= most:
        raise UserError(f"{format_shape(block)} is {math.prod(block):,} voxels. Give {SMALLEST_BLOCK} to {most:,}.")
