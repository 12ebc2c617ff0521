"""The built-in networks for images: the settings that each takes, how it is sized, and how it is built.

To add one, write an `ImageModelFamily` in a file of its own, and add it to `FAMILIES`. Planning imports this module, so
torch is imported only where a network is built.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from voxmill.errors import UserError
from voxmill.images.family import ImageModelFamily, Sizing, SizingInput
from voxmill.models.levels import RESNET_STAGES, RESNETS, Levels, isotropic_pooling, resnet_step
from voxmill.settings import Derived, config_error
from voxmill.volumes.geometry import Geometry, fine_axes

if TYPE_CHECKING:
    from torch import nn

    from voxmill.images.config import ImageModelConfig

# The U-Net's number of levels, by its dimensions. The gpu preset adds one, where the patch allows.
DEPTH = {2: 4, 3: 3}
# A derived stride leaves this many voxels across the narrowest class.
NARROWEST = 10
MOST_STRIDE = 8


def unet_pooling(given: SizingInput, stride: Sequence[int]) -> list[list[int]]:
    """Return the factors from each level of a U-Net to the next: those of the config, or else isotropic ones."""
    model = given.settings.model
    # The number of leading axes that are never pooled.
    flat = int(given.per_section)
    spacing = [size * factor for size, factor in zip(given.geometry.spacing, stride)][flat:]
    pooling = model.pooling
    if pooling is None:
        depth = model.depth or DEPTH[len(spacing)]
        deeper = [[1] * flat + factors for factors in isotropic_pooling(spacing, depth + 1)]
        pooling = (
            deeper if _may_deepen(given, Levels.of(given.geometry.spacing, deeper, stride=stride)) else deeper[:-1]
        )
    elif model.depth not in (None, len(pooling) + 1):
        raise UserError(f"{len(pooling)} poolings make {len(pooling) + 1} levels. Leave it out.", key="model.depth")
    for name, all_factors in {"pooling": pooling, "stride": [model.stride or [1]]}.items():
        if flat and any(factors[0] > 1 for factors in all_factors):
            raise UserError(
                "it pools across sections, which `per_section` rules out. Start each with 1.", f"model.{name}"
            )
    return pooling


def _may_deepen(given: SizingInput, deeper: Levels) -> bool:
    """Tell whether the preset asks for one more level, and a patch that the config gives is large and even enough."""
    training = given.settings.training
    if training.preset != "gpu" or given.settings.model.depth:
        return False
    if not training.patch:
        return True
    is_multiple = all(side % step == 0 for side, step in zip(training.patch, deeper.step))
    return is_multiple and tuple(training.patch) != deeper.step


def _size_unet(given: SizingInput) -> Sizing:
    model = given.settings.model
    derived = {"stride": _derive_stride(given)}
    stride = model.stride or derived["stride"].value
    pooling = unet_pooling(given, stride)
    ndim = given.geometry.ndim - int(given.per_section)
    depth_reason = f"the default in {ndim}D" if model.pooling is None else "one more than the poolings"
    if model.pooling is None and len(pooling) == DEPTH[ndim]:
        depth_reason += ", with the gpu preset"
    derived["pooling"] = Derived(pooling, "each level halves the axes whose voxels are finest")
    derived["depth"] = Derived(len(pooling) + 1, depth_reason)
    levels = Levels.of(given.geometry.spacing, pooling, stride=stride)
    return Sizing(levels.step, derived, levels, stride)


def _derive_stride(given: SizingInput) -> Derived:
    settings, geometry, labels, _ = given
    if settings.training.patch or settings.model.pooling:
        return Derived([1] * geometry.ndim, "the patch or pooling is given")
    if not settings.task.learns_regions:
        return Derived([1] * geometry.ndim, "the boundaries between objects need each voxel")
    width, in_words = settings.task.narrowest(geometry, labels)
    factor = min(2 ** int(math.log2(max(width / min(geometry.spacing) / NARROWEST, 1))), MOST_STRIDE)
    stride = [factor if is_fine else 1 for is_fine in fine_axes(geometry.spacing)]
    return Derived(stride, f"the most that leaves {NARROWEST} voxels across: {in_words}")


def _build_unet(settings: "ImageModelConfig", geometry: Geometry, inputs: int, outputs: int) -> "nn.Module":
    from voxmill.models.unet import UNet

    assert settings.pooling is not None and settings.width
    levels = Levels.of(geometry.spacing, settings.pooling, bool(settings.per_section), settings.stride)
    return UNet(inputs, outputs, settings.width, levels)


UNET = ImageModelFamily(
    settings=("width", "depth", "per_section", "pooling", "stride", "auto_context"),
    size=_size_unet,
    build=_build_unet,
)


def _size_resnet(given: SizingInput) -> Sizing:
    step = resnet_step(given.settings.model.depth or RESNET_STAGES, given.geometry.ndim)
    return Sizing(step, {"depth": Derived(RESNET_STAGES, "all stages of the ResNet")})


def _build_resnet(settings: "ImageModelConfig", geometry: Geometry, inputs: int, outputs: int) -> "nn.Module":
    from voxmill.models.resnet import ResNet

    assert settings.depth and settings.width
    per_section = bool(settings.per_section)
    return ResNet(settings.kind, inputs, outputs, geometry.ndim, settings.width, settings.depth, per_section)


def _check_resnet(settings: "ImageModelConfig") -> None:
    if (settings.depth or 0) > RESNET_STAGES:
        raise config_error(f"a ResNet has {RESNET_STAGES} stages. Give at most that.", "depth")


def _load_resnet_encoder(network: Any, weights: dict[str, Any]) -> str:
    network.encoder.take_pretrained(weights)
    return "encoder"


RESNET = ImageModelFamily(
    settings=("width", "depth", "per_section", "pretrained", "auto_context"),
    size=_size_resnet,
    build=_build_resnet,
    check=_check_resnet,
    load_pretrained=_load_resnet_encoder,
)

FAMILIES = {
    "unet": UNET,
    **dict.fromkeys(RESNETS, RESNET),
}
"""By `model.kind`."""
