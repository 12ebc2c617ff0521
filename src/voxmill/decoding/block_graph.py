"""The graph of the fragments of all blocks, and merging it without ever holding all of it.

Blocks are merged in groups, and groups in ever larger ones (Lu, Zlateski and Seung, 2021). A group decides all that
cannot depend on what lies outside it, and hands only the rest on. That is a thin layer along its faces. The objects are
those that merging the whole graph at once would give, since a merge never raises a mean above the two that it pools.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from voxmill.decoding.agglomeration import RegionGraph, merge_in_place
from voxmill.volumes.box import Box, Point
from voxmill.volumes.ids import ranked
from voxmill.volumes.tiling import FIRST_GROUP_SIDE, merged_groups

# A fragment's id is its block's number, shifted by so many bits, plus its own number in that block.
BLOCK_BITS = 32


class Piece(NamedTuple):
    """A block's fragments, numbered from 1 through all its layers."""

    ids: np.ndarray
    """The fragments, in shape `(layers, *shape)`."""
    sizes: np.ndarray
    layers: np.ndarray
    """The layer of each fragment."""
    inner: RegionGraph
    below: list[np.ndarray]
    """The affinities across the block's first face as this block sees them, for each axis and layer."""
    above: list[np.ndarray]
    """The affinities across the block's last face as this block sees them, for each axis and layer."""

    @staticmethod
    def of(fragments: np.ndarray, core: Box, affinities: np.ndarray | None, ceiling: float) -> "Piece":
        """Return the piece for the `core` of a block whose fragments were decoded with their context.

        Without `affinities`, an edge has 1 within a fragment and 0 between two. No mean between the block's own
        fragments is above the `ceiling`.
        """
        ids = np.zeros((len(fragments), *core.shape), np.int32)
        counts = list[int]()
        for layer, with_context in zip(ids, fragments):
            ranks = ranked(with_context[core.index])
            layer[...] = ranks + np.int32(sum(counts)) * (ranks != 0)
            counts.append(int(ranks.max()))

        def face(axis: int, place: int) -> np.ndarray:
            """Return the affinities of the edges along an axis that end at that place."""
            leading = core.index[1:][:axis]
            trailing = core.index[1:][axis + 1 :]
            before, after = (np.clip(index, 0, fragments.shape[1 + axis] - 1) for index in (place - 1, place))
            if affinities is not None:
                return affinities[axis][*leading, before, *trailing][None].astype(np.float32)
            return fragments[:, *leading, before, *trailing] == fragments[:, *leading, after, *trailing]

        inner = RegionGraph.within(ids[0], affinities[core.index]) if affinities is not None else RegionGraph.pooled([])
        inner = inner._replace(total=np.minimum(inner.total, ceiling * inner.edges))
        below = [face(axis, place) for axis, place in enumerate(core.start)]
        above = [face(axis, place) for axis, place in enumerate(core.stop)]
        return Piece(ids, np.bincount(ids.ravel())[1:], np.repeat(range(len(counts)), counts), inner, below, above)

    def across(self, following: "Piece", axis: int) -> RegionGraph:
        """Return the graph across the face with the following block, whose fragments are numbered on from these."""
        next_ids = following.ids.take(0, 1 + axis)
        affinities = np.add(self.above[axis], following.below[axis], dtype=np.float32) / 2
        return RegionGraph.between(
            self.ids.take(-1, 1 + axis), next_ids + len(self.sizes) * (next_ids != 0), affinities
        )

    def faces(self) -> np.ndarray:
        """Return for each fragment the faces of the block that it touches, as `Subgraph.faces` has them."""
        faces = np.zeros(len(self.sizes) + 1, np.uint8)
        for bit, (axis, side) in enumerate(itertools.product(range(1, self.ids.ndim), (0, -1))):
            faces[self.ids.take(side, axis)] |= 1 << bit
        return faces[1:]


