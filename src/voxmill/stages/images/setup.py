"""What images bring to training."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from voxmill.errors import error_prefix
from voxmill.models.binding import Binding
from voxmill.models.cautions import check_activations
from voxmill.models.resnet import ResNet
from voxmill.planning.images.wiring import check_arrays_are_taken
from voxmill.sampling.batch import Batch, BatchSource
from voxmill.stages.assembly import TrainingSetup
from voxmill.stages.images.network import activation, build_image_model
from voxmill.stages.images.patches import open_patches, validation_batches
from voxmill.stages.images.trial import probe_model
from voxmill.stages.images.work import ImageContext
from voxmill.training.transfer import read_weights, without_wrappers
from voxmill.training.transit import to_device

log = logging.getLogger(__name__)


class ImageTrainingSetup(TrainingSetup):
    unit = "voxels"

    def __init__(self, context: ImageContext, device: torch.device) -> None:
        model, task, geometry = context.settings.model, context.settings.task, context.run.geometry
        first, outputs = context.run.first_item, len(task.channel_names(geometry))
        inputs = {name: first.inputs[name].layout.channels for name in ("raw", *first.further)}
        self.context, self.device, path = context, device, context.run.code.imports.get("model")
        self.network = build_image_model(model, path, context.folder.code, geometry, inputs, outputs, device)
        self.loss, self.activate = task.loss(geometry), activation(model, task)

    def open(self, positions: range, readers: int) -> BatchSource:
        source = open_patches(self.context, positions, readers)
        tensors = to_device(source[1].split(self.context.settings.training.accumulate)[0].arrays, self.device)
        self.receptive_field, self.scales = probe_model(self.context, self.network, tensors)
        self.patches = replace(source.patches, shape=self.receptive_field.covered, margin=self.receptive_field.margin)
        return replace(source, patches=self.patches)

    def cautions(self, loss: Binding, tensors: Mapping[str, Tensor]) -> Iterator[str]:
        if not self.context.run.is_former:
            taken = self.network.binding.names | loss.names
            check_arrays_are_taken(self.context.settings, self.context.run.first_item.further, taken)
        return check_activations(self.network, loss, tensors, self.context.settings.model.activated)

    def take_pretrained(self) -> str | None:
        weights, given, model = self.context.run.pretrained, self.context.settings.model.pretrained, self.network.model
        if not weights:
            return None
        assert isinstance(model, ResNet)
        with error_prefix("model.pretrained"):
            offered, *_ = read_weights(weights.checked_file())
            with error_prefix(given):
                model.encoder.take_pretrained(without_wrappers(offered))
        log.info("the encoder starts from %s", given)
        return "encoder"

    def held_back(self) -> list[Batch]:
        return validation_batches(self.context, self.patches, self.receptive_field)

    def size(self, batch: Batch) -> int:
        return batch.arrays["gt"].size

    def for_prediction(self) -> dict[str, Any]:
        first, taken = self.context.run.first_item, self.network.binding.names
        return {
            "arrays": {name: first.inputs[name].layout.channels for name in first.further if name in taken},
            "footprint": asdict(self.receptive_field),
            "geometry": asdict(self.context.run.geometry),
            "normalisation": asdict(self.context.normalisation),
            "mirrored_axes": self.context.settings.training.augment.mirrored_axes(self.context.run.geometry),
        }


setup = ImageTrainingSetup
