"""Patches of labelled volumes, with their targets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from voxmill.sampling.batch import Batch, PatchLocation
from voxmill.sampling.interpolation import Places
from voxmill.sampling.item import Item
from voxmill.sampling.normalisation import Normalisation, with_channels
from voxmill.volumes.box import Box, Point
from voxmill.volumes.flip_transpose import FlipTranspose
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.volume import Volume


class Targets(Protocol):
    """The part of a task that patches need."""

    def context(self, geometry: Geometry) -> Point: ...

    def targets(self, item: Item, box: Box) -> dict[str, np.ndarray]: ...

    def patch(self, item: Item, box: Box, turn: FlipTranspose) -> tuple[np.ndarray, np.ndarray]: ...

    def weights(self, target: np.ndarray, known: np.ndarray, counts: np.ndarray, geometry: Geometry) -> np.ndarray: ...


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

    def map(self, change: Callable[[Volume], Volume]) -> "Example":
        further = {name: change(volume) for name, volume in self.further.items()}
        return replace(self, raw=change(self.raw), item=self.item.map(change), further=further)

    def place(self, box: Box) -> PatchLocation:
        return PatchLocation(self.dataset, self.raw.geometry.moved(box.shift(self.corner).start), self.name)


Sample = tuple[dict[str, np.ndarray], PatchLocation]


@dataclass(frozen=True)
class Patches:
    """Cuts `gt`, `target` and `weight` in the `shape` of the network's output.

    `raw`, `mask` and any further arrays have a `margin` around that. What lies past an item is masked.
    """

    examples: Sequence[Example]
    shape: Point
    margin: Point
    normalisation: Normalisation
    task: Targets
    counts: np.ndarray
    """Of the classes in the training set, for the weights."""

    @property
    def geometry(self) -> Geometry:
        return self.examples[0].item.geometry

    def cut(self, example: Example, box: Box, turn: FlipTranspose) -> Sample:
        """With the stored targets."""
        seen = box.grow(turn.source_shape(self.margin))
        ndim = len(self.shape)
        in_raw = seen.shift(example.corner)
        arrays = {name: with_channels(volume.read_mirrored(in_raw), ndim) for name, volume in example.further.items()}
        arrays["raw"] = self.normalisation.apply(example.raw.read_mirrored(in_raw), ndim)
        arrays |= {"gt": example.item.read_labels(box)[0], "mask": example.item.mask.read(seen)}
        arrays = {name: turn.apply(array) for name, array in arrays.items()}
        arrays["target"], arrays["weight"] = self.task.patch(example.item, box, turn)
        return arrays, example.place(seen)

    @cached_property
    def extent(self) -> Box:
        """All that a sample depends on, around a patch at the origin."""
        return Box.of(self.shape).grow(list(map(max, self.margin, self.task.context(self.geometry))))

    def cut_warped(self, example: Example, coordinates: np.ndarray, origin: Point) -> dict[str, np.ndarray]:
        """With targets made of the warped labels. The `coordinates` in the item are those of `extent`."""
        item = example.item
        ndim = len(self.shape)
        inner = Box.of(self.shape).relative_to(self.extent)
        seen = inner.grow(self.margin)
        places = Places(coordinates, origin)
        source = places.box & item.labels.box
        warped = replace(item, targets={}).map(lambda v: Volume.of(places.nearest(v.read(source), source), v.geometry))
        stored = {name: Volume.of(values, item.geometry) for name, values in self.task.targets(warped, inner).items()}
        patch = replace(warped.map(lambda volume: volume.crop(inner)), targets=stored)

        places = Places(coordinates[seen.index], tuple(np.add(origin, example.corner).tolist()))
        arrays = {
            name: with_channels(places.nearest(volume.read_mirrored(places.box), places.box), ndim)
            for name, volume in example.further.items()
        }
        arrays["raw"] = places.linear(self.normalisation.apply(example.raw.read_mirrored(places.box), ndim))
        arrays |= {"gt": warped.read_labels(inner)[0], "mask": warped.mask.read(seen)}
        arrays["target"], arrays["weight"] = self.task.patch(patch, patch.labels.box, FlipTranspose.identity(ndim))
        return arrays

    def stack(self, samples: Sequence[Sample]) -> Batch:
        arrays = {name: np.array([sample[name] for sample, _ in samples]) for name in samples[0][0]}
        arrays["weight"] = self.task.weights(arrays["target"], arrays["weight"], self.counts, self.geometry)
        return Batch(arrays, [place for _, place in samples])

    def tiling(self, batch_size: int, most: int) -> list[Batch]:
        """The unchanged patches that tile the items, or a fixed choice of `most` of those with labels."""
        tiles = [(example, box) for example in self.examples for box in example.item.labels.box.blocks(self.shape)]
        samples: list[Sample] = []
        for index in np.random.default_rng(0).permutation(len(tiles)):
            example, tile = tiles[index]
            if len(samples) < most and example.item.mask.read(tile).any():
                start = [max(stop - side, 0) for stop, side in zip(tile.stop, self.shape)]
                samples.append(self.cut(example, Box.of(self.shape).shift(start), FlipTranspose.identity(len(start))))
        return [self.stack(samples[first : first + batch_size]) for first in range(0, len(samples), batch_size)]