class Subgraph(NamedTuple):
    """Some fragments, with the edges among them and those that lead to following blocks."""

    fragments: np.ndarray
    """Their ids."""
    sizes: np.ndarray
    layers: np.ndarray
    faces: np.ndarray
    """Two bits for each axis: whether a fragment touches its block's first face, and whether it touches the last."""
    graph: RegionGraph
    order: np.ndarray
    """For each row of the graph, a number that no other row has. It decides between equal means."""

    @staticmethod
    def of_block(
        number: int, sizes: np.ndarray, layers: np.ndarray, faces: np.ndarray, graph: RegionGraph
    ) -> "Subgraph":
        """Return the subgraph of a block, whose graph names fragments by their ids."""
        first = number << BLOCK_BITS
        fragments = first + 1 + np.arange(len(sizes))
        return Subgraph(
            fragments, sizes.astype(int), layers.astype(int), faces, graph, first + np.arange(len(graph.ends))
        )

    @staticmethod
    def of_piece(number: int, piece: Piece | None, following: Mapping[int, tuple[int, Piece]]) -> "Subgraph":
        """Return the subgraph of a block, which may be empty. `following` has the next block along each axis."""
        if piece is None:
            nothing = np.empty(0, np.uint8)
            return Subgraph.of_block(number, nothing, nothing, nothing, RegionGraph.pooled([]))
        first = number << BLOCK_BITS
        graphs = [piece.inner._replace(ends=piece.inner.ends + first)]
        for axis, (next_number, next_piece) in following.items():
            across = piece.across(next_piece, axis)
            shifts = [first, (next_number << BLOCK_BITS) - len(piece.sizes)]
            graphs.append(across._replace(ends=across.ends + shifts))
        return Subgraph.of_block(number, piece.sizes, piece.layers, piece.faces(), _concatenated(graphs))


def _concatenated(graphs: Sequence[RegionGraph]) -> RegionGraph:
    return RegionGraph(*map(np.concatenate, zip(*graphs)))


class MergeRules(NamedTuple):
    """When fragments are merged, and which objects are kept."""

    threshold: float
    min_sizes: Sequence[int]
    """The fewest voxels of an object, for each layer."""
    absorb: bool
    """Whether a smaller object joins a neighbour, if it has one. Otherwise it is removed."""


class Merged(NamedTuple):
    """What has become of the fragments that a group was given."""

    fragments: np.ndarray
    """Their ids, in ascending order."""
    fates: np.ndarray
    """For each, its object's number in the group, from 1; 0 if it is removed; or minus its id in the `rest`."""
    counts: list[int]
    """The number of objects that were finished within each part of the group, and last by the group itself."""
    rest: Subgraph
    """What the next level has to decide."""


