"""The shape of a built-in network, where a config leaves it `auto`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from voxmill.config.images.experiment import ImageExperiment, ImageModelConfig
from voxmill.errors import UserError
from voxmill.models.levels import RESNET_STAGES, Levels, isotropic_pooling, resnet_step
from voxmill.settings import Derived
from voxmill.tasks import Labelled
from voxmill.volumes.box import Point
from voxmill.volumes.geometry import Geometry, fine_axes

# By the network's dimensions. The width doubles from each of those budgets on, in MiB.
DEPTH, WIDTH, DOUBLED_FROM = {2: 4, 3: 3}, {2: 16, 3: 8}, {2: [1024], 3: [1024, 8192]}
# For a model that states none. It suits up to four poolings.
ANY_STEP = 16
APART_FROM, NARROWEST, MOST_STRIDE = 4, 10, 8
# What a step holds: of a U-Net's feature maps at each level, and of the output, the target and the like.
MAPS_HELD, CHANNELS_HELD, INPUT_BYTES = 13, 6, 16


class PatchConstraints(NamedTuple):
    """What a patch must suit."""

    ndim: int
    step: Point
    stride: Point
    bytes_per_voxel: float


def derive_model_settings(
    settings: ImageExperiment, geometry: Geometry, labels: Sequence[Labelled], channels: int
) -> tuple[PatchConstraints, dict[str, Derived]]:
    """Other models are taken to need as much memory as a U-Net."""
    model, budget, derived = settings.model, settings.training.budget_mib, {}
    if model.per_section and geometry.ndim == 2:
        raise UserError("model.per_section: these data are 2D, and have no sections. Remove it.")
    if model.is_built_in and geometry.ndim == 3:
        derived["per_section"] = _per_section(settings, geometry)
    flat = int(derived["per_section"].value if model.per_section is None and derived else bool(model.per_section))
    ndim = geometry.ndim - flat
    width = model.width or WIDTH[ndim] * 2 ** sum(budget >= mib for mib in DOUBLED_FROM[ndim])
    if model.is_built_in:
        derived["width"] = Derived(width, f"for a {ndim}D network in {budget} MiB")

    stride = [1] * geometry.ndim
    if model.kind == "unet":
        derived["stride"] = _stride(settings, geometry, labels)
        stride = model.stride or derived["stride"].value
    spacing = [size * factor for size, factor in zip(geometry.spacing, stride)]
    pooling = _pooling(model, spacing, flat)
    levels = Levels.of(geometry.spacing, pooling, stride=stride)
    if model.kind == "unet":
        reason = f"the default in {ndim}D" if model.pooling is None else "one more than the poolings"
        derived["pooling"] = Derived(pooling, "each level halves the axes whose voxels are finest")
        derived["depth"], step = Derived(len(pooling) + 1, reason), levels.step
    elif model.is_resnet:
        derived["depth"] = Derived(RESNET_STAGES, "all stages of the ResNet")
        step = resnet_step(model.depth or RESNET_STAGES, geometry.ndim)
    else:
        step = tuple(model.step or [ANY_STEP if fine else 1 for fine in fine_axes(geometry.spacing)])
    held = 4 * (MAPS_HELD * levels.features(width) + CHANNELS_HELD * channels) + INPUT_BYTES
    return PatchConstraints(ndim, step, tuple(stride), held), derived


def _per_section(settings: ImageExperiment, geometry: Geometry) -> Derived:
    if settings.training.patch or settings.model.pooling or settings.model.stride:
        return Derived(False, "the patch, pooling or stride is given")
    if not settings.task.learns_regions:
        return Derived(False, "objects must hold together across sections")
    is_apart = geometry.spacing[0] >= APART_FROM * min(geometry.spacing)
    return Derived(is_apart, f"sections are {'at least' if is_apart else 'less than'} {APART_FROM} voxels apart")


def _stride(settings: ImageExperiment, geometry: Geometry, labels: Sequence[Labelled]) -> Derived:
    if settings.training.patch or settings.model.pooling:
        return Derived([1] * geometry.ndim, "the patch or pooling is given")
    if not settings.task.learns_regions:
        return Derived([1] * geometry.ndim, "the boundaries between objects need each voxel")
    width, wide = settings.task.narrowest(geometry, labels)
    factor = min(2 ** int(math.log2(max(width / min(geometry.spacing) / NARROWEST, 1))), MOST_STRIDE)
    stride = [factor if fine else 1 for fine in fine_axes(geometry.spacing)]
    return Derived(stride, f"the most that leaves {NARROWEST} voxels across: {wide}")


def _pooling(model: ImageModelConfig, spacing: list[float], flat: int) -> list[list[int]]:
    if model.pooling is None:
        within = isotropic_pooling(spacing[flat:], model.depth or DEPTH[len(spacing) - flat])
        pooling = [[1] * flat + factors for factors in within]
    elif model.depth not in (None, len(pooling := model.pooling) + 1):
        raise UserError(f"model.depth: {len(pooling)} poolings make {len(pooling) + 1} levels. Leave it out.")
    for name, steps in {"pooling": pooling, "stride": [model.stride or [1]]}.items():
        if flat and any(factors[0] > 1 for factors in steps):
            raise UserError(
                f"model.{name}: it pools across sections, which `per_section` rules out. Start each with 1."
            )
    return pooling
