"""A target of zeros. A model that does not learn even this is wired wrongly."""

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
    channels: Annotated[PositiveInt, Field(le=256)] = 1
    """Of the output."""

    version = 1

    def check_annotation(self, dataset: str, annotation: Annotation, options: Mapping[str, Any]) -> None:
        """Any labels will do, so that only the task's kind need be changed."""

    @property
    def learns_from_labels(self) -> bool:
        return False

    def target_settings(self) -> dict[str, Any]:
        return {"kind": self.kind}

    def channel_names(self, geometry: Geometry) -> list[str]:
        return [f"zero {number}" for number in range(self.channels)]

    def signed(self, geometry: Geometry) -> list[bool]:
        return [True] * self.channels

    def targets(self, item: Item, box: Box) -> dict[str, np.ndarray]:
        return {}

    def patch(self, item: Item, box: Box, turn: FlipTranspose) -> tuple[np.ndarray, np.ndarray]:
        known = np.stack([turn.apply(item.mask.read(box))] * self.channels)
        return np.zeros(known.shape, np.float32), known

    def loss(self, geometry: Geometry) -> "nn.Module":
        from voxmill.losses import SquaredError

        return SquaredError()

    def decoded_at_once(self) -> int:
        return VALUES_DECODED_AT_ONCE // (self.channels + 1)

    def decode(self, prediction: Prediction) -> Iterator[tuple[Candidate, Segmentation]]:
        near = (np.abs(prediction.volume.read()) < NEAR_ZERO).all(axis=0)
        yield {}, Segmentation.of(near.view(np.uint8), prediction)

    @property
    def finds_objects(self) -> bool:
        return False

    def ranking(self, geometry: Geometry) -> str:
        return "zero_share"

    def measures(self, geometry: Geometry) -> list[Measure]:
        return [ZERO_SHARE]

    def truth(self, item: Item, box: Box) -> Layers:
        return {"": item.mask.read(box)}


TASK = Zeros
