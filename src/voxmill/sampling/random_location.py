"""Drawing random, augmented patches. Each holds an anchor: a voxel that is known, or of a chosen class.

Such voxels are counted beforehand in cells of a coarse grid. A draw picks a cell by its count and then a voxel in it,
so none is ever rejected, however sparse the labels are.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np

from voxmill.sampling.augment import Augmentation
from voxmill.sampling.batch import Batch
from voxmill.sampling.item import Item
from voxmill.sampling.patches import Example, Patches, Sample
from voxmill.volumes.box import Box, Point

# The shape of a cell, by the number of axes. It divides the blocks in which targets are made.
CELL = {2: (64, 64), 3: (16, 32, 32)}
Members = Callable[[Item, Box], np.ndarray]


def count_cells(item: Item, box: Box, members: Members) -> np.ndarray:
    """Count the known voxels, and those of each class, in each cell of a box that starts at a cell's corner.

    The result has the shape `(1 + classes, *cells)`.
    """
    counts = np.concatenate([item.mask.read(box)[None], members(item, box)])
    for axis, side in enumerate(CELL[len(box.shape)], start=1):
        counts = np.add.reduceat(counts, range(0, counts.shape[axis], side), axis, dtype=np.int32)
    return counts


class Anchors:
    """A sampler of the voxels that patches are placed around.

    `cells` are each item's counts from `count_cells`. `density` is each item's chance for one known voxel, relative to
    the others'. With the chance `favour_rare`, a class is drawn first, each as often as any other, and then a voxel
    of it.
    """

    def __init__(
        self, cells: Sequence[np.ndarray], density: Sequence[float], members: Members, favour_rare: float = 0
    ) -> None:
        self.grids = [counts.shape[1:] for counts in cells]
        self.members = members
        self.favour_rare = favour_rare
        weighted = [counts.reshape(len(counts), -1) * float(factor) for counts, factor in zip(cells, density)]
        self.cumulative = np.concatenate(weighted, axis=1).cumsum(axis=1)
        self.firsts = np.cumsum([0, *(counts[0].size for counts in cells)])
        self.classes = 1 + np.flatnonzero(self.cumulative[1:, -1])

    def draw(self, item_of: Callable[[int], Item], rng: np.random.Generator) -> tuple[int, Point]:
        """Draw an item's number, and a voxel in that item."""
        by_class = len(self.classes) and rng.random() < self.favour_rare
        kind = self.classes[rng.integers(len(self.classes))] if by_class else 0
        index = self.cumulative[kind].searchsorted(rng.random() * self.cumulative[kind, -1], "right")
        number = int(self.firsts.searchsorted(index, "right")) - 1
        item = item_of(number)
        grid = self.grids[number]
        side = CELL[len(grid)]
        cell = Box.of(side).shift(np.multiply(np.unravel_index(index - self.firsts[number], grid), side).tolist())
        voxels = np.flatnonzero(self.members(item, cell)[kind - 1] if kind else item.mask.read(cell))
        return number, tuple(np.add(cell.start, np.unravel_index(voxels[rng.integers(len(voxels))], side)).tolist())


@dataclass(frozen=True)
class RandomPatches:
    """A source of augmented patches. Indexing by an iteration gives the samples at `positions` of its batch."""

    patches: Patches
    anchors: Anchors
    augmentation: Augmentation
    positions: range
    seed: int
    confined: Callable[[], AbstractContextManager] = nullcontext
    """A context that is entered while each batch is drawn."""

    def __getitem__(self, iteration: int) -> Batch:
        generators = (np.random.default_rng([self.seed, iteration, position]) for position in self.positions)
        with self.confined():
            return self.patches.stack([self._draw(rng) for rng in generators])

    def _draw(self, rng: np.random.Generator) -> Sample:
        patches = self.patches
        augmentation = self.augmentation
        number, anchor = self.anchors.draw(lambda number: patches.examples[number].item, rng)
        example = patches.examples[number]
        flip_transpose = augmentation.draw_turn(len(patches.shape), rng)
        stride = augmentation.draw_stride(rng)
        box = _around(anchor, flip_transpose.source_shape(patches.shape), stride, example, rng)

        warp = None
        if augmentation.warping:
            warp = augmentation.warping.draw(flip_transpose, patches.extent.shape[0], rng, stride)
        if warp:
            in_patch = flip_transpose.place(np.subtract(anchor, box.start).tolist(), box.shape)
            coordinates = warp.coordinates(patches.extent.shift([-coordinate for coordinate in in_patch]), rng)
            arrays = patches.cut_warped(example, coordinates, anchor)
            place = example.place(box.grow(flip_transpose.source_shape(patches.margin)))
        else:
            arrays, place = patches.cut(example, box, flip_transpose)
        return arrays | {"raw": augmentation.intensity.change(arrays["raw"], rng)}, place


def _around(anchor: Point, shape: Point, stride: int, example: Example, rng: np.random.Generator) -> Box:
    """Draw a box that holds the anchor and lies within the item, as far as it can.

    It does so too once its first axis is stretched about the anchor by `stride`.
    """
    strides = [stride] + [1] * (len(shape) - 1)
    start = []
    for voxel, side, axis_stride, labelled, corner, whole in zip(
        anchor, shape, strides, example.item.labels.shape, example.corner, example.raw.shape
    ):
        # Where raw goes on around the labels, patches reach into it, so that the outer labels have context too.
        before, after = (min(room // axis_stride, side // 4) for room in (corner, whole - labelled - corner))
        place = voxel // axis_stride
        length = len(range(voxel % axis_stride, labelled, axis_stride))
        first = min(length - side, -before)
        last = max(length - side + after, 0)
        start.append(voxel - place + int(rng.integers(max(first, place - side + 1), min(last, place), endpoint=True)))
    return Box.of(shape).shift(start)
