"""Events as batches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from voxmill.sampling.batch import Batch, EventLocation
from voxmill.sampling.order import Order


class EventReader(Protocol):
    def take(self, numbers: np.ndarray) -> dict[str, np.ndarray]: ...

    def locate(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]: ...


def centre(images: dict[str, np.ndarray], means: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """In place."""
    for name, mean in means.items():
        images[name] -= mean.astype(np.float32, copy=False)
    return images


@dataclass(frozen=True)
class EventBatches:
    """`rows[iteration]` is the samples at `positions` of that iteration's batch."""

    events: EventReader
    items: Sequence[tuple[str, str]]
    """The names of each one's dataset and file."""
    means: Mapping[str, np.ndarray]
    targets: np.ndarray
    weights: np.ndarray
    order: Order
    positions: range

    def __getitem__(self, iteration: int) -> Batch:
        return self.batch(self.order(iteration, self.positions))

    def batch(self, numbers: np.ndarray) -> Batch:
        located = ((self.items[item], int(row)) for item, row in zip(*self.events.locate(numbers)))
        places = [EventLocation(dataset, file, row) for (dataset, file), row in located]
        truths = {"target": self.targets[numbers], "weight": self.weights[numbers]}
        return Batch(centre(self.events.take(numbers), self.means) | truths, places)
