"""One labelled volume or image."""

from dataclasses import dataclass, field

import numpy as np

from voxmill.volumes.box import Box
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.volume import Volume


@dataclass(frozen=True)
class Item:
    """Labels, their boolean mask and the targets made of them, all on the window of the item's region."""

    labels: Volume
    mask: Volume
    targets: dict[str, Volume] = field(default_factory=dict)

    @staticmethod
    def of(labels: Volume, mask: Volume | None = None) -> "Item":
        return Item(labels, mask or Volume.of(np.broadcast_to(True, labels.shape), labels.geometry))

    @property
    def geometry(self) -> Geometry:
        return self.labels.geometry

    @property
    def nbytes(self) -> int:
        return sum(volume.nbytes for volume in (self.labels, self.mask, *self.targets.values()))

    def in_memory(self) -> "Item":
        targets = {name: volume.in_memory() for name, volume in self.targets.items()}
        return Item(self.labels.in_memory(), self.mask.in_memory(), targets)

    def read_labels(self, box: Box) -> tuple[np.ndarray, np.ndarray]:
        """The labels and the mask. Outside the mask and the region, both are 0."""
        mask = self.mask.read(box)
        return self.labels.read(box) * mask, mask
