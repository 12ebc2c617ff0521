"""The network for images that settings describe."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from voxmill.images.config import ImageModelConfig
from voxmill.models.binding import BoundModel
from voxmill.models.levels import Levels
from voxmill.models.resnet import ResNet
from voxmill.models.unet import UNet, WithFurtherInputs
from voxmill.tasks import ImageTask
from voxmill.training.build import build_user_model
from voxmill.volumes.geometry import Geometry


def build_image_model(
    settings: ImageModelConfig,
    path: str | None,
    code: Path,
    geometry: Geometry,
    channels: Mapping[str, int],
    outputs: int,
    device: torch.device,
) -> BoundModel:
    """Build the network. `channels` has the number of channels of raw, and of each further array."""
    per_section = bool(settings.per_section)
    inputs = channels["raw"]
    further = sum(channels[name] for name in settings.further_inputs)
    if path is not None:
        offered = {"in_channels": inputs, "out_channels": outputs, "ndim": geometry.ndim}
        model: nn.Module = build_user_model(settings, path, code, offered, device)
    elif settings.is_resnet:
        assert settings.depth and settings.width
        model = ResNet(
            settings.kind, inputs + further, outputs, geometry.ndim, settings.width, settings.depth, per_section
        )
    else:
        assert settings.pooling is not None and settings.width
        levels = Levels.of(geometry.spacing, settings.pooling, per_section, settings.stride)
        model = UNet(inputs + further, outputs, settings.width, levels)
    if further:
        model = WithFurtherInputs(model, further, geometry.ndim)
    return BoundModel(model.to(device), settings.inputs, settings.outputs, settings.output)


def activation(settings: ImageModelConfig, task: ImageTask) -> Callable[[Tensor], Tensor]:
    return (lambda output: output) if settings.activated else task.activate
