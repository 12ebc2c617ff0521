"""The `distance` task: a signed distance to the boundary of each class, or of each object."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from voxmill.errors import UserError
from voxmill.sampling.item import Item
from voxmill.settings import Auto, Derived, PositiveFloat, fitted_length, world_length
from voxmill.targets.distances import CLIP, boundary_distance, trustworthy
from voxmill.targets.weights import Balance, Weights, balanced, class_counts
from voxmill.tasks._base import Labelled
from voxmill.tasks._classes import RegionTask
from voxmill.volumes.box import Box, Point
from voxmill.volumes.flip_transpose import FlipTranspose
from voxmill.volumes.geometry import Geometry

if TYPE_CHECKING:
    from torch import nn

# The bounds on `scale`, its default, and the range that it is derived in, all in the finest voxels.
LEAST_SCALE = 0.5
DEFAULT_SCALE = 6
MOST_SCALE = 64
DERIVED_SCALES = (2, 16)
# A target of 1 is stored as this integer.
LEVELS = np.iinfo(np.int16).max


class Distance(RegionTask):
    """A task that learns the signed distance to the boundary of each class, or of each object."""

    scale: Auto[PositiveFloat] = None
    """The distance, in world units, that scales the target: tanh(distance / scale)."""
    inner: bool = False
    """Whether the target is 0 outside the objects, in place of a negative distance."""
    mask_distances: bool = False
    """Whether the loss leaves out the voxels that are nearer to an unlabelled place than to a boundary."""
    balance: Balance = "none"
    """Where the shares of inside and outside are counted, for loss weights that even them out."""

    version = 1

    def check(self, geometry: Geometry) -> None:
        """Raise a `UserError` if the scale or the tolerance does not suit the voxel size."""
        super().check(geometry)
        world_length("task.scale", self.scale, min(geometry.spacing), (LEAST_SCALE, DEFAULT_SCALE, MOST_SCALE))

    def derive(self, geometry: Geometry, labels: Sequence[Labelled] = ()) -> dict[str, Derived]:
        """Derive the scale from the width of the narrowest class."""
        derived = super().derive(geometry, labels)
        width, reason = self.narrowest(geometry, labels)
        # Objects are parted at the dips between their distances, which must not level off within them.
        divisor, share = (7, "a seventh") if self.learns_regions else (3.5, "two sevenths")
        scale = fitted_length(width / divisor, min(geometry.spacing), *DERIVED_SCALES)
        return derived | {"scale": Derived(scale, f"{share} of the width: {reason}")}

    def target_settings(self) -> dict[str, Any]:
        """Return the settings that the stored targets depend on."""
        return {name: value for name, value in self.keyed().items() if name != "balance"}

    def channel_names(self, geometry: Geometry) -> list[str]:
        """Return the name of each class's distance."""
        return [f"distance {name}".strip() for name in self.class_names]

    def signed(self, geometry: Geometry) -> list[bool]:
        """Mark the distances as signed, unless they are 0 outside."""
        return [not self.inner] * len(self.class_names)

    def blank(self, geometry: Geometry) -> list[float]:
        """Return −1 for each signed distance, which is far outside, and 0 for any other channel."""
        return [-1 if is_signed else 0 for is_signed in self.signed(geometry)]

    def context(self, geometry: Geometry) -> Point:
        """Return the voxels along each axis up to the distance at which the target is clipped."""
        assert self.scale, "derive() comes first"
        # A face lies half a voxel before the voxel that makes it.
        return tuple(math.floor(CLIP * self.scale / size + 0.5) for size in geometry.spacing)

    def targets(self, item: Item, box: Box) -> dict[str, np.ndarray]:
        """Return the scaled distances of one block as 16-bit integers, and where they are known."""
        assert self.scale
        spacing = item.geometry.spacing
        # One voxel past the item tells the distance mask that all else is unknown.
        around = box.grow(self.context(item.geometry)) & item.labels.box.grow([1] * len(spacing))
        inner = box.relative_to(around).index
        mask = item.mask.read(around)
        # Objects of no class keep their ids, so that two that touch have a boundary between them.
        layers = self.members(item, around) if self.classes else [item.read_labels(around)[0]]
        distances = np.stack([boundary_distance(layer, mask, spacing, CLIP * self.scale)[inner] for layer in layers])
        target = np.tanh((np.maximum(distances, 0) if self.inner else distances) / self.scale)
        known = mask[inner] & self.annotated(item)
        trusted = known & trustworthy(target, mask, inner, spacing, self.scale) if self.mask_distances else known
        return {"distances": np.rint(target * LEVELS * known).astype(np.int16), "known": trusted}

    def count(self, stored: dict[str, np.ndarray]) -> np.ndarray:
        """Count the known voxels inside and outside each class."""
        return class_counts(stored["distances"] > 0, stored["known"])

    def check_counts(self, dataset: str, counts: np.ndarray) -> None:
        """Raise a `UserError` if `mask_distances` leaves no voxel of a dataset."""
        if not counts[-len(self.class_names) :].any():
            raise UserError(
                f"it leaves no voxel of {dataset}, whose labels are all nearer to an unlabelled place "
                "than to a boundary. Remove it, or lower task.scale. For scribbles, `kind: one_hot` suits better.",
                key="task.mask_distances",
            )

    def patch(self, item: Item, box: Box, flip_transpose: FlipTranspose) -> tuple[np.ndarray, np.ndarray]:
        """Return the stored distances, and where they are known."""
        distances, known = (flip_transpose.copy(item.targets[name].peek(box)) for name in ("distances", "known"))
        return distances, known

    def target_levels(self, geometry: Geometry) -> list[int]:
        """Return for each class the integer that a distance of 1 is stored as."""
        return [LEVELS] * len(self.class_names)

    def weights(self, target: np.ndarray, known: np.ndarray, counts: np.ndarray, geometry: Geometry) -> Weights:
        """Return the loss weights, which even out inside and outside as `balance` asks."""
        return balanced(target, known, counts, self.balance)

    def loss(self, geometry: Geometry) -> "nn.Module":
        """Return the squared error."""
        from voxmill.losses import SquaredError

        return SquaredError()

    def decoders(self) -> Sequence[str]:
        """Return the kinds of decoder: `threshold` for regions, and the other two for objects."""
        return ("threshold", "components", "watershed")

    def thresholds(self) -> list[float]:
        """Return the default thresholds on the predicted distance."""
        return [0.02, 0.05, 0.1, 0.15, 0.2, 0.3] if self.inner else [0, 0.05, -0.05, 0.1, -0.1, 0.2, 0.3, 0.45]

    def foreground(self, prediction: np.ndarray, channel: int, threshold: float) -> np.ndarray:
        """Return a mask of the voxels where a class's channel is above the threshold."""
        return prediction[channel] > threshold


TASK = Distance
