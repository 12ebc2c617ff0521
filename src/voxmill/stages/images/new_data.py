"""New data on a trained model's grid, with messages in the words of the command line."""

import logging
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from voxmill.config.images.datasets import ImageDataset
from voxmill.errors import UserError, error_prefix, format_shape
from voxmill.planning.identity import HashCache
from voxmill.planning.images.grid import Grid, plan_item
from voxmill.planning.images.inputs import InspectedItem, inspect_dataset
from voxmill.planning.images.limits import check_clips
from voxmill.planning.images.placement import NO_VOXEL_SIZE
from voxmill.planning.images.plan import PlannedItem
from voxmill.stages.images.predictor import ImagePredictor

NAME = "INPUT"
log = logging.getLogger(__name__)


def plan_new_data(predictor: ImagePredictor, dataset: ImageDataset) -> list[tuple[InspectedItem, PlannedItem]]:
    """Each item as its results are to be written, and as the model is to see it."""
    try:
        return _plan(predictor, dataset)
    except UserError as error:
        raise UserError(_in_flags(str(error))) from None


def _plan(predictor: ImagePredictor, dataset: ImageDataset) -> list[tuple[InspectedItem, PlannedItem]]:
    geometry = predictor.geometry
    for name in predictor.arrays.keys() ^ dataset.arrays.keys():
        takes = name in predictor.arrays
        raise UserError(
            f'the model takes "{name}". Give --array {name} FILE.' if takes else f'the model takes no "{name}".'
        )
    calibrated = bool(geometry.unit) or set(geometry.voxel_size) != {1}
    grid = Grid(geometry, len(predictor.normalisation.mean), calibrated, "the model")
    found, notes = inspect_dataset(NAME, dataset, Path(), HashCache(None), geometry.axes)
    notes = [note for note in notes if NO_VOXEL_SIZE not in note]
    items = []
    for item in found:
        comparable, note = _comparable(item, grid, told=bool(dataset.voxel_size))
        planned = plan_item(NAME, dataset, comparable, grid)
        for name, channels in predictor.arrays.items():
            if (given := planned.inputs[name].layout.channels) != channels:
                raise UserError(f"--array {name}: it has {given} channels, and the model takes {channels}.")
        if planned.is_resampled:
            note = f"Its voxels of {format_shape(item.geometry.voxel_size)} {item.geometry.unit or '(no unit)'} are resampled "
            note += f"to the model's {grid}, and the results back."
        if predictor.mean is not None and (shape := predictor.mean.shape[-geometry.ndim :]) != planned.region.shape:
            raise UserError(
                f"{planned.inputs['raw']} has {format_shape(planned.region.shape)} voxels, and the model subtracts a mean image "
                f"of {format_shape(shape)}. Give images of that size."
            )
        if predictor.clips:
            with error_prefix(planned.inputs["raw"]):
                check_clips(planned.region.shape, predictor.clips.length)
        items.append((item if item.calibrated else comparable, planned))
        notes += filter(None, [note])
    for line in dict.fromkeys(notes):
        log.info("%s", _in_flags(line))
    return items


def _comparable(item: InspectedItem, grid: Grid, told: bool) -> tuple[InspectedItem, str | None]:
    """The item with a voxel size that can be set against the model's, and what was assumed for that."""
    own, model = item.geometry, grid.geometry
    if own.axes != model.axes:
        return item, None
    if not item.calibrated or not grid.calibrated:
        assumed = replace(
            item, geometry=replace(own, voxel_size=model.voxel_size, unit=model.unit), calibrated=grid.calibrated
        )
        if item.calibrated:
            return assumed, "The model was trained without a voxel size, so nothing is resampled."
        return assumed, f"No voxel size was found, so it is taken to be the model's {grid}." * grid.calibrated
    if own.unit and not model.unit and not told and not np.allclose(own.voxel_size, model.voxel_size):
        raise UserError(
            f"its voxel size is {format_shape(own.voxel_size)} {own.unit}, and the model's is {grid}. "
            "Give --voxel-size in the unit that the model was trained with."
        )
    return (item if own.unit and model.unit else replace(item, geometry=replace(own, unit=model.unit))), None


def _in_flags(message: str) -> str:
    """
    >>> _in_flags("datasets.INPUT.raw: a.tif: Give `axes: zyx`, or `voxel_size` and `unit`.")
    'a.tif: Give --axes zyx, or --voxel-size and --unit.'
    """
    message = re.sub(rf"^(datasets\.)?{NAME}(\.raw)?: ", "", message).replace(f"datasets.{NAME}.", "--")
    message = re.sub(r"`(axes|voxel_size|unit):?( \w+)?`", r"--\1\2", message)
    return message.replace("--voxel_size", "--voxel-size").replace("--arrays.", "--array ")
