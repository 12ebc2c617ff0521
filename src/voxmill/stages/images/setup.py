"""What images bring to training."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from voxmill.errors import about
from voxmill.models.binding import Binding
from voxmill.models.cautions import image_cautions
from voxmill.models.resnet import ResNet
from voxmill.planning.images.wiring import check_arrays_are_taken
from voxmill.sampling.batch import Batch, Source
from voxmill.stages.assembly import Setup
from voxmill.stages.images.network import activation, build_image_network
from voxmill.stages.images.patches import open_patches, validation_batches
from voxmill.stages.images.trial import try_network
from voxmill.stages.images.work import ImageWork
from voxmill.training.transfer import read_weights, without_wrappers
from voxmill.training.transit import to_device

log = logging.getLogger(__name__)


class ImageSetup(Setup):
    unit = "voxels"

    def __init__(self, work: ImageWork, device: torch.device) -> None:
        model, task, geometry = work.settings.model, work.settings.task, work.run.geometry
        first, outputs = work.run.first_item, len(task.channel_names(geometry))
        inputs = {name: first.inputs[name].layout.channels for name in ("raw", *first.further)}
        self.work, self.device, path = work, device, work.run.code.imports.get("model")
        self.network = build_image_network(model, path, work.folder.code, geometry, inputs, outputs, device)
        self.loss, self.activate = task.loss(geometry), activation(model, task)

    def open(self, positions: range, readers: int) -> Source:
        source = open_patches(self.work, positions, readers)
        tensors = to_device(source[1].split(self.work.settings.training.accumulate)[0].arrays, self.device)
        self.footprint, self.scales = try_network(self.work, self.network, tensors)
        self.patches = replace(source.patches, shape=self.footprint.covered, margin=self.footprint.margin)
        return replace(source, patches=self.patches)

    def cautions(self, loss: Binding, tensors: Mapping[str, Tensor]) -> Iterator[str]:
        if not self.work.run.is_former:
            taken = self.network.binding.names | loss.names
            check_arrays_are_taken(self.work.settings, self.work.run.first_item.further, taken)
        return image_cautions(self.network, loss, tensors, self.work.settings.model.activated)

    def take_pretrained(self) -> str | None:
        weights, given, model = self.work.run.pretrained, self.work.settings.model.pretrained, self.network.model
        if not weights:
            return None
        assert isinstance(model, ResNet)
        with about("model.pretrained"):
            offered, *_ = read_weights(weights.checked_file())
            with about(given):
                model.encoder.take_pretrained(without_wrappers(offered))
        log.info("the encoder starts from %s", given)
        return "encoder"

    def held_back(self) -> list[Batch]:
        return validation_batches(self.work, self.patches, self.footprint)

    def size(self, batch: Batch) -> int:
        return batch.arrays["gt"].size

    def for_prediction(self) -> dict[str, Any]:
        first, taken = self.work.run.first_item, self.network.binding.names
        return {
            "arrays": {name: first.inputs[name].layout.channels for name in first.further if name in taken},
            "footprint": asdict(self.footprint),
            "geometry": asdict(self.work.run.geometry),
            "normalisation": asdict(self.work.normalisation),
            "mirrored_axes": self.work.settings.training.augment.mirrored_axes(self.work.run.geometry),
        }


setup = ImageSetup
