"""Where patches are drawn. Each holds an anchor: a voxel that is known, or of a chosen class.

Such voxels are counted beforehand in cells of a coarse grid. A draw picks a cell by its count and then a voxel in it,
so none is ever rejected, however sparse the labels are.
"""

from collections.abc import Callable, Sequence

import numpy as np

from voxmill.sampling.item import Item
from voxmill.volumes.box import Box, Point

# They divide the blocks in which targets are made.
CELL = {2: (64, 64), 3: (16, 32, 32)}
Members = Callable[[Item, Box], np.ndarray]


def count_cells(item: Item, box: Box, members: Members) -> np.ndarray:
    """The known voxels and those of each class, in each cell of a box that starts at a cell's corner."""
    counts = np.concatenate([item.mask.read(box)[None], members(item, box)])
    for axis, side in enumerate(CELL[len(box.shape)], start=1):
        counts = np.add.reduceat(counts, range(0, counts.shape[axis], side), axis, dtype=np.int32)
    return counts


class Anchors:
    """`density` is each item's chance for one known voxel, relative to the others'.

    With the chance `favour_rare`, a class is drawn first, each as often as any other, and then a voxel of it.
    """

    def __init__(
        self, cells: Sequence[np.ndarray], density: Sequence[float], members: Members, favour_rare: float = 0
    ) -> None:
        self.grids, self.members, self.favour_rare = [counts.shape[1:] for counts in cells], members, favour_rare
        weighted = [counts.reshape(len(counts), -1) * float(factor) for counts, factor in zip(cells, density)]
        self.cumulative = np.concatenate(weighted, axis=1).cumsum(axis=1)
        self.firsts = np.cumsum([0, *(counts[0].size for counts in cells)])
        self.classes = 1 + np.flatnonzero(self.cumulative[1:, -1])

    def draw(self, item_of: Callable[[int], Item], rng: np.random.Generator) -> tuple[int, Point]:
        """An item's number, and a voxel in it."""
        by_class = len(self.classes) and rng.random() < self.favour_rare
        kind = self.classes[rng.integers(len(self.classes))] if by_class else 0
        index = self.cumulative[kind].searchsorted(rng.random() * self.cumulative[kind, -1], "right")
        number = int(self.firsts.searchsorted(index, "right")) - 1
        item, grid = item_of(number), self.grids[number]
        side = CELL[len(grid)]
        cell = Box.of(side).shift(np.multiply(np.unravel_index(index - self.firsts[number], grid), side).tolist())
        voxels = np.flatnonzero(self.members(item, cell)[kind - 1] if kind else item.mask.read(cell))
        return number, tuple(np.add(cell.start, np.unravel_index(voxels[rng.integers(len(voxels))], side)).tolist())