@dataclass(frozen=True)
class Hierarchy:
    """The groups that a grid of blocks is merged in. The last level has a single group."""

    grid: Point
    """The number of blocks along each axis."""

    @cached_property
    def levels(self) -> int:
        """The number of levels."""
        return len(merged_groups(self.grid))

    def groups(self, level: int) -> list[Box]:
        """Return the groups of a level, as boxes of blocks. Past the last level there are none."""
        return list(Box.of(self.grid).blocks([self._side(level)] * len(self.grid))) if level < self.levels else []

    def parts(self, level: int, group: Box) -> list[int]:
        """Return the numbers of what a group is made of: blocks at level 0, and else groups of the level before."""
        side = self._side(level - 1)
        return [self._number(level - 1, part.start) for part in group.blocks([side] * len(self.grid))]

    def merge(self, group: Box, parts: Sequence[Subgraph], counts: Sequence[int], rules: MergeRules) -> Merged:
        """Merge the parts of a group, within each of which so many objects were finished already."""
        by_id = np.argsort(np.concatenate([part.fragments for part in parts]))
        fragments, sizes, layers, faces = (np.concatenate(column)[by_id] for column in list(zip(*parts))[:4])
        graph = _concatenated([part.graph for part in parts])
        order = np.concatenate([part.order for part in parts])
        is_inner = np.isin(graph.ends[:, 1], fragments)
        ends = np.sort(np.searchsorted(fragments, graph.ends[is_inner]), axis=1)
        total, edges, inner_order = (column[is_inner] for column in (graph.total, graph.edges, order))
        is_waiting = self._touch_outside(group, fragments, faces)
        absorbed_below = min(rules.min_sizes) if rules.absorb else 0
        roots = merge_in_place(
            ends.reshape(-1), total, edges, inner_order, sizes, is_waiting, float(rules.threshold), absorbed_below
        )

        is_root = roots == np.arange(len(roots))
        is_object = is_root & ~is_waiting & (sizes >= np.array(rules.min_sizes)[layers])
        fates = np.where(is_waiting, -fragments, np.cumsum(is_object) * is_object)[roots]
        is_left = is_root & is_waiting
        is_open = (edges > 0) & is_waiting[ends].all(axis=1)
        leaving = RegionGraph(*(column[~is_inner] for column in graph))
        undecided = RegionGraph(fragments[ends[is_open]], total[is_open], edges[is_open])
        rest = Subgraph(
            fragments[is_left],
            sizes[is_left],
            layers[is_left],
            faces[is_left],
            _concatenated([undecided, leaving]),
            np.concatenate([inner_order[is_open], order[~is_inner]]),
        )
        return Merged(fragments, fates, [*counts, int(is_object.sum())], rest)

    def objects(self, block: int, read: Callable[[int, int], Merged]) -> np.ndarray:
        """Return the id of the object of each of a block's fragments, after a 0 for the background.

        `read` gives what was merged in a group, by its level and its number. The ids of all objects count from 1.
        """
        place = tuple(map(int, np.unravel_index(block, self.grid)))
        chain = [read(level, self._number(level, place)) for level in range(self.levels)]
        first, stop = np.searchsorted(chain[0].fragments, [block << BLOCK_BITS, (block + 1) << BLOCK_BITS])
        objects = -chain[0].fragments[first:stop]
        for level, merged in enumerate(chain):
            is_open = objects < 0
            fates = merged.fates[np.searchsorted(merged.fragments, -objects[is_open])]
            objects[is_open] = fates + (fates > 0) * self._objects_before(level, place, chain)
        return np.concatenate([[0], objects]).astype(np.uint64)

    def _objects_before(self, level: int, place: Point, chain: Sequence[Merged]) -> int:
        """Return how many objects come before those that the group around a block has finished at a level."""
        before = sum(chain[level].counts[:-1])
        for above in range(level + 1, self.levels):
            side = self._side(above)
            group = Box.of([side] * len(place)).shift([start // side * side for start in place]) & Box.of(self.grid)
            own_part = self.parts(above, group).index(self._number(above - 1, place))
            before += sum(chain[above].counts[:own_part])
        return before

    def _touch_outside(self, group: Box, fragments: np.ndarray, faces: np.ndarray) -> np.ndarray:
        """Return which fragments lie on a face between the group and another."""
        touches = np.zeros(len(fragments), bool)
        for axis, places in enumerate(np.unravel_index(fragments >> BLOCK_BITS, self.grid)):
            if group.start[axis] > 0:
                touches |= (places == group.start[axis]) & (faces & (1 << 2 * axis) != 0)
            if group.stop[axis] < self.grid[axis]:
                touches |= (places == group.stop[axis] - 1) & (faces & (2 << 2 * axis) != 0)
        return touches

    def _side(self, level: int) -> int:
        """Return the blocks along each side of a group. At the level before the first, each block is one."""
        return FIRST_GROUP_SIDE << level if level >= 0 else 1

    def _number(self, level: int, place: Point) -> int:
        """Return the number of the group around the block at that place."""
        side = self._side(level)
        return int(
            np.ravel_multi_index([start // side for start in place], [-(-length // side) for length in self.grid])
        )
