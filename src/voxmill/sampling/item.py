"""One labelled volume or image."""

from dataclasses import dataclass, field

import numpy as np

from voxmill.volumes.box import Box, Point
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.volume import Volume


@dataclass(frozen=True)
class _Inside:
    shape: Point
    masks: tuple[Volume, ...]
    dtype = np.dtype(bool)

    def __getitem__(self, index: tuple) -> np.ndarray:
        box = Box(tuple(span.start for span in index[1:]), tuple(span.stop for span in index[1:]))
        return np.logical_and.reduce([np.ones(box.shape, bool), *(mask.read(box) for mask in self.masks)])


@dataclass(frozen=True)
class Item:
    """Labels, their boolean mask and the targets made of them, all on the window of the item's region."""

    labels: Volume
    mask: Volume
    targets: dict[str, Volume] = field(default_factory=dict)

    @staticmethod
    def of(labels: Volume, *masks: Volume) -> "Item":
        """The labels are known inside all those masks."""
        return Item(labels, masks[0] if len(masks) == 1 else Volume.of(_Inside(labels.shape, masks), labels.geometry))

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
