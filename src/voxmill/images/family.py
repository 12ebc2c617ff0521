"""What a kind of built-in network for images declares. `families.py` has the table of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from voxmill.config.model import ModelFamily
from voxmill.models.levels import Levels
from voxmill.settings import Derived
from voxmill.tasks._base import Labelled
from voxmill.volumes.box import Point
from voxmill.volumes.geometry import Geometry

if TYPE_CHECKING:
    from torch import nn

    from voxmill.images.config import ImageExperiment, ImageModelConfig


class SizingInput(NamedTuple):
    """What the size of a network may follow from."""

    settings: "ImageExperiment"
    geometry: Geometry
    labels: Sequence[Labelled]
    """What the labels hold. Planning has not counted them yet, and gives none."""
    per_section: bool
    """Whether the network sees each section on its own."""


class Sizing(NamedTuple):
    """The shape of a network, as far as patches must suit it."""

    step: Point
    """The sides of its input must be multiples of this."""
    derived: Mapping[str, Derived] = {}
    """Values for those of its settings that are `auto`, by their names under `model`."""
    levels: Levels | None = None
    """Its levels, from which its memory is estimated. Without them, it is taken to need as much as a U-Net."""
    stride: Sequence[int] | None = None
    """How many voxels along each axis it takes into one at its top level."""


@dataclass(frozen=True)
class ImageModelFamily(ModelFamily):
    """A kind of built-in network for images. Its `width` and `per_section` are derived for it, if it takes those."""

    size: Callable[[SizingInput], Sizing]
    build: Callable[["ImageModelConfig", Geometry, int, int], "nn.Module"]
    """Takes the settings with their derived values, the grid, and the numbers of input and output channels."""
    check: Callable[["ImageModelConfig"], None] = lambda settings: None
    """Raises a `config_error` for settings that it cannot take."""
    load_pretrained: Callable[[Any, dict[str, Any]], str] | None = None
    """Loads the weights of `model.pretrained` into a network, and returns the name of the part that has them."""
