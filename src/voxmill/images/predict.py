"""Inference on images: building a model from its settings, and applying a saved one block by block."""

import itertools
import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NewType

import numpy as np
import torch
from torch import Tensor

from voxmill.errors import format_shape
from voxmill.images.config import ImageModelConfig, PredictionConfig
from voxmill.images.context import PreparedImages
from voxmill.images.plan import PlannedDataset, PlannedItem
from voxmill.images.results import Draft, describe_prediction, fill_scales
from voxmill.models.binding import BoundModel
from voxmill.models.receptive_field import ReceptiveField, predict_blocks
from voxmill.models.unet import WithFurtherInputs
from voxmill.pipeline.blockwise import Phases
from voxmill.pipeline.folders import ResultsFolder
from voxmill.sampling.centring import centred
from voxmill.sampling.normalisation import Normalisation, with_channels
from voxmill.tasks import task_class
from voxmill.tasks._base import ImageTask
from voxmill.training import timing
from voxmill.training.build import build_user_model
from voxmill.training.devices import BLOCKS_IN_FLIGHT, prediction_device
from voxmill.training.inference import BlockInference, Mirrors
from voxmill.training.precision import autocast_dtype
from voxmill.training.saved_model import SavedModel
from voxmill.volumes.box import Box, Point, halve_to_fit, round_up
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


@dataclass(frozen=True)
class ImageModelDetails:
    """What `model.pt` holds of a model for images, besides its weights and settings."""

    arrays: dict[str, int]
    """The number of channels of each further array that it takes."""
    receptive_field: ReceptiveField
    geometry: Geometry
    normalisation: Normalisation
    mirrored_axes: list[str]
    """The axes that it has seen mirrored in training."""
    channel_names: list[str]
    """The name of each channel of raw, which is empty if the training data did not name it."""

    def to_stored(self) -> dict[str, Any]:
        """Return the details as plain values."""
        stored = asdict(self)
        stored["footprint"] = stored.pop("receptive_field")
        return stored

    @staticmethod
    def from_stored(stored: dict[str, Any]) -> "ImageModelDetails":
        """Return the details of a saved model. One of format 1 had all axes mirrored, and no channel named."""
        geometry = Geometry(**stored["geometry"])
        return ImageModelDetails(
            stored["arrays"],
            ReceptiveField(**stored["footprint"]),
            geometry,
            Normalisation.from_stored(stored["normalisation"]),
            stored.get("mirrored_axes", list(geometry.axes)),
            stored.get("channel_names", [""] * len(stored["normalisation"]["mean"])),
        )


def build_image_model(
    settings: ImageModelConfig,
    import_path: str | None,
    code: Path,
    geometry: Geometry,
    channels: Mapping[str, int],
    outputs: int,
    device: torch.device,
) -> BoundModel:
    """Build a built-in network, or the user's own that `import_path` names within the folder `code`.

    `channels` has the number of channels of raw and of each further array, and `outputs` is that of the prediction.
    """
    further_channels = sum(channels[name] for name in settings.further_inputs)
    if import_path is None:
        network = settings.families[settings.kind].build(
            settings, geometry, channels["raw"] + further_channels, outputs
        )
    else:
        offered = {"in_channels": channels["raw"], "out_channels": outputs, "ndim": geometry.ndim}
        network = build_user_model(settings, import_path, code, offered, device)
    if further_channels:
        network = WithFurtherInputs(network, further_channels, geometry.ndim)
    return BoundModel(network.to(device), settings.inputs, settings.outputs, settings.output)


def activation(settings: ImageModelConfig, task: ImageTask) -> Callable[[Tensor], Tensor]:
    """Return the function that turns a model's output into a prediction."""
    return (lambda output: output) if settings.activated else task.activate


def blocks_in_flight(device: str) -> int:
    """Return how many blocks are worked on at once. On the CPU, the network leaves no core to read and write with."""
    return BLOCKS_IN_FLIGHT if device != "cpu" and torch.cuda.is_available() else 1


class ImagePredictor:
    """A saved model, ready to be applied. Threads may use it together."""

    def __init__(
        self, saved: SavedModel, device: torch.device, precision: str = "fp32", dtype: str = "float32"
    ) -> None:
        settings = ImageModelConfig(**saved.model)
        task = task_class(saved.task["kind"]).model_validate(saved.task)
        assert isinstance(task, ImageTask)
        details = ImageModelDetails.from_stored(saved.details)
        self.task = task
        self.device = device
        self.dtype = dtype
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
        self.model = build_image_model(settings, saved.import_path, saved.code, self.geometry, inputs, outputs, device)
        self.model.model.load_state_dict(saved.weights)
        self.inference = BlockInference(
            self.model,
            activation(settings, task),
            self.receptive_field.scale,
            self.normalisation.mean,
            self.normalisation.std,
            device,
            autocast_dtype(precision, device),
            {"float32": torch.float32, "float16": torch.float16}[dtype],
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
        prediction = np.empty((self.channels, *box.shape), self.dtype)
        for part, values in predict_blocks(forward, box, at_once, receptive_field, on_shrinking=_note_shrinking):
            prediction[part.relative_to(box).index] = values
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
        layers = np.empty((self.clips.layers, self.channels // self.clips.layers, *kept.shape), self.dtype)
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
    device: str = "auto",
    threads: int | None = None,
) -> None:
    """Write a model's prediction of each item into `phases.draft`, which is to become `output.predictions(name)`.

    The timing goes to `output` at once. `device` is as `training.device` names one.
    """
    items = {item.name: item for item in dataset.items}
    drafts = {
        name: Draft(phases, Path(name, "prediction"), item.region.shape, item.geometry, settings.zarr_format)
        for name, item in items.items()
    }

    @cache
    def get_predictor() -> ImagePredictor:
        """Claim a device only now, so that a job which finds all blocks done claims none."""
        claimed = claims.enter_context(prediction_device(device, threads))
        return ImagePredictor(model, claimed, settings.precision, settings.dtype)

    @lru_cache(maxsize=2)
    def get_inputs(item_name: str) -> Inputs:
        """Measure an item's intensities once, since its blocks follow one another."""
        return get_predictor().open_inputs(prepared, items[item_name])

    def predict_block(block: tuple[PlannedItem, Box]) -> tuple[timing.Lap, timing.Timing]:
        item, box = block
        predictor = get_predictor()
        values = predictor.predict(get_inputs(item.name), box, settings.block, settings.mirrors)
        drafts[item.name].write(box, values, lambda path: describe_prediction(path, predictor.task, predictor.clips))
        return predictor.inference.usage.lap(), timing.peak_memory(predictor.device)

    with ExitStack() as claims:
        laps, memories = zip(*phases.each("predict", prepared.blocks(dataset), predict_block, blocks_in_flight(device)))
    fill_scales(phases, list(drafts.values()))
    seconds, passes, idle = map(sum, zip(*laps))
    voxels = sum(item.region.size for item in dataset.items)
    peaks = {name: max(memory.get(name, 0) for memory in memories) for name in memories[0]}
    timing.record_prediction_timing(
        output, dataset.name, timing.timing(seconds, passes, voxels, "voxels", idle) | peaks
    )
