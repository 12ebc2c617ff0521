"""Patches of labelled volumes, with their targets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from voxmill.sampling.batch import CLASS_WEIGHTS, TARGET_LEVELS, WEIGHT_BITS, Batch, PatchLocation
from voxmill.sampling.interpolation import Places
from voxmill.sampling.item import Item
from voxmill.sampling.normalisation import Normalisation, with_channels
from voxmill.volumes.box import Box, Point
from voxmill.volumes.flip_transpose import FlipTranspose
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.volume import Volume

Sample = tuple[dict[str, np.ndarray], PatchLocation]


class Targets(Protocol):
    """The part of a task that patches need."""

    def context(self, geometry: Geometry) -> Point:
        """Return how many voxels away the labels lie that a voxel's targets depend on."""

    def targets(self, item: Item, box: Box) -> dict[str, np.ndarray]:
        """Return the arrays to store for one box."""

    def patch(self, item: Item, box: Box, flip_transpose: FlipTranspose) -> tuple[np.ndarray, np.ndarray]:
        """Return the target of a flipped and transposed box, and where it is known."""

    def target_levels(self, geometry: Geometry) -> list[int]:
        """Return for each target channel the value in a patch that stands for 1."""

    def weights(
        self, target: np.ndarray, known: np.ndarray, counts: np.ndarray, geometry: Geometry
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the loss weights for a batch of patches: those of its voxels, and any factors by class."""


@dataclass(frozen=True)
class Example:
    """An item with its raw and any further arrays. The item starts at the voxel `corner` of those."""

    dataset: str
    raw: Volume
    item: Item
    corner: Point
    further: dict[str, Volume] = field(default_factory=dict)
    name: str = ""

    @property
    def nbytes(self) -> int:
        """The bytes that all the example's volumes take in memory."""
        return self.item.nbytes + sum(volume.nbytes for volume in (self.raw, *self.further.values()))

    def map(self, change: Callable[[Volume], Volume]) -> "Example":
        """Return the example with a function applied to each of its volumes."""
        further = {name: change(volume) for name, volume in self.further.items()}
        return replace(self, raw=change(self.raw), item=self.item.map(change), further=further)

    def place(self, box: Box) -> PatchLocation:
        """Return the place in the world of a box of the item."""
        return PatchLocation(self.dataset, self.raw.geometry.moved(box.shift(self.corner).start), self.name)


@dataclass(frozen=True)
class Patches:
    """A cutter of training patches from examples.

    `gt`, `target` and `weight` have the `shape` of the network's output. `raw`, `mask` and any further arrays have a
    `margin` around that. What lies past an item is masked.
    """

    examples: Sequence[Example]
    shape: Point
    margin: Point
    normalisation: Normalisation
    task: Targets
    counts: np.ndarray
    """The class counts of the training set, for the weights."""

    @property
    def geometry(self) -> Geometry:
        """The geometry of the first example, which stands for all."""
        return self.examples[0].item.geometry

    def cut(self, example: Example, box: Box, flip_transpose: FlipTranspose) -> Sample:
        """Cut a flipped and transposed patch, with the stored targets."""
        seen = box.grow(flip_transpose.source_shape(self.margin))
        ndim = len(self.shape)
        in_raw = seen.shift(example.corner)
        arrays = {name: with_channels(volume.read_mirrored(in_raw), ndim) for name, volume in example.further.items()}
        arrays["raw"] = self.normalisation.apply(example.raw.read_mirrored(in_raw), ndim)
        arrays |= {"gt": example.item.read_labels(box)[0], "mask": example.item.mask.read(seen)}
        arrays = {name: flip_transpose.copy(array) for name, array in arrays.items()}
        arrays["target"], arrays["weight"] = self.task.patch(example.item, box, flip_transpose)
        return arrays, example.place(seen)

    @cached_property
    def extent(self) -> Box:
        """The box of all that a sample depends on, around a patch at the origin."""
        return Box.of(self.shape).grow(list(map(max, self.margin, self.task.context(self.geometry))))

    def cut_warped(self, example: Example, coordinates: np.ndarray, origin: Point) -> dict[str, np.ndarray]:
        """Cut a warped patch, with targets that are made of the warped labels.

        `coordinates` say where each voxel of `extent` lies in the item, counted from `origin`.
        """
        item = example.item
        ndim = len(self.shape)
        inner = Box.of(self.shape).relative_to(self.extent)
        seen = inner.grow(self.margin)
        places = Places(coordinates, origin)
        source = places.box & item.labels.box
        warped = replace(item, targets={}).map(
            lambda volume: Volume.of(places.nearest(volume.read(source), source), volume.geometry)
        )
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
        """Stack samples into a compact batch, and add the factors that make loss weights of their masks."""
        arrays = {name: np.array([sample[name] for sample, _ in samples]) for name in samples[0][0]}
        arrays["weight"], by_class = self.task.weights(arrays["target"], arrays["weight"], self.counts, self.geometry)
        channels = arrays["target"].shape[:2]
        arrays[TARGET_LEVELS] = np.full(channels, self.task.target_levels(self.geometry), np.float32)
        arrays[CLASS_WEIGHTS] = np.full((*channels, 2), 1 if by_class is None else by_class, np.float32)
        return Batch(arrays | _packed_weights(arrays), [place for _, place in samples])

    def tiling(self, batch_size: int, most: int) -> list[Batch]:
        """Return batches of the unaugmented patches that tile the items: a fixed choice of `most` with labels."""
        tiles = [(example, box) for example in self.examples for box in example.item.labels.box.blocks(self.shape)]
        samples: list[Sample] = []
        for index in np.random.default_rng(0).permutation(len(tiles)):
            example, tile = tiles[index]
            if len(samples) < most and example.item.mask.read(tile).any():
                start = [max(stop - side, 0) for stop, side in zip(tile.stop, self.shape)]
                samples.append(self.cut(example, Box.of(self.shape).shift(start), FlipTranspose.identity(len(start))))
        return [self.stack(samples[first : first + batch_size]) for first in range(0, len(samples), batch_size)]


def _packed_weights(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return a batch's masks of several channels as the bits of one, with factors that make 1 of each bit.

    Weights that are no masks, or that have too many channels, stay as they are.
    """
    masks = arrays["weight"]
    channels = masks.shape[1]
    if masks.itemsize > 1 or not 1 < channels < 32 or masks.max() > 1:
        return {}
    bits = (1 << np.arange(channels)).astype(np.uint8 if channels <= 8 else np.int32)
    packed = np.zeros_like(masks[:, :1], bits.dtype)
    for channel, bit in enumerate(bits):
        packed[:, 0] |= masks[:, channel].view(np.uint8) * bit
    return {
        "weight": packed,
        WEIGHT_BITS: np.tile(bits, (len(masks), 1)),
        CLASS_WEIGHTS: arrays[CLASS_WEIGHTS] / bits[:, None].astype(np.float32),
    }
