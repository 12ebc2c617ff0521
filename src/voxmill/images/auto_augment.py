"""Choosing the normalisation and the augmentation from the training data, where a config leaves them `auto`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from voxmill.errors import UserError
from voxmill.images.config import ImageExperiment
from voxmill.images.plan import PlannedItem
from voxmill.sampling.normalisation import IntensityRange, Normalisation
from voxmill.settings import Derived
from voxmill.targets.symmetry import Arrangement
from voxmill.volumes.flip_transpose import swappable_axes
from voxmill.volumes.geometry import Geometry

# Air is −1000 Hounsfield units.
AIR = (-1100, -900)
# The strengths of augmentation where each image is normalised by itself, and where all are normalised alike.
OF_ANOTHER_MICROSCOPE = {
    "scale": 0.25,
    "intensity_scale": 0.4,
    "intensity_shift": 0.3,
    "gamma": 0.4,
    "hot_pixels": 0.1,
}
OF_CALIBRATED_VALUES = {"scale": 0.25, "intensity_scale": 0.1, "intensity_shift": 0.1, "gamma": 0, "hot_pixels": 0}
USUAL_NOISE = 0.2
COLOUR = 0.1
INTENSITY_SHARE = 0.3
# An image whose median is this near to an end of its range is mostly plain background.
NEAR_AN_END = 0.25


class Appearance(NamedTuple):
    """What the training data look like."""

    ranges: Sequence[Sequence[IntensityRange]]
    """The range of intensities of each image, by channel."""
    normalisation: Normalisation
    arrangement: Arrangement
    raw_is_directional: bool


def choose_normalisation(settings: ImageExperiment, images: Sequence[Sequence[IntensityRange]] = ()) -> Derived:
    """Return the value of `training.normalise`. `images` are the ranges of the training images, each by channel."""
    if settings.training.zero_centre:
        return Derived("dataset", "training.zero_centre subtracts one mean image from all")
    with_air = [AIR[0] <= channels[0].low <= AIR[1] for channels in images]
    if with_air and np.mean(with_air) > 0.5:
        return Derived("dataset", "the darkest values are near −1000, as air is in CT, so they are taken as calibrated")
    return Derived("image", "brightness, offset and bit depth may differ from image to image")


def derive_augmentation(
    settings: ImageExperiment, first: PlannedItem, may_warp: bool, appearance: Appearance | None
) -> dict[str, Derived]:
    """Return the derived augmentation settings, by their names in `training.augment`.

    Args:
        settings: The experiment's settings.
        first: Any training item.
        may_warp: Whether a warped patch would fit in memory.
        appearance: What the data look like, or `None` during planning, which needs only the names.
    """
    geometry = first.geometry
    normalisation = appearance.normalisation if appearance else None
    if normalisation and normalisation.scaling:
        strengths = OF_ANOTHER_MICROSCOPE
        reason = "enough to carry a model to another microscope or scanner"
    else:
        strengths = OF_CALIBRATED_VALUES
        reason = "all images are normalised alike, so their values carry meaning"
    derived = {name: Derived(value, reason) for name, value in strengths.items()}
    derived["blur"] = Derived(min(geometry.spacing), "one voxel, for softer optics")
    derived["noise"] = _noise(normalisation)
    derived["intensity_share"] = Derived(INTENSITY_SHARE, "most patches keep the sharpness and noise of the data")
    if first.inputs["raw"].layout.channels > 1 and normalisation and normalisation.scaling:
        derived["colour"] = Derived(COLOUR, "stains and filters differ")
    else:
        derived["colour"] = Derived(0, "there is one channel, or the channels are calibrated")
    if not may_warp:
        derived["scale"] = Derived(0, "a warped patch would be too large")
    elif settings.training.zero_centre:
        derived["scale"] = Derived(0, "all images have one size and place")

    directional = None
    if arrays := _directional_arrays(settings, first):
        directional = f'the channels of the array "{arrays[0]}" may stand for directions. {_if_plain(arrays[0])}'
    elif appearance and appearance.raw_is_directional:
        directional = "the channels of raw change along different axes, as affinities do"
    if directional:
        nothing = {"mirror": False, "swap": False, "scale": 0, "colour": 0}
        return derived | {name: Derived(value, directional) for name, value in nothing.items()}

    derived |= _turns(geometry, settings.task.class_names, appearance.arrangement if appearance else None)
    augment = settings.training.augment
    if augment.mirror is not None and not set(geometry.space) <= set(augment.mirrored_axes(geometry)):
        derived["swap"] = Derived(False, "training.augment.mirror leaves out an axis, which a swap would move")
    return derived


def _noise(normalisation: Normalisation | None) -> Derived:
    """Return the strength of the noise augmentation.

    On a plain background, the network must have seen as much noise as normalisation scales an empty field to.
    """
    scaling = normalisation.scaling if normalisation else None
    if not normalisation or not scaling:
        return Derived(USUAL_NOISE, "for a noisier detector")
    of_empty_fields = [
        1 / (least_contrast * std)
        for least_contrast, level, std in zip(scaling.least_contrast, scaling.median_level, normalisation.std)
        if std and not NEAR_AN_END < level < 1 - NEAR_AN_END
    ]
    if max(of_empty_fields, default=0) <= USUAL_NOISE:
        return Derived(USUAL_NOISE, "for a noisier detector")
    return Derived(round(min(max(of_empty_fields), 1), 2), "as much as an empty field has once it is normalised")


def _directional_arrays(settings: ImageExperiment, first: PlannedItem) -> list[str]:
    """Return the further arrays that must not be flipped or transposed, since their channels may be directions."""
    stated = settings.stated_directional
    return [name for name in first.further if stated.get(name, first.inputs[name].layout.channels > 1)]


def _if_plain(name: str) -> str:
    """Return the advice for an array whose channels are not directions after all."""
    return f"If each is a plain image, write `arrays: {{{name}: {{path: ..., directional: false}}}}`"


def check_turns_suit_arrays(settings: ImageExperiment, first: PlannedItem) -> None:
    """Raise a `UserError` if the config asks for flips, transposes or rotations that would scramble a further array."""
    directional = _directional_arrays(settings, first)
    if not directional:
        return
    for setting in ("mirror", "swap", "rotate"):
        if getattr(settings.training.augment, setting):
            raise UserError(
                f'it would scramble the array "{directional[0]}" if its channels stand for '
                f"directions, as affinities do. {_if_plain(directional[0])}. Otherwise remove this setting.",
                key=f"training.augment.{setting}",
            )


def _turns(geometry: Geometry, names: Sequence[str], arrangement: Arrangement | None) -> dict[str, Derived]:
    """Return the flips (`mirror`) and transposes (`swap`) that the labels of the classes `names` allow."""
    directions = {}
    for number, axis in enumerate(geometry.axes):
        if arrangement and (evidence := arrangement.direction(number, names)):
            directions[axis] = f"along {axis}, {evidence}"
    if directions:
        free = [axis for axis in geometry.axes if axis not in directions]
        mirror = Derived(free or False, "; ".join(directions.values()))
    else:
        mirror = Derived(True, "the labels show no front and back along any axis")

    alike = max(swappable_axes(geometry.spacing), key=len)
    directed = [geometry.axes[axis] for axis in alike if geometry.axes[axis] in directions]
    if directed and len(alike) > 1:
        swap = Derived(False, f"the labels have a front and a back along {' and '.join(directed)}")
    elif arrangement and (crossing := arrangement.crossing(alike, names)):
        swap = Derived(False, crossing)
    elif len(alike) > 1:
        swap = Derived(True, f"voxels and labels are alike along {' and '.join(geometry.axes[axis] for axis in alike)}")
    else:
        swap = Derived(False, "the voxels differ along all axes")
    return {"mirror": mirror, "swap": swap}
