"""Values for the settings that a config leaves `auto`. They follow from the data, never from the machine."""

import math
from collections.abc import Sequence

from voxmill.config.dotted import get_setting, with_derived
from voxmill.config.images.experiment import ImageExperiment
from voxmill.errors import UserError, format_shape
from voxmill.planning.images.augmentation import Appearance, choose_normalisation, derive_augmentation
from voxmill.planning.images.limits import LARGEST_WARP
from voxmill.planning.images.network import PatchConstraints, derive_model_settings
from voxmill.planning.images.plan import PlannedItem
from voxmill.settings import Derived, lies_under
from voxmill.tasks import Labelled
from voxmill.volumes.box import Box, Point, round_up
from voxmill.volumes.geometry import Geometry, fine_axes

# By the network's dimensions. The longest side is in voxels of its top level.
LEAST_BATCH, LONGEST_SIDE = {2: 4, 3: 2}, {2: 256, 3: 128}
THICK_SIDE, MOST_SAMPLES, LARGEST_BATCH = 8, 64, 2**28
# A larger batch would see little but the same data again.
SHARE_IN_A_BATCH = 0.05
# Where some class has less than that share of the voxels, that share of the patches is drawn by class.
FAVOURED_BELOW = {0.05: 0.67, 0.2: 0.33}
FAST_RATE, USUAL_RATE, WIDEST_FOR_FAST_RATE = 1e-2, 3e-3, 16
SIDES = ("step", "context", "output_voxel_size", "stride")


def derive_settings(
    settings: ImageExperiment,
    training: list[PlannedItem],
    labels: Sequence[Labelled] = (),
    appearance: Appearance | None = None,
) -> dict[str, Derived]:
    """The values by dotted key. Raises a `UserError` for settings that do not fit the data or each other."""
    geometry, task, given = training[0].geometry, settings.task, settings.training
    task.check(geometry)
    _check_axes(settings, geometry)
    given.augment.on(geometry, [])
    offered = {f"task.{name}": value for name, value in task.derive(geometry, labels).items()}
    filled_task = with_derived(settings, {name: found.value for name, found in offered.items()}).task
    network, of_model = derive_model_settings(settings, geometry, labels, len(filled_task.channel_names(geometry)))
    offered |= {f"model.{name}": value for name, value in of_model.items()}

    voxels, stride = given.budget_mib * 2**20 / network.bytes_per_voxel, max(given.augment.frame_stride)
    shortest, in_clips = min(training, key=lambda item: item.region.shape[0]), task.finds_tracks(geometry)
    if not (patch := given.patch):
        largest = [max(sides) for sides in zip(*(item.region.shape for item in training))]
        reason = f"whole steps of the network's pooling, up to the data's size or {given.budget_mib} MiB for a batch"
        if in_clips and (frames := max(math.ceil(shortest.region.shape[0] / stride), 2)) < THICK_SIDE:
            largest[0], reason = frames, f"{reason}; {shortest.inputs['raw']} is too short for longer clips"
        patch = _grow_patch(geometry, network, largest, voxels / (given.batch_size or LEAST_BATCH[network.ndim]))
        offered["training.patch"] = Derived(patch, reason)
    at_most = min(voxels, SHARE_IN_A_BATCH * sum(item.region.size for item in training)) / math.prod(patch)
    least = given.batch if given.patch else LEAST_BATCH[network.ndim]
    offered["training.batch_size"] = Derived(
        2 ** int(math.log2(min(max(at_most, least), MOST_SAMPLES))),
        f"at least {least}, and as many as fit {given.budget_mib} MiB and a twentieth of the data",
    )
    name, rarest = min(task.extents(geometry, labels).items(), key=lambda pair: pair[1].share)
    reason = f"{rarest.share:.1%} of the voxels are of {name or 'an object'}"
    favoured = max((share for below, share in FAVOURED_BELOW.items() if rarest.share < below), default=0.0)
    offered["training.favour_rare"] = Derived(favoured, reason)
    offered["training.optimizer.lr"] = _learning_rate(settings, of_model)
    offered["training.normalise"] = choose_normalisation(settings, appearance.ranges if appearance else ())
    may_warp = Box.of(patch).grow(filled_task.context(geometry)).size <= LARGEST_WARP
    augmentation = derive_augmentation(settings, training[0], may_warp, appearance)
    offered |= {f"training.augment.{name}": value for name, value in augmentation.items()}

    if in_clips:
        _check_clip(patch[0], stride, shortest)
    if settings.model.is_built_in:
        _check_patch(patch, network.step, given.samples_at_once)
    if given.batch * math.prod(patch) > LARGEST_BATCH:
        raise UserError(
            f"training.patch: {given.batch} of {patch} exceed {LARGEST_BATCH:,} voxels. Give fewer or smaller."
        )
    # A setting outside the run's key may be taken out of the config later, so its value is kept at hand.
    unkeyed = list(settings.unkeyed())
    return {
        name: own for name, own in offered.items() if get_setting(settings, name) is None or lies_under(name, unkeyed)
    }


def _learning_rate(settings: ImageExperiment, of_model: dict[str, Derived]) -> Derived:
    model, training = settings.model, settings.training
    is_small = model.is_built_in and (model.width or of_model["width"].value) <= WIDEST_FOR_FAST_RATE
    if is_small and training.optimizer.kind == "SOAP" and not (training.init_from or model.pretrained):
        return Derived(FAST_RATE, "SOAP trains a small built-in network from random weights")
    return Derived(USUAL_RATE, "a cautious rate, for a large or unknown network, other weights or another optimizer")


def _grow_patch(geometry: Geometry, network: PatchConstraints, largest: list[int], voxels: float) -> list[int]:
    """Step by step, along the axes where it is shortest in the world. Time stays as it starts."""
    most = round_up(
        [min(side, LONGEST_SIDE[network.ndim] * n) for side, n in zip(largest, network.stride)], network.step
    )
    least = [step if fine else THICK_SIDE for step, fine in zip(network.step, fine_axes(geometry.spacing))]
    patch, axes = list(round_up(list(map(min, least, most)), network.step)), range(geometry.ndim)
    if network.ndim < geometry.ndim:
        patch[0], axes = 1, axes[1:]
    while lengths := {
        n: patch[n] * geometry.spacing[n] for n in axes if patch[n] < most[n] and geometry.axes[n] != "t"
    }:
        shortest = [axis for axis, length in lengths.items() if length == min(lengths.values())]
        grown = [side + step * (axis in shortest) for axis, (side, step) in enumerate(zip(patch, network.step))]
        if math.prod(grown) > voxels and tuple(patch) != network.step:
            break
        patch = grown
    return patch


def _check_axes(settings: ImageExperiment, geometry: Geometry) -> None:
    lists: list[tuple[str, list | None]] = [("training.patch", settings.training.patch)]
    lists += [("prediction.block", settings.prediction.block)]
    lists += [(f"model.{name}", getattr(settings.model, name)) for name in SIDES]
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


def _check_patch(patch: list[int], step: Point, samples_at_once: int) -> None:
    if tuple(patch) != round_up(patch, step):
        raise UserError(
            f"training.patch: {patch} does not fit the network, which pools by {format_shape(step)} in all. "
            f"Give multiples of that, such as {list(round_up(patch, step))}, or a lower model.depth."
        )
    if samples_at_once == 1 and tuple(patch) == step:
        raise UserError(
            f"training.patch: {patch} leaves one voxel at the lowest level, too few to normalise. "
            "Give a larger patch or batch, or a lower model.depth."
        )
