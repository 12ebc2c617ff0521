"""Inference on images: building a model from its settings, and applying a saved one block by block."""

import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import NewType

import numpy as np
import torch
from torch import Tensor, nn

from voxmill.errors import UserError, format_shape
from voxmill.images.config import ImageModelConfig, PredictionConfig
from voxmill.images.context import PreparedImages
from voxmill.images.inputs import refuse_changed
from voxmill.images.model_details import ImageModelDetails, stored_task
from voxmill.images.plan import PlannedDataset, PlannedItem
from voxmill.images.results import Draft, EarlierResults, describe_prediction, fill_scales, find_up_to_date
from voxmill.io import store
from voxmill.models.binding import BoundModel
from voxmill.models.combined import AutoContext, Ensemble
from voxmill.models.receptive_field import predict_blocks
from voxmill.models.unet import WithFurtherInputs
from voxmill.pipeline.blockwise import Phases
from voxmill.pipeline.folders import ResultsFolder
from voxmill.sampling.centring import centred
from voxmill.sampling.normalisation import with_channels
from voxmill.tasks._base import ImageTask
from voxmill.training import timing
from voxmill.training.build import build_user_model
from voxmill.training.devices import BLOCKS_IN_FLIGHT, prediction_device
from voxmill.training.inference import BlockInference, Mirrors
from voxmill.training.precision import autocast_dtype
from voxmill.training.saved_model import SavedModel
from voxmill.volumes.box import Box, Point, along_axis, bounding_box, halve_to_fit, round_up
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.tiling import CHUNK, Clips
from voxmill.volumes.volume import Volume

# How many voxels are predicted at once by default, by the data's dimensions.
BLOCK_VOXELS = {2: 1024**2, 3: 128**3}
# A GPU takes that many voxels once for each so many GiB of its memory, since a small block is mostly context.
GIB_PER_BLOCK = 8
MOST_BLOCKS_AT_ONCE = 4
# A clip that reaches over the end of a block is predicted twice, so a block of a video has this many frames.
FRAMES_AT_ONCE = 16
VALUES_AT_ONCE = 2**27
# New intensities get a warning if this many voxels lie so many deviations off, or have so little of the contrast.
VOXELS_COMPARED = 2**20
MOST_DEVIATIONS = 10
LEAST_CONTRAST = 0.02

Inputs = NewType("Inputs", dict[str, Volume])
"""One image's arrays by name, as the model takes them."""

log = logging.getLogger(__name__)


def build_image_model(
    settings: ImageModelConfig,
    task: ImageTask,
    import_path: str | None,
    code: Path,
    geometry: Geometry,
    channels: Mapping[str, int],
    device: torch.device,
) -> BoundModel:
    """Build a built-in network, or the user's own that `import_path` names within the folder `code`.

    `channels` has the number of channels of raw and of each further array.
    """
    outputs = len(task.channel_names(geometry))
    further_channels = sum(channels[name] for name in settings.further_inputs)

    def built_in(raw_channels: int) -> nn.Module:
        built = settings.families[settings.kind].build(settings, geometry, raw_channels + further_channels, outputs)
        return WithFurtherInputs(built, further_channels, geometry.ndim) if further_channels else built

    if import_path is not None:
        offered = {"in_channels": channels["raw"], "out_channels": outputs, "ndim": geometry.ndim}
        network = build_user_model(settings, import_path, code, offered, device)
    elif settings.auto_context:
        network = AutoContext(built_in(channels["raw"]), built_in(channels["raw"] + outputs), task.activate)
    else:
        network = built_in(channels["raw"])
    return BoundModel(network.to(device), settings.inputs, settings.outputs, settings.output)


def activation(settings: ImageModelConfig, task: ImageTask) -> Callable[[Tensor], Tensor]:
    """Return the function that turns a model's output into a prediction."""
    return _unchanged if settings.activated else task.activate


def _unchanged(output: Tensor) -> Tensor:
    return output


def blocks_in_flight(device: str) -> int:
    """Return how many blocks are worked on at once. On the CPU, the network leaves no core to read and write with."""
    return BLOCKS_IN_FLIGHT if device != "cpu" and torch.cuda.is_available() else 1


