"""One id for each object across blocks that were decoded apart."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from voxmill.decoding.graph import RegionGraph, merge_by_mean, numbered
from voxmill.volumes.box import Box
from voxmill.volumes.ids import ranked


class Piece(NamedTuple):
    """A block's fragments, numbered from 1 through all its layers."""

    ids: np.ndarray
    """`(layers, *shape)`."""
    sizes: np.ndarray
    layers: np.ndarray
    """Each fragment's."""
    inner: RegionGraph
    below: list[np.ndarray]
    above: list[np.ndarray]
    """For each axis and layer: the affinities across the block's first face, and its last, as it sees them."""

    @staticmethod
    def of(fragments: np.ndarray, core: Box, affinities: np.ndarray | None, ceiling: float) -> "Piece":
        """From a block with its context. Without `affinities`, an edge has 1 within a fragment and 0 between two.

        No mean between its own fragments is above the `ceiling`.
        """
        ids, counts = np.zeros((len(fragments), *core.shape), np.int32), list[int]()
        for layer, own in zip(ids, fragments):
            layer[...] = (ranks := ranked(own[core.index])) + np.int32(sum(counts)) * (ranks != 0)
            counts.append(int(ranks.max()))

        def face(axis: int, place: int) -> np.ndarray:
            """Of the edges that end at that place."""
            at = (core.index[1:][:axis], core.index[1:][axis + 1 :])
            before, after = (np.clip(n, 0, fragments.shape[1 + axis] - 1) for n in (place - 1, place))
            if affinities is not None:
                return affinities[axis][*at[0], before, *at[1]][None].astype(np.float32)
            return fragments[:, *at[0], before, *at[1]] == fragments[:, *at[0], after, *at[1]]

        inner = RegionGraph.within(ids[0], affinities[core.index]) if affinities is not None else RegionGraph.pooled([])
        inner = inner._replace(total=np.minimum(inner.total, ceiling * inner.edges))
        below, above = ([face(axis, place) for axis, place in enumerate(side)] for side in (core.start, core.stop))
        return Piece(ids, np.bincount(ids.ravel())[1:], np.repeat(range(len(counts)), counts), inner, below, above)

    def across(self, following: "Piece", axis: int) -> RegionGraph:
        """Of the face with that block, whose fragments count on from these."""
        theirs = following.ids.take(0, 1 + axis)
        affinities = np.add(self.above[axis], following.below[axis], dtype=np.float32) / 2
        return RegionGraph.between(self.ids.take(-1, 1 + axis), theirs + len(self.sizes) * (theirs != 0), affinities)


class Links(NamedTuple):
    """What merging needs of a block."""

    sizes: np.ndarray
    layers: np.ndarray
    graphs: dict[int, RegionGraph]
    """Within it, and with each block that follows it, by their numbers."""


class Ids(NamedTuple):
    firsts: np.ndarray
    """How many fragments come before each block's."""
    objects: np.ndarray

    def of(self, block: int, fragments: np.ndarray) -> np.ndarray:
        own = self.objects[self.firsts[block] : self.firsts[block + 1] + 1].copy()
        own[0] = 0
        return own[fragments]


def merge_blocks(blocks: Sequence[Links], threshold: float, min_sizes: Sequence[int], absorb: bool) -> Ids:
    """`min_sizes` are by layer. Smaller objects are removed, unless a neighbour may `absorb` them."""
    firsts = np.cumsum([0, *(len(block.sizes) for block in blocks)])

    def placed(number: int, other: int, graph: RegionGraph) -> RegionGraph:
        own = len(blocks[number].sizes)
        return graph._replace(ends=graph.ends + np.where(graph.ends > own, firsts[other] - own, firsts[number]))

    graph = RegionGraph.pooled(placed(n, *pair) for n, block in enumerate(blocks) for pair in block.graphs.items())
    sizes, layers = (np.concatenate([[0], *own]).astype(np.int64) for own in zip(*(block[:2] for block in blocks)))
    roots = merge_by_mean(graph, sizes, threshold, min(min_sizes) * absorb)
    return Ids(firsts, numbered(roots, sizes, np.array(min_sizes)[layers]))
