"""Runs on images that voxmill 0.1 stored. They are found by the key that they had, and train on as they began."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from voxmill.config.dotted import get_setting, with_derived, with_values
from voxmill.config.images.experiment import ImageExperiment
from voxmill.settings import lies_under

# These were fixed defaults, and so no part of a key. Now they are derived.
FORMER_DEFAULTS = {
    "training.normalise": "dataset",
    "training.optimizer.lr": 3e-3,
    "training.augment.mirror": True,
    "training.augment.swap": True,
    "training.augment.scale": 0,
    "training.augment.intensity_scale": 0.2,
    "training.augment.intensity_shift": 0.2,
    "training.augment.intensity_share": 1,
    "training.augment.gamma": 0,
    "training.augment.noise": 0,
    "training.augment.blur": 0,
    "training.augment.colour": 0,
    "training.augment.hot_pixels": 0,
}
FORMER_RULES = 2


class FormerRun(NamedTuple):
    settings: ImageExperiment
    key: str
    auto: dict[str, int]
    """The version of the rule that each of its derived settings came from."""


def find_former_run(
    settings: ImageExperiment,
    auto: Mapping[str, int],
    stored_key: Callable[[ImageExperiment, Mapping[str, int]], str | None],
) -> FormerRun | None:
    """Return the stored run that these settings continue, if there is one.

    `auto` has the version of each derived setting's rule. `stored_key` gives the key of a run, if it has a folder.
    Such runs normalised all images alike, so only settings that ask for that can continue one.
    """
    training = settings.training
    if training.normalise == "image" or (training.normalise is None and not training.zero_centre):
        return None
    unset = {name: None for name, former in FORMER_DEFAULTS.items() if get_setting(settings, name) == former}
    as_keyed = with_values(settings, unset)
    assert isinstance(as_keyed, ImageExperiment)
    former_auto = {name: FORMER_RULES for name in auto if not lies_under(name, FORMER_DEFAULTS)}
    run_key = stored_key(as_keyed, former_auto)
    return FormerRun(with_derived(settings, FORMER_DEFAULTS), run_key, former_auto) if run_key else None
