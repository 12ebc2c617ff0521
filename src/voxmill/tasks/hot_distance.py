"""A binary channel for each class, and then its signed distance."""

from typing import TYPE_CHECKING

import numpy as np

from voxmill.sampling.item import Item
from voxmill.targets.weights import class_counts
from voxmill.tasks.distance import Distance
from voxmill.volumes.box import Box
from voxmill.volumes.flip_transpose import FlipTranspose
from voxmill.volumes.geometry import Geometry

if TYPE_CHECKING:
    from torch import Tensor, nn


class HotDistance(Distance):
    def channel_names(self, geometry: Geometry) -> list[str]:
        return [name or "foreground" for name in self.class_names] + super().channel_names(geometry)

    def signed(self, geometry: Geometry) -> list[bool]:
        return [False] * len(self.class_names) + super().signed(geometry)

    def targets(self, item: Item, box: Box) -> dict[str, np.ndarray]:
        stored = super().targets(item, box)
        return stored | {"known": np.concatenate([item.mask.read(box) & self.annotated(item), stored["known"]])}

    def count(self, stored: dict[str, np.ndarray]) -> np.ndarray:
        return class_counts(np.concatenate([stored["distances"] > 0] * 2), stored["known"])

    def patch(self, item: Item, box: Box, turn: FlipTranspose) -> tuple[np.ndarray, np.ndarray]:
        distances, known = super().patch(item, box, turn)
        return np.concatenate([distances > 0, distances]), known

    def loss(self, geometry: Geometry) -> "nn.Module":
        from voxmill.losses import HotDistanceLoss

        return HotDistanceLoss()

    def activate(self, output: "Tensor") -> "Tensor":
        import torch

        logits, distances = output.chunk(2, dim=1)
        return torch.cat([logits.sigmoid(), distances], dim=1)

    def thresholds(self) -> list[float]:
        return [0.5, 0.4, 0.6, 0.3, 0.7, 0.8, 0.9, 0.95]


TASK = HotDistance
