"""Fragments, merged by the mean affinity of the edges between them (Funke et al., TPAMI 2019)."""

import heapq
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from voxmill.compiled import compiled
from voxmill.volumes.box import Box, edge_ends
from voxmill.volumes.ids import ranked


class RegionGraph(NamedTuple):
    """A row for each pair of fragments that touch."""

    ends: np.ndarray
    total: np.ndarray
    """Of the affinities between them."""
    edges: np.ndarray

    @staticmethod
    def between(one: np.ndarray, other: np.ndarray, affinities: np.ndarray) -> "RegionGraph":
        """From the fragments at both ends of those edges."""
        kept = (one != other) & (one != 0) & (other != 0)
        ends = np.stack([one[kept], other[kept]], axis=1).astype(np.int64)
        return RegionGraph.pooled([RegionGraph(ends, affinities[kept].astype(np.float64), np.ones(len(ends)))])

    @staticmethod
    def within(fragments: np.ndarray, affinities: np.ndarray) -> "RegionGraph":
        """`affinities` are those with the next voxel along each axis."""
        ends = (edge_ends(fragments.shape, step) for step in np.eye(fragments.ndim, dtype=int).tolist())
        return RegionGraph.pooled(
            RegionGraph.between(fragments[a], fragments[b], own[a]) for (a, b), own in zip(ends, affinities)
        )

    @staticmethod
    def pooled(parts: Iterable["RegionGraph"]) -> "RegionGraph":
        ends, total, edges = map(
            np.concatenate, zip(RegionGraph(np.empty((0, 2), np.int64), np.empty(0), np.empty(0)), *parts)
        )
        low = np.minimum(*ends.T)
        high = np.maximum(*ends.T)
        base = int(high.max(initial=0)) + 1
        pairs, rank = np.unique(low * base + high, return_inverse=True)
        return RegionGraph(np.stack(np.divmod(pairs, base), axis=1), np.bincount(rank, total), np.bincount(rank, edges))


def merge_by_mean(graph: RegionGraph, sizes: np.ndarray, threshold: float, absorbed_below: int = 0) -> np.ndarray:
    """For each fragment, one that stands for its object. The highest mean is merged first, while above the threshold.

    Objects of fewer voxels than `absorbed_below` then go on, to their best neighbours.

    >>> graph = RegionGraph(np.array([[1, 2], [1, 3], [2, 3]]), total=np.array([0.9, 0.8, 0.3]), edges=np.array([1.0, 1, 3]))
    >>> merge_by_mean(graph, np.ones(4), threshold=0.5).tolist()
    [0, 1, 1, 3]
    """
    total, edges = (np.array(values, np.float64) for values in (graph.total, graph.edges))
    return _merge(graph.ends.ravel().copy(), total, edges, sizes.astype(np.int64), float(threshold), absorbed_below)


@compiled
def _merge(
    ends: np.ndarray, total: np.ndarray, edges: np.ndarray, sizes: np.ndarray, threshold: float, absorbed_below: int
) -> np.ndarray:
    """Row `r` has the ends `2r` and `2r + 1`. Those at a fragment are a linked list; the shorter of two is moved."""
    count = len(sizes)
    parents = np.arange(count)
    degrees = np.zeros(count)
    first = np.full(count, -1)
    following = np.full(len(ends), -1)
    for end, fragment in enumerate(ends):
        following[end] = first[fragment]
        first[fragment] = end
        degrees[fragment] += 1
    rows = {ends[2 * row] * count + ends[2 * row + 1]: row for row in range(len(total))}
    queue = [(-total[row] / edges[row], row) for row in range(len(total))]
    heapq.heapify(queue)
    while queue:
        cost, row = heapq.heappop(queue)
        kept = ends[2 * row]
        gone = ends[2 * row + 1]
        if not edges[row] or cost != -total[row] / edges[row]:
            continue
        if -cost <= threshold and min(sizes[kept], sizes[gone]) >= absorbed_below:
            continue
        kept, gone = (kept, gone) if degrees[kept] >= degrees[gone] else (gone, kept)
        parents[gone] = kept
        edges[row] = 0
        end = first[gone]
        sizes[kept] += sizes[gone]
        while end >= 0:
            moved = end // 2
            other = ends[end ^ 1]
            after = following[end]
            rows.pop(min(gone, other) * count + max(gone, other), 0)
            if edges[moved]:
                twin = rows.setdefault(min(kept, other) * count + max(kept, other), moved)
                if twin == moved:
                    ends[end] = kept
                    following[end] = first[kept]
                    first[kept] = end
                    degrees[kept] += 1
                else:
                    total[twin] = total[twin] + total[moved]
                    edges[twin] = edges[twin] + edges[moved]
                    edges[moved] = 0
                    heapq.heappush(queue, (-total[twin] / edges[twin], twin))
            end = after
    while (parents[parents] != parents).any():
        parents = parents[parents]
    return parents


def numbered(roots: np.ndarray, sizes: np.ndarray, min_size: np.ndarray | int) -> np.ndarray:
    """For each fragment its object's id, from 1, or 0 if that has too few voxels.

    >>> numbered(np.array([0, 3, 2, 3]), np.array([0, 2, 4, 3]), min_size=5).tolist()
    [0, 1, 0, 1]
    """
    kept = np.bincount(roots, sizes, len(roots)) >= np.maximum(min_size, 1)
    kept[0] = False
    return (np.cumsum(kept) * kept).astype(np.uint64)[roots]


# One id for each object across blocks that were decoded apart.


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
        ids = np.zeros((len(fragments), *core.shape), np.int32)
        counts = list[int]()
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
