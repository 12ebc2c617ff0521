"""A trained model, ready to be applied."""

import itertools
import logging
import threading
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NewType

import numpy as np
import torch

from voxmill.errors import UserError, format_shape
from voxmill.images.config import ImageModelConfig
from voxmill.images.context import ImageContext
from voxmill.images.families import activation, build_image_model
from voxmill.images.plan import PlannedItem
from voxmill.images.results import Draft, describe_prediction, fill_scales
from voxmill.models.binding import evaluating
from voxmill.models.receptive_field import ReceptiveField, TooLarge, on_data_grid, predict_blocks
from voxmill.pipeline.folders import RunFolder
from voxmill.sampling.centring import centred
from voxmill.sampling.normalisation import Normalisation, with_channels
from voxmill.tasks import ImageTask, task_class
from voxmill.training import timing
from voxmill.training.devices import (
    BLOCKS_IN_FLIGHT,
    AsyncHostCopy,
    autocast,
    autocast_dtype,
    prediction_device,
    record_timing,
    to_device,
)
from voxmill.training.saved_model import load_model, load_planned_model, saved_means
from voxmill.training.timing import Usage
from voxmill.volumes.box import Box, Point, halve_to_fit, round_up
from voxmill.volumes.flip_transpose import FlipTranspose
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.tiling import CHUNK, Clips
from voxmill.volumes.volume import Volume

BLOCK_VOXELS = {2: 1024**2, 3: 128**3}
# A clip that reaches over the end of a block is predicted twice.
FRAMES_AT_ONCE = 16
VALUES_AT_ONCE = 2**27
VOXELS_COMPARED = 2**20
STRANGE = 10
FAINT = 0.02
Inputs = NewType("Inputs", dict[str, Volume])
log = logging.getLogger(__name__)


def blocks_in_flight(device: str) -> int:
    """For a device as a config names it. On the CPU, the network leaves no core to read and write with."""
    return BLOCKS_IN_FLIGHT if device != "cpu" and torch.cuda.is_available() else 1


