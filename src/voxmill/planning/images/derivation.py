"""Values for the settings that a config leaves `auto`. They follow from the data, never from the machine."""

import math
from collections.abc import Sequence

from voxmill.config.dotted import value_of
from voxmill.config.images.experiment import ImageExperiment, ImageModel
from voxmill.errors import UserError, by
from voxmill.models.levels import RESNET_STAGES, Levels, isotropic_pooling, resnet_step
from voxmill.planning.images.plan import PlannedItem
from voxmill.settings import Derived, lies_under
from voxmill.tasks import Labelled
from voxmill.volumes.box import round_up
from voxmill.volumes.geometry import Geometry, fine_axes

DEPTH = {2: 4, 3: 3}
THICK_SIDE = 8
# For a model that states none. It suits up to four poolings.
ANY_STEP = 16
LARGEST_BATCH = 2**28


def derive(
    settings: ImageExperiment, training: list[PlannedItem], labels: Sequence[Labelled] = ()
) -> dict[str, Derived]:
    """The values by dotted key. Raises a `UserError` for settings that do not fit the data or each other."""
    geometry, model = training[0].geometry, settings.model
    settings.task.check(geometry)
    _check_axes(settings, geometry)
    settings.training.augment.on(geometry, [])
    offered = {f"task.{name}": value for name, value in settings.task.derive(geometry, labels).items()}
    # A setting outside the run's key may be taken out of the config later, so its value is kept at hand.
    derived = {
        name: value
        for name, value in offered.items()
        if value_of(settings, name) is None or lies_under(name, settings.unkeyed())
    }

    step = tuple(model.step or [ANY_STEP if fine else 1 for fine in fine_axes(geometry.spacing)])
    if model.per_section and geometry.ndim == 2:
        raise UserError("model.per_section: these data are 2D, and have no sections. Remove it.")
    if model.is_resnet:
        derived |= {} if model.depth else {"model.depth": Derived(RESNET_STAGES, "all stages of the ResNet")}
        step = resnet_step(model.depth or RESNET_STAGES, geometry.ndim)
    elif model.is_built_in:
        derived |= _derive_levels(model, geometry)
        pooling = derived["model.pooling"].value if model.pooling is None else model.pooling
        step = Levels.of(geometry.spacing, pooling).step

    patch, batch_size = settings.training.patch, settings.training.batch_size
    stride, in_clips = max(settings.training.augment.frame_stride), settings.task.finds_tracks(geometry)
    shortest = min(training, key=lambda item: item.region.shape[0])
    if patch is None:
        default, reason = (
            _default_patch(geometry, model),
            "the default for this voxel size, fitted to the data and the network",
        )
        largest = [max(sides) for sides in zip(*(item.region.shape for item in training))]
        if in_clips and (frames := max(math.ceil(shortest.region.shape[0] / stride), 2)) < default[0]:
            largest[0], reason = frames, f"{reason}; {shortest.inputs['raw']} is too short for longer clips"
        patch = list(round_up(list(map(min, default, largest)), step))
        derived["training.patch"] = Derived(patch, reason)
    if in_clips:
        _check_clip(patch[0], stride, shortest)
    if model.is_built_in:
        _check_patch(patch, step, settings.training.samples_at_once)
    if batch_size * math.prod(patch) > LARGEST_BATCH:
        raise UserError(
            f"training.patch: {batch_size} of {patch} exceed {LARGEST_BATCH:,} voxels. Give fewer or smaller."
        )
    return derived


def _derive_levels(model: ImageModel, geometry: Geometry) -> dict[str, Derived]:
    derived, pooling, flat = {}, model.pooling, int(model.per_section)
    if pooling is None:
        within = isotropic_pooling(geometry.spacing[flat:], model.depth or DEPTH[geometry.ndim - flat])
        pooling = [[1] * flat + factors for factors in within]
        derived["model.pooling"] = Derived(pooling, "each level halves the axes whose voxels are finest")
    if flat and any(factors[0] > 1 for factors in pooling):
        raise UserError("model.pooling: it pools across sections, which `per_section` rules out. Start each with 1.")
    if model.depth is None:
        reason = f"the default in {geometry.ndim - flat}D" if model.pooling is None else "one more than the poolings"
        derived["model.depth"] = Derived(len(pooling) + 1, reason)
    elif model.depth != len(pooling) + 1:
        raise UserError(f"model.depth: {len(pooling)} poolings make {len(pooling) + 1} levels. Leave it out.")
    return derived


def _default_patch(geometry: Geometry, model: ImageModel) -> list[int]:
    if geometry.ndim == 2 or model.per_section:
        return [1, 128, 128][-geometry.ndim :]
    fine = fine_axes(geometry.spacing)
    side = 32 if all(fine) else 64
    return [side if is_fine else THICK_SIDE for is_fine in fine]


def _check_axes(settings: ImageExperiment, geometry: Geometry) -> None:
    lists: list[tuple[str, list | None]] = [("training.patch", settings.training.patch)]
    lists += [("prediction.block", settings.prediction.block)]
    lists += [(f"model.{name}", getattr(settings.model, name)) for name in ("step", "context", "output_voxel_size")]
    for name, sides in lists + [("model.pooling", factors) for factors in settings.model.pooling or []]:
        if sides and len(sides) != geometry.ndim:
            raise UserError(
                f"{name}: {sides} does not fit the data. Give one number each for {', '.join(geometry.axes)}."
            )


def _check_clip(frames: int, stride: int, shortest: PlannedItem) -> None:
    if (span := (frames - 1) * stride + 1) > (length := shortest.region.shape[0]):
        clip = f"a clip of {frames} frames" + f", which spans {span} with a frame_stride of {stride}," * (stride > 1)
        raise UserError(
            f"training.patch: {clip} is longer than the {length} that {shortest.inputs['raw']} has for training. "
            f"Give at most {math.ceil(length / stride)} as its first number, or leave out that video."
        )


def _check_patch(patch: list[int], step: tuple[int, ...], samples_at_once: int) -> None:
    if tuple(patch) != round_up(patch, step):
        raise UserError(
            f"training.patch: {patch} does not fit the network, which pools by {by(step)} in all. "
            f"Give multiples of that, such as {list(round_up(patch, step))}, or a lower model.depth."
        )
    if samples_at_once == 1 and tuple(patch) == step:
        raise UserError(
            f"training.patch: {patch} leaves one voxel at the lowest level, too few to normalise. "
            "Give a larger patch or batch, or a lower model.depth."
        )
