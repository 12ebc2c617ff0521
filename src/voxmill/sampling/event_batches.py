"""Batches of events, and the order of their rows in training.

Each row comes once an epoch, and the order is a function of the seed and the iteration alone.

Rows are stored in pieces that are decompressed whole. So an epoch shuffles the pieces of all files, takes as many as
make a pool, and shuffles the rows of that. Batches take turns at several lanes of pools, so that workers which take
turns at batches need not read the same pieces.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from cachetools import LRUCache

from voxmill.sampling.batch import Batch, EventLocation
from voxmill.sampling.hit_lists import HitLayout, HitLists, padded_arrays
from voxmill.sampling.symmetries import Symmetries

LANES = 8
Inputs = dict[str, np.ndarray | HitLists]
"""Some events as they are read: their images or their hits, by input."""


class Order:
    """The order of the rows, which are numbered through pieces of those `lengths`.

    All lanes together pool `pooled` rows. With 0, the rows are not shuffled.
    """

    def __init__(self, lengths: np.ndarray, batch_size: int, seed: int, pooled: int) -> None:
        self.lengths = lengths
        self.batch_size = batch_size
        self.seed = seed
        self.pooled = pooled
        self.rows = int(lengths.sum())
        self._epochs: LRUCache[int, tuple[np.ndarray, np.ndarray]] = LRUCache(2)
        self._pools: LRUCache[tuple[int, range], np.ndarray] = LRUCache(2 * LANES)

    def __call__(self, iteration: int, positions: range) -> np.ndarray:
        """Return the rows at those positions of an iteration's batch. A batch may span two epochs."""
        first = (iteration - 1) * self.batch_size
        return np.array([self._row(first + position) for position in positions])

    def _row(self, slot: int) -> int:
        """Return the row in a slot. Slots number the samples of all batches since the start of training."""
        epoch, place = divmod(slot, self.rows)
        if not self.pooled:
            return place
        if self.pooled >= self.rows:
            return self._pool(epoch, range(self.rows))[place]
        lane = slot // self.batch_size % LANES
        epoch_start = slot - place
        size = max(self.pooled // LANES, 1)
        lane_sizes = [self._slots(other, epoch_start, epoch_start + self.rows) for other in range(lane + 1)]
        start = sum(lane_sizes[:-1])
        pool, within = divmod(self._slots(lane, epoch_start, slot), size)
        return self._pool(epoch, range(start, start + lane_sizes[-1])[pool * size : (pool + 1) * size])[within]

    def _slots(self, lane: int, start: int, stop: int) -> int:
        """Return how many of the slots from `start` to `stop` are in the lane's batches."""

        def before(slot: int) -> int:
            rounds, rest = divmod(slot, self.batch_size * LANES)
            return rounds * self.batch_size + min(max(rest - lane * self.batch_size, 0), self.batch_size)

        return before(stop) - before(start)

    def _pool(self, epoch: int, span: range) -> np.ndarray:
        """Return the rows in that span of the epoch's pieces, shuffled."""
        if (epoch, span) not in self._pools:
            ends, shifts = self._pieces(epoch)
            places = span.start + np.random.default_rng([self.seed, epoch, 1, span.start]).permutation(len(span))
            self._pools[epoch, span] = places + shifts[np.searchsorted(ends, places, side="right")]
        return self._pools[epoch, span]

    def _pieces(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Return where each shuffled piece ends in the epoch, and how far that is from where it is stored."""
        if epoch not in self._epochs:
            shuffled = np.random.default_rng([self.seed, epoch]).permutation(len(self.lengths))
            ends = self.lengths[shuffled].cumsum()
            self._epochs[epoch] = ends, self.lengths.cumsum()[shuffled] - ends
        return self._epochs[epoch]


class EventReader(Protocol):
    """A reader of events, which are numbered through all its files."""

    def take(self, numbers: np.ndarray) -> Inputs:
        """Return the images or the hits of those events, for each input."""

    def locate(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the number of each event's file, and its row there."""


class Normalisation:
    """What turns events as they are read into the arrays that a network takes.

    Args:
        means: Of the training events, the mean of each image that is centred, and the moments of each list of hits.
        layouts: The layout of each input that is a list of hits.
    """

    def __init__(self, means: Mapping[str, np.ndarray], layouts: Mapping[str, HitLayout]) -> None:
        self.means = {name: mean if name in layouts else mean.astype(np.float32) for name, mean in means.items()}
        self.layouts = layouts

    def __call__(self, inputs: Inputs) -> dict[str, np.ndarray]:
        """Return the arrays by name. Images are centred in place."""
        arrays: dict[str, np.ndarray] = {}
        for name, events in inputs.items():
            if isinstance(events, HitLists):
                arrays |= padded_arrays(name, events, self.layouts[name], self.means[name])
            else:
                arrays[name] = np.subtract(events, self.means[name], out=events) if name in self.means else events
        return arrays


@dataclass(frozen=True)
class EventBatches:
    """A source of batches of events. Indexing by an iteration gives the samples at `positions` of its batch."""

    events: EventReader
    items: Sequence[tuple[str, str]]
    """The names of the dataset and the file, for each file of events."""
    normalise: Normalisation
    targets: np.ndarray
    weights: np.ndarray
    order: Order
    positions: range
    symmetries: Symmetries | None = None
    """The moves by which the events of an iteration are augmented."""

    def __getitem__(self, iteration: int) -> Batch:
        numbers = self.order(iteration, self.positions)
        inputs = self.events.take(numbers)
        targets = self.targets[numbers]
        if self.symmetries:
            moves = self.symmetries.draw(self.order.seed, iteration, self.positions)
            targets = self.symmetries.move_targets(targets, moves)
            for name, events in inputs.items():
                if isinstance(events, HitLists) and name in self.symmetries.inputs:
                    inputs[name] = self.symmetries.move_hits(events, self.normalise.layouts[name], moves)
        return self._assemble(numbers, inputs, targets)

    def batch(self, numbers: np.ndarray) -> Batch:
        """Return the events with those numbers as a batch, without augmentation."""
        return self._assemble(numbers, self.events.take(numbers), self.targets[numbers])

    def _assemble(self, numbers: np.ndarray, inputs: Inputs, targets: np.ndarray) -> Batch:
        located = ((self.items[item], int(row)) for item, row in zip(*self.events.locate(numbers)))
        places = [EventLocation(dataset, file, row) for (dataset, file), row in located]
        return Batch(self.normalise(inputs) | {"target": targets, "weight": self.weights[numbers]}, places)