class ImagePredictor:
    """It needs nothing but a `model.pt` and, for the user's own model, the code beside it.

    Threads may share it, and then take turns at the network.
    """

    def __init__(
        self, file: Path, device: torch.device, saved: dict[str, Any] | None = None, precision: str = "fp32"
    ) -> None:
        saved = saved or load_model(file)
        model = ImageModelConfig(**saved["model"])
        task = task_class(saved["task"]["kind"]).model_validate(saved["task"])
        assert isinstance(task, ImageTask)
        self.task = task
        self.mean = saved_means(saved).get("raw")
        self.normalisation = Normalisation.from_stored(saved["normalisation"])
        self.geometry = Geometry(**saved["geometry"])
        self.mirrored_axes = saved.get("mirrored_axes", list(self.geometry.axes))
        self.device = device
        self.arrays = saved["arrays"]
        self.activate = activation(model, self.task)
        self.receptive_field = ReceptiveField(
            **saved["footprint"] | {"in_clips": self.task.finds_tracks(self.geometry)}
        )
        self.clips = Clips(self.receptive_field.covered[0]) if self.receptive_field.in_clips else None
        outputs = len(self.task.channel_names(self.geometry))
        self.channels = outputs * (self.clips.layers if self.clips else 1)
        code = RunFolder(file.parent).code
        inputs = {"raw": len(self.normalisation.mean)} | self.arrays
        self.network = build_image_model(model, saved["import"], code, self.geometry, inputs, outputs, device)
        self.network.model.load_state_dict(saved["model_state_dict"])
        self.network.model.eval()
        self.precision = autocast_dtype(precision, device)
        self.turn = threading.Lock()
        self.usage = Usage()

    def inputs(self, volumes: dict[str, Volume], name: object = "raw") -> Inputs:
        """Return one image's arrays as the network takes them. All its blocks share these, and so its normalisation.

        Without a `mask`, everything counts as inside it. `name` is for messages.
        """
        raw = centred(volumes["raw"], self.mean)
        if self.normalisation.scaling:
            raw = self.normalisation.scaling.apply(raw)
        else:
            self._compare_intensities(raw, name)
        everywhere = Volume.of(np.broadcast_to(True, raw.shape), raw.geometry)
        offered = {"mask": everywhere} | volumes | {"raw": raw}
        return Inputs({role: volume for role, volume in offered.items() if role in self.network.binding.names})

    def predict(self, volumes: Inputs, box: Box, block: list[int] | None, mirrors: bool) -> np.ndarray:
        """Return that box of an image's prediction. `mirrors` averages over those that the model was trained with."""
        receptive_field = self.receptive_field
        if mirrors and receptive_field.context is not None:
            receptive_field = replace(
                receptive_field, context=tuple(np.add(receptive_field.context, self.task.mirror_reach()).tolist())
            )
        forward = partial(self._in_clips if self.clips else self, volumes, mirrors=mirrors)
        at_once = tuple(block or self._default_block(box.shape))
        prediction = np.empty((self.channels, *box.shape), "f4")
        for part, values in predict_blocks(forward, box, at_once, receptive_field, on_shrinking=_note_shrinking):
            prediction[part.relative_to(box).index] = values
        return prediction

    def __call__(self, volumes: dict[str, Volume], box: Box, mirrors: bool = False) -> np.ndarray:
        arrays = {name: self._read(name, volume, box) for name, volume in volumes.items()}
        ndim = self.geometry.ndim
        total = self._forward(arrays)
        if not mirrors:
            return total
        count = np.ones_like(total)
        choices = [(False, True) if axis in self.mirrored_axes else (False,) for axis in self.geometry.axes]
        for mirrored in list(itertools.product(*choices))[1:]:
            turn = FlipTranspose(tuple(range(ndim)), mirrored)
            seen = turn.apply(self._forward({name: turn.apply(array) for name, array in arrays.items()}))
            values = self.task.unmirror(seen, mirrored)
            total = total + np.nan_to_num(values)
            count = count + ~np.isnan(values)
        return total / count

    def _in_clips(self, volumes: dict[str, Volume], box: Box, mirrors: bool) -> np.ndarray:
        """The channels of each layer of clips."""
        assert self.clips
        margin = self.receptive_field.margin
        output = box.grow([-side for side in margin])
        layers = np.empty((self.clips.layers, self.channels // self.clips.layers, *output.shape), np.float32)
        for layer, frames in self.clips.touching(range(output.start[0], output.stop[0])):
            clip = Box((frames.start, *output.start[1:]), (frames.stop, *output.stop[1:]))
            values = self(volumes, clip.grow(margin), mirrors)
            layers[layer][(clip & output).relative_to(output).index] = values[(clip & output).relative_to(clip).index]
        return layers.reshape(self.channels, *output.shape)

    def _default_block(self, shape: Point) -> Point:
        """Of whole chunks, and wider where the data are thin: a small block spends its time on its context."""
        chunk = CHUNK[self.geometry.axes]
        voxels = BLOCK_VOXELS[len(shape)]
        if not self.clips:
            return round_up(halve_to_fit(shape, voxels), chunk)
        plane = min(voxels // self.clips.length, VALUES_AT_ONCE // (FRAMES_AT_ONCE * self.channels))
        return round_up((min(FRAMES_AT_ONCE, shape[0]), *halve_to_fit(shape[1:], plane)), chunk)

    def _forward(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device.index or 0)  # Each thread has its own choice.
        try:
            with self.turn, self.usage.busy(), evaluating(self.network.model):
                tensors = to_device({name: a[None].copy() for name, a in arrays.items()}, self.device)
                with autocast(self.device, self.precision):
                    output = self.network(tensors)["output"]
                returning = AsyncHostCopy(
                    self.activate(on_data_grid(output.float(), self.receptive_field.scale))[0].float()
                )
                return returning.wait().numpy()
        except (torch.OutOfMemoryError, UserError) as error:
            if not isinstance(error.__cause__ or error, torch.OutOfMemoryError):
                raise
        # Out here, the failed pass no longer holds its memory.
        torch.cuda.empty_cache()
        raise TooLarge

    def _compare_intensities(self, raw: Volume, name: object) -> None:
        """Warn of values on another scale, which a model that normalises all images alike cannot make up for."""
        middle = raw.box.centre(halve_to_fit(raw.shape, VOXELS_COMPARED))
        values = self.normalisation.apply(raw.read(middle), len(raw.shape))
        question = "Is it on another scale? This model normalises all images alike."
        if (far := np.abs(values.mean())) > STRANGE:
            log.warning("%s is %.0f standard deviations from the intensities of training. %s", name, far, question)
        elif 0 < (contrast := max(channel.std() for channel in values)) < FAINT:
            log.warning("%s has %.1g of the contrast of training. %s", name, contrast, question)

    def _read(self, name: str, volume: Volume, box: Box) -> np.ndarray:
        if name == "mask":
            return volume.read(box)
        values = volume.read_with_context(box)
        ndim = self.geometry.ndim
        return self.normalisation.apply(values, ndim) if name == "raw" else with_channels(values, ndim)


def _note_shrinking(block: Point) -> None:
    log.warning("the device ran out of memory, so blocks are now %s voxels", format_shape(block))


# A run's best weights, applied to one dataset block by block.


def predict(context: ImageContext) -> list[Path]:
    settings = context.run.settings.prediction
    folder = context.folder
    phases = context.phases
    items = {item.name: item for item in context.items}
    drafts = {
        item.name: Draft(phases, Path(item.name, "prediction"), item.region.shape, item.geometry, settings.zarr_format)
        for item in context.items
    }

    @cache
    def loaded() -> ImagePredictor:
        """A job that finds all blocks done claims no device."""
        device = held.enter_context(prediction_device(context))
        return ImagePredictor(
            folder.model_file, device, load_planned_model(folder.model_file, context.run), settings.precision
        )

    @lru_cache(maxsize=2)
    def inputs(item_name: str) -> Inputs:
        """The blocks of an item follow one another, so its intensities are measured once."""
        item = items[item_name]
        volumes = {name: context.open(item, name) for name in context.run.predicts_from if name in item.inputs}
        return loaded().inputs(volumes, item.inputs["raw"])

    def apply(block: tuple[PlannedItem, Box]) -> tuple[timing.Lap, timing.Timing]:
        item, box = block
        predictor = loaded()
        values = predictor.predict(inputs(item.name), box, settings.block, settings.mirrors)
        drafts[item.name].write(box, values, lambda path: describe_prediction(path, predictor.task, predictor.clips))
        return predictor.usage.lap(), timing.peak_memory(predictor.device)

    with ExitStack() as held:
        laps, memory = zip(
            *phases.each("predict", context.blocks, apply, blocks_in_flight(context.run.settings.training.device))
        )
    seconds, passes, idle = map(sum, zip(*laps))
    fill_scales(phases, list(drafts.values()))
    voxels = sum(item.region.size for item in context.items)
    peaks = {name: max(own.get(name, 0) for own in memory) for name in memory[0]}
    record_timing(context, timing.timing(seconds, passes, voxels, "voxels", idle) | peaks)
    context.deliver({phases.draft: folder.predictions(context.job.dataset)})
    return [folder.result(context.job.dataset, item.name, "prediction") for item in context.items]
