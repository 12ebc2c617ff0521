"""The `zeros` task, whose target is 0 everywhere. A model that does not learn even this is wired wrongly."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import Field

from voxmill.metrics.classes import VOXELS
from voxmill.metrics.scorer import Layers, Measure
from voxmill.sampling.item import Annotation, Item
from voxmill.settings import PositiveInt
from voxmill.tasks._base import VALUES_DECODED_AT_ONCE, Candidate, ImageTask, Prediction, Segmentation
from voxmill.volumes.box import Box
from voxmill.volumes.flip_transpose import FlipTranspose
from voxmill.volumes.geometry import Geometry

if TYPE_CHECKING:
    from torch import nn

NEAR_ZERO = 0.05
ZERO_SHARE = VOXELS._replace(names=("zero_share",), pool=lambda parts: VOXELS.pool(parts)[-1:])


class Zeros(ImageTask):
    """A task whose target is 0 everywhere, for checking that a model can learn at all."""

    channels: Annotated[PositiveInt, Field(le=256)] = 1
    """The number of channels of the network's output."""

    version = 1

    def check_annotation(self, dataset: str, annotation: Annotation, options: Mapping[str, Any]) -> None:
        """Accept any labels, so that only the task's kind need be changed in a config."""

    @property
    def learns_from_labels(self) -> bool:
        """False, since the target is the same whatever the labels hold."""
        return False

    def target_settings(self) -> dict[str, Any]:
        """Return the kind alone, since nothing is stored."""
        return {"kind": self.kind}

    def channel_names(self, geometry: Geometry) -> list[str]:
        """Return a numbered name for each channel."""
        return [f"zero {number}" for number in range(self.channels)]

    def signed(self, geometry: Geometry) -> list[bool]:
        """Mark all channels as signed."""
        return [True] * self.channels

    def targets(self, item: Item, box: Box) -> dict[str, np.ndarray]:
        """Return no arrays, since the target need not be stored."""
        return {}

    def patch(self, item: Item, box: Box, flip_transpose: FlipTranspose) -> tuple[np.ndarray, np.ndarray]:
        """Return a target of zeros, which is known within the item's mask."""
        known = np.stack([flip_transpose.apply(item.mask.read(box))] * self.channels)
        return np.zeros_like(known), known

    def loss(self, geometry: Geometry) -> "nn.Module":
        """Return the squared error."""
        from voxmill.losses import SquaredError

        return SquaredError()

    def decoded_at_once(self) -> int:
        """Return the most voxels that are decoded in one piece."""
        return VALUES_DECODED_AT_ONCE // (self.channels + 1)

    def decode(self, prediction: Prediction) -> Iterator[tuple[Candidate, Segmentation]]:
        """Yield one segmentation, which marks the voxels where all channels are near 0."""
        near = (np.abs(prediction.volume.read()) < NEAR_ZERO).all(axis=0)
        yield {}, Segmentation.of(near.view(np.uint8), prediction)

    @property
    def finds_objects(self) -> bool:
        """False, since the segmentation is one region."""
        return False

    def ranking(self, geometry: Geometry) -> str:
        """Rank by the share of the voxels that are predicted near 0."""
        return "zero_share"

    def measures(self, geometry: Geometry) -> list[Measure]:
        """Return the measure of the share of voxels that are predicted near 0."""
        return [ZERO_SHARE]

    def truth(self, item: Item, box: Box) -> Layers:
        """Return the item's mask, all of which should be near 0."""
        return {"": item.mask.read(box)}


TASK = Zeros
