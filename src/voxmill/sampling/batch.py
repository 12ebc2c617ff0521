"""The batches that a source of samples gives the trainer.

A batch of patches is compact, since it travels from a worker to the trainer and on to the device: labels, targets and
masks keep the few bits that they are stored in. A few small arrays say how to make floats of them, which
`training/expansion.py` does on the device.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from voxmill.volumes.geometry import Geometry

TARGET_LEVELS = "target/levels"
"""The name of the array that holds, by sample and channel, the stored value that stands for a target of 1."""
CLASS_WEIGHTS = "weight/by class"
"""The name of the array that holds, by sample and channel, the factors on `weight` where the target is up to 0, and
where it is above."""
WEIGHT_BITS = "weight/bits"
"""The name of the array that holds, by sample and channel, the channel's bit in `weight`, if that is packed."""


@dataclass(frozen=True)
class PatchLocation:
    """The place that a patch came from. The geometry is that of its `raw`."""

    dataset: str
    geometry: Geometry
    item: str = ""

    def __str__(self) -> str:
        unit = f" {self.geometry.unit}" if self.geometry.unit else ""
        name = f"{self.dataset}/{self.item}" if self.item else self.dataset
        return f"{name} at {list(self.geometry.offset)}{unit}"


@dataclass(frozen=True)
class EventLocation:
    """Where an event came from."""

    dataset: str
    item: str
    row: int

    def __str__(self) -> str:
        return f"{self.dataset}, row {self.row} of {self.item}"


@dataclass(frozen=True)
class Batch:
    """Named arrays, each with the samples along its first axis."""

    arrays: dict[str, np.ndarray]
    places: Sequence[PatchLocation | EventLocation]

    @property
    def names(self) -> list[str]:
        """The names of the arrays that a model or a loss may take."""
        return [name for name in self.arrays if name not in (TARGET_LEVELS, CLASS_WEIGHTS, WEIGHT_BITS)]

    def split(self, parts: int) -> list["Batch"]:
        """Split the batch into that many micro-batches of equal size."""
        size = len(self.places) // parts
        spans = [slice(first, first + size) for first in range(0, len(self.places), size)]
        return [Batch({name: array[span] for name, array in self.arrays.items()}, self.places[span]) for span in spans]


class BatchSource(Protocol):
    """A source of training batches, indexed by iteration."""

    def __getitem__(self, iteration: int) -> Batch:
        """Return the batch of that iteration."""