class ImagePredictor:
    """A saved model, ready to be applied by any number of threads. With a `step`, it rounds to multiples of that."""

    def __init__(self, saved: SavedModel, device: torch.device, precision: str = "fp32", step: float = 0) -> None:
        settings = ImageModelConfig(**saved.model)
        task = stored_task(saved.task)
        details = ImageModelDetails.from_stored(saved.details)
        self.task = task
        self.details = details
        self.device = device
        self.mean = saved.means.get("raw")
        self.normalisation = details.normalisation
        self.geometry = details.geometry
        choices = [(False, True) if axis in details.mirrored_axes else (False,) for axis in self.geometry.axes]
        self.mirrors = Mirrors(list(itertools.product(*choices))[1:], task.unmirror)
        self.arrays = details.arrays
        self.channel_names = tuple(details.channel_names)
        self.receptive_field = replace(details.receptive_field, in_clips=task.finds_tracks(self.geometry))
        self.clips = Clips(self.receptive_field.covered[0]) if self.receptive_field.in_clips else None
        outputs = len(task.channel_names(self.geometry))
        self.channels = outputs * (self.clips.layers if self.clips else 1)
        inputs = {"raw": len(self.normalisation.mean)} | self.arrays
        models = [
            build_image_model(settings, task, saved.import_path, saved.code, self.geometry, inputs, device)
            for _ in range(len(saved.members) or 1)
        ]
        self.model = Ensemble(models, activation(settings, task)) if saved.members else models[0]
        self.model.model.load_state_dict(saved.weights)
        self.inference = BlockInference(
            self.model,
            _unchanged if saved.members else activation(settings, task),
            self.receptive_field.scale,
            self.normalisation.mean,
            self.normalisation.std,
            device,
            autocast_dtype(precision, device),
            step,
        )

    def open_inputs(self, prepared: PreparedImages, item: PlannedItem) -> Inputs:
        """Return a prepared item's arrays as the model takes them."""
        optional = [
            role for role in ("mask", *item.further) if role in item.inputs and role in self.model.binding.names
        ]
        return self.inputs({role: prepared.open(item, role) for role in ("raw", *optional)}, item.inputs["raw"])

    def inputs(self, volumes: dict[str, Volume], name: object = "raw") -> Inputs:
        """Return one image's arrays as the model takes them. All its blocks use these, and so its normalisation.

        Without a `mask`, everything counts as inside it. `name` is for messages.
        """
        shape = volumes["raw"].shape
        if self.mean is not None and self.mean.shape[-len(shape) :] != shape:
            raise UserError(
                f"{name} has {format_shape(shape)} voxels, and the model subtracts a mean image of "
                f"{format_shape(self.mean.shape[-len(shape) :])}. Give images of that size."
            )
        raw = centred(volumes["raw"], self.mean)
        if self.normalisation.scaling:
            raw = self.normalisation.scaling.apply(raw)
        else:
            self._compare_intensities(raw, name)
        everywhere = Volume.of(np.broadcast_to(True, raw.shape), raw.geometry)
        offered = {"mask": everywhere} | volumes | {"raw": raw}
        return Inputs({role: volume for role, volume in offered.items() if role in self.model.binding.names})

    def predict(self, volumes: Inputs, box: Box, block: list[int] | None, mirrors: bool) -> np.ndarray:
        """Return that box of an image's prediction. `mirrors` averages over those that the model was trained with."""
        receptive_field = self.receptive_field
        if mirrors and receptive_field.context is not None:
            context = np.add(receptive_field.context, self.task.mirror_reach())
            receptive_field = replace(receptive_field, context=tuple(context.tolist()))
        forward = partial(self._predict_clips if self.clips else self._predict_block, volumes, mirrors=mirrors)
        at_once = tuple(block or self._default_block(box.shape))
        prediction = np.empty((self.channels, *box.shape), np.float32)
        raw = volumes.get("raw")
        image = Box.of(raw.data.shape[-len(box.shape) :]).relative_to(raw.window) if raw else None
        for part, values in predict_blocks(forward, box, at_once, receptive_field, _note_shrinking, image):
            prediction[part.relative_to(box).index] = values
        return prediction

    def predict_within(
        self, mask: Volume, volumes: Inputs, box: Box, block: list[int] | None, mirrors: bool
    ) -> np.ndarray:
        """Do the same only inside a mask. Outside it, the prediction says that there is no object."""
        blank = np.resize(np.array(self.task.blank(self.geometry), np.float32), self.channels)
        blank = along_axis(blank, axis=0, ndim=1 + self.geometry.ndim)
        inside = mask.read(box)
        if not inside.any():
            return np.broadcast_to(blank, (self.channels, *box.shape))
        prediction = np.full((self.channels, *box.shape), blank)
        for tile in Box.of(box.shape).blocks(block or self._default_block(box.shape)):
            part = bounding_box(inside[tile.index]).shift(tile.start)
            if part.size:
                values = self.predict(volumes, part.shift(box.start), block, mirrors)
                np.copyto(prediction[part.index], values, where=inside[part.index])
        return prediction

    def _predict_block(self, volumes: dict[str, Volume], box: Box, kept: Box, mirrors: bool = False) -> np.ndarray:
        """Return the prediction in the box `kept`, from the input in `box`."""
        arrays = {name: self._read(name, volume, box) for name, volume in volumes.items()}
        output = box.grow([-side for side in self.receptive_field.margin])
        return self.inference.predict(arrays, kept.relative_to(output), self.mirrors if mirrors else None)

    def _predict_clips(self, volumes: dict[str, Volume], box: Box, kept: Box, mirrors: bool) -> np.ndarray:
        """Return a block of a video's prediction, with the channels of one layer of clips after those of the other."""
        assert self.clips
        margin = self.receptive_field.margin[0]
        layers = np.empty((self.clips.layers, self.channels // self.clips.layers, *kept.shape), np.float32)
        for layer, frames in self.clips.touching(range(kept.start[0], kept.stop[0])):
            clip = Box((frames.start - margin, *box.start[1:]), (frames.stop + margin, *box.stop[1:]))
            wanted = Box((frames.start, *kept.start[1:]), (frames.stop, *kept.stop[1:])) & kept
            layers[layer][wanted.relative_to(kept).index] = self._predict_block(volumes, clip, wanted, mirrors)
        return layers.reshape(self.channels, *kept.shape)

    def _default_block(self, shape: Point) -> Point:
        """Return a block of whole chunks, wider where the data are thin: a small one spends its time on its context."""
        chunk = CHUNK[self.geometry.axes]
        voxels = BLOCK_VOXELS[len(shape)]
        if self.device.type == "cuda":
            _, memory = torch.cuda.mem_get_info(self.device)
            voxels *= min(max(memory // (GIB_PER_BLOCK * 2**30), 1), MOST_BLOCKS_AT_ONCE)
        if not self.clips:
            return round_up(halve_to_fit(shape, voxels), chunk)
        plane = min(voxels // self.clips.length, VALUES_AT_ONCE // (FRAMES_AT_ONCE * self.channels))
        return round_up((min(FRAMES_AT_ONCE, shape[0]), *halve_to_fit(shape[1:], plane)), chunk)

    def _compare_intensities(self, raw: Volume, name: object) -> None:
        """Warn of values on another scale, which a model that normalises all images alike cannot make up for."""
        middle = raw.box.centre(halve_to_fit(raw.shape, VOXELS_COMPARED))
        values = self.normalisation.apply(raw.read(middle), len(raw.shape))
        deviations = np.abs(values.mean())
        contrast = max(channel.std() for channel in values)
        question = "Is it on another scale? This model normalises all images alike."
        if deviations > MOST_DEVIATIONS:
            log.warning(
                "%s is %.0f standard deviations from the intensities of training. %s", name, deviations, question
            )
        elif 0 < contrast < LEAST_CONTRAST:
            log.warning("%s has %.1g of the contrast of training. %s", name, contrast, question)

    def _read(self, name: str, volume: Volume, box: Box) -> np.ndarray:
        if name == "mask":
            return volume.read(box)
        return with_channels(volume.read_with_context(box), self.geometry.ndim)


def _note_shrinking(block: Point) -> None:
    log.warning("the device ran out of memory, so blocks are now %s voxels", format_shape(block))


def predict_dataset(
    model: SavedModel,
    prepared: PreparedImages,
    dataset: PlannedDataset,
    output: ResultsFolder,
    phases: Phases,
    settings: PredictionConfig,
    keys: Mapping[str, str],
    device: str = "auto",
    threads: int | None = None,
    step: float = 0,
    suffices: Sequence[EarlierResults] = (),
) -> list[Path]:
    """Write a model's prediction of each item into `phases.draft`, which is to become `output.predictions(name)`.

    The timing goes to `output` at once. `device` is as `training.device` names one, and `step` is what the values are
    rounded to. An item is left out if `output` has its prediction with the key that `keys` has for it, or if it has a
    result that `suffices` in place of that.

    Returns:
        The places in `output` of the predictions that were left out.
    """
    paths = {item.name: [output.result(dataset.name, item.name, "prediction")] for item in dataset.items}
    up_to_date = find_up_to_date(
        phases, EarlierResults(output.delivery("predict", dataset.name), paths, keys), *suffices
    )
    items = {item.name: item for item in dataset.items if item.name not in up_to_date}

    def draft_of(item: PlannedItem) -> Draft:
        return Draft(
            phases, Path(item.name, "prediction"), item.region.shape, item.geometry, settings.zarr_format, step
        )

    @cache
    def get_predictor() -> ImagePredictor:
        """Claim a device only now, so that a job which finds all blocks done claims none."""
        claimed = claims.enter_context(prediction_device(device, threads))
        return ImagePredictor(model, claimed, settings.precision, step)

    @lru_cache(maxsize=2)
    def get_inputs(name: str) -> tuple[Inputs, Volume | None]:
        """Measure an item's intensities once, since its blocks follow one another."""
        return get_predictor().open_inputs(prepared, items[name]), prepared.open_mask(dataset, items[name])

    def predict_block(block: tuple[PlannedItem, Box]) -> tuple[timing.Lap, timing.Timing]:
        item, box = block
        predictor = get_predictor()
        inputs, mask = get_inputs(item.name)
        predict = partial(predictor.predict_within, mask) if mask else predictor.predict
        values = predict(inputs, box, settings.block, settings.mirrors)
        draft_of(item).write(
            box, values, lambda path: describe_prediction(path, predictor.task, predictor.clips, item.geometry)
        )
        return predictor.inference.usage.lap(), timing.peak_memory(predictor.device)

    blocks = [(item, box) for item, box in prepared.blocks(dataset) if item.name in items]
    is_masked = any(item.masked_share < 1 for item in dataset.items)
    with ExitStack() as claims:
        usages = list(phases.each("predict", blocks, predict_block, blocks_in_flight(device), interleaved=is_masked))
    fill_scales(phases, list(map(draft_of, items.values())))
    refuse_changed(phases, [array for item in items.values() for array in item.inputs.values() if array.is_in_place])
    for item in dataset.items:
        draft_of(item).require_groups()
        if item.name in items:
            store.set_facts(draft_of(item).path, key=keys[item.name])
    if usages:
        _record_timing(
            output, dataset.name, usages, sum(round(item.region.size * item.masked_share) for item in items.values())
        )
    return [paths[name][0] for name in up_to_date]


def _record_timing(
    output: ResultsFolder, dataset: str, usages: list[tuple[timing.Lap, timing.Timing]], voxels: int
) -> None:
    laps, memories = zip(*usages)
    seconds, passes, idle = map(sum, zip(*laps))
    if passes:
        peaks = {name: max(memory.get(name, 0) for memory in memories) for name in memories[0]}
        timing.record_prediction_timing(output, dataset, timing.timing(seconds, passes, voxels, "voxels", idle) | peaks)
