"""Patches of labelled volumes, with their precomputed targets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from voxmill.sampling.augment import Augmentation
from voxmill.sampling.batch import Batch, Place
from voxmill.sampling.item import Item
from voxmill.sampling.normalisation import Normalisation, with_channels
from voxmill.volumes.box import Box, Point
from voxmill.volumes.turn import Turn
from voxmill.volumes.volume import Volume


@dataclass(frozen=True)
class Example:
    """An item, with the raw and any further arrays in which its `corner` lies."""

    dataset: str
    raw: Volume
    item: Item
    corner: Point
    further: dict[str, Volume] = field(default_factory=dict)
    name: str = ""

    @property
    def nbytes(self) -> int:
        return self.item.nbytes + sum(volume.nbytes for volume in (self.raw, *self.further.values()))

    def in_memory(self) -> "Example":
        further = {name: volume.in_memory() for name, volume in self.further.items()}
        return replace(self, raw=self.raw.in_memory(), item=self.item.in_memory(), further=further)


Sample = tuple[dict[str, np.ndarray], Place]


@dataclass(frozen=True)
class Patches:
    """Cuts `gt`, `target` and `weight` in the `shape` of the network's output.

    `raw`, `mask` and any further arrays have a `margin` around that. What lies past an item is masked.
    """

    examples: Sequence[Example]
    shape: Point
    margin: Point
    normalisation: Normalisation
    target: Callable[[Item, Box, Turn], tuple[np.ndarray, np.ndarray]]
    weigh: Callable[[np.ndarray, np.ndarray], np.ndarray]

    def cut(self, example: Example, box: Box, turn: Turn) -> Sample:
        seen, ndim = box.grow(turn.source_shape(self.margin)), len(self.shape)
        in_raw = seen.shift(example.corner)
        arrays = {name: with_channels(volume.read_mirrored(in_raw), ndim) for name, volume in example.further.items()}
        arrays["raw"] = self.normalisation.apply(example.raw.read_mirrored(in_raw), ndim)
        arrays |= {"gt": example.item.read_labels(box)[0], "mask": example.item.mask.read(seen)}
        arrays = {name: turn.apply(array) for name, array in arrays.items()}
        arrays["target"], arrays["weight"] = self.target(example.item, box, turn)
        return arrays, Place(example.dataset, example.raw.geometry.moved(in_raw.start), example.name)

    def stack(self, samples: Sequence[Sample]) -> Batch:
        arrays = {name: np.array([sample[name] for sample, _ in samples]) for name in samples[0][0]}
        arrays["weight"] = self.weigh(arrays["target"], arrays["weight"])
        return Batch(arrays, [place for _, place in samples])

    def tiling(self, batch_size: int, most: int) -> list[Batch]:
        """The unchanged patches that tile the items, or a fixed choice of `most` of those with labels."""
        tiles = [(example, box) for example in self.examples for box in example.item.labels.box.blocks(self.shape)]
        samples: list[Sample] = []
        for index in np.random.default_rng(0).permutation(len(tiles)):
            example, tile = tiles[index]
            if len(samples) < most and example.item.mask.read(tile).any():
                start = [max(stop - side, 0) for stop, side in zip(tile.stop, self.shape)]
                samples.append(self.cut(example, Box.of(self.shape).shift(start), Turn.identity(len(start))))
        return [self.stack(samples[first : first + batch_size]) for first in range(0, len(samples), batch_size)]


@dataclass(frozen=True)
class RandomPatches:
    """`source[iteration]` is the samples at `positions` of that iteration's batch.

    Items are drawn in proportion to their size.
    """

    patches: Patches
    augmentation: Augmentation
    positions: range
    seed: int

    def __getitem__(self, iteration: int) -> Batch:
        generators = (np.random.default_rng([self.seed, iteration, n]) for n in self.positions)
        return self.patches.stack([self._draw(rng) for rng in generators])

    @cached_property
    def _shares(self) -> np.ndarray:
        sizes = np.array([example.item.labels.box.size for example in self.patches.examples])
        return sizes / sizes.sum()

    def _draw(self, rng: np.random.Generator) -> Sample:
        example = self.patches.examples[rng.choice(len(self._shares), p=self._shares)]
        turn = self.augmentation.draw_turn(len(self.patches.shape), rng)
        shape = turn.source_shape(self.patches.shape)
        room = np.subtract(example.item.labels.shape, shape)
        # Where raw goes on around the labels, patches reach into it, so that the outer labels have context too.
        reach = np.array(shape) // 4
        before = np.minimum(example.corner, reach)
        after = np.minimum(np.subtract(example.raw.shape, example.item.labels.shape) - example.corner, reach)
        start = rng.integers(np.minimum(room, -before), np.maximum(room + after, 0), endpoint=True)
        arrays, place = self.patches.cut(example, Box.of(shape).shift(start.tolist()), turn)
        return arrays | {"raw": self.augmentation.change_intensity(arrays["raw"], rng)}, place
