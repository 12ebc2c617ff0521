"""Agglomeration: merging fragments by the mean affinity of the edges between them (Funke et al., TPAMI 2019).

The same merging gives each object one id across blocks that were decoded apart.
"""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from voxmill.compiled import compiled
from voxmill.volumes.box import Box, edge_ends
from voxmill.volumes.ids import ranked


class RegionGraph(NamedTuple):
    """A table with a row for each pair of fragments that touch."""

    ends: np.ndarray
    """The ids of the two fragments, in shape `(rows, 2)`."""
    total: np.ndarray
    """The sum of the affinities of the edges between the two."""
    edges: np.ndarray
    """The number of those edges."""

    @staticmethod
    def between(sources: np.ndarray, targets: np.ndarray, affinities: np.ndarray) -> "RegionGraph":
        """Return the graph of some edges, given the fragments at both their ends."""
        kept = (sources != targets) & (sources != 0) & (targets != 0)
        ends = np.stack([sources[kept], targets[kept]], axis=1).astype(np.int64)
        return RegionGraph.pooled([RegionGraph(ends, affinities[kept].astype(np.float64), np.ones(len(ends)))])

    @staticmethod
    def within(fragments: np.ndarray, affinities: np.ndarray) -> "RegionGraph":
        """Return the graph of an array of fragments. `affinities` are those with the next voxel along each axis."""
        graphs = []
        for offset, channel in zip(np.eye(fragments.ndim, dtype=int).tolist(), affinities):
            here, there = edge_ends(fragments.shape, offset)
            graphs.append(RegionGraph.between(fragments[here], fragments[there], channel[here]))
        return RegionGraph.pooled(graphs)

    @staticmethod
    def pooled(parts: Iterable["RegionGraph"]) -> "RegionGraph":
        """Return one graph of several, in which the rows of the same pair are added up."""
        empty = RegionGraph(np.empty((0, 2), np.int64), np.empty(0), np.empty(0))
        ends, total, edges = map(np.concatenate, zip(empty, *parts))
        low = np.minimum(*ends.T)
        high = np.maximum(*ends.T)
        base = int(high.max(initial=0)) + 1
        pairs, rank = np.unique(low * base + high, return_inverse=True)
        return RegionGraph(np.stack(np.divmod(pairs, base), axis=1), np.bincount(rank, total), np.bincount(rank, edges))


def merge_by_mean(graph: RegionGraph, sizes: np.ndarray, threshold: float, absorbed_below: int = 0) -> np.ndarray:
    """Merge fragments, and return for each the fragment that stands for its object.

    The pair with the highest mean affinity is merged first, for as long as that is above the threshold. Objects of
    fewer voxels than `absorbed_below` then go on to merge with their best neighbours.

    >>> ends = np.array([[1, 2], [1, 3], [2, 3]])
    >>> graph = RegionGraph(ends, total=np.array([0.9, 0.8, 0.3]), edges=np.array([1.0, 1, 3]))
    >>> merge_by_mean(graph, np.ones(4), threshold=0.5).tolist()
    [0, 1, 1, 3]
    """
    total, edges = (np.array(values, np.float64) for values in (graph.total, graph.edges))
    return _merge(graph.ends.ravel().copy(), total, edges, sizes.astype(np.int64), float(threshold), absorbed_below)


@compiled
def _merge(
    ends: np.ndarray, total: np.ndarray, edges: np.ndarray, sizes: np.ndarray, threshold: float, absorbed_below: int
) -> np.ndarray:
    """Do the work of `merge_by_mean`, changing the arrays in place.

    Row `r` has the ends `2r` and `2r + 1`. The ends at a fragment are a linked list, and a merge moves the shorter one.
    """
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
    """Return for each fragment its object's id, from 1, or 0 if the object has too few voxels.

    >>> numbered(np.array([0, 3, 2, 3]), np.array([0, 2, 4, 3]), min_size=5).tolist()
    [0, 1, 0, 1]
    """
    kept = np.bincount(roots, sizes, len(roots)) >= np.maximum(min_size, 1)
    kept[0] = False
    return (np.cumsum(kept) * kept).astype(np.uint64)[roots]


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


class Links(NamedTuple):
    """What merging needs of a block."""

    sizes: np.ndarray
    layers: np.ndarray
    graphs: dict[int, RegionGraph]
    """The graph within the block, and that with each block that follows it, by the blocks' numbers."""


class Ids(NamedTuple):
    """The id of the object of each fragment, through all blocks."""

    firsts: np.ndarray
    """How many fragments come before each block's."""
    objects: np.ndarray

    def of(self, block: int, fragments: np.ndarray) -> np.ndarray:
        """Replace the fragments of a block by the ids of their objects."""
        objects = self.objects[self.firsts[block] : self.firsts[block + 1] + 1].copy()
        objects[0] = 0
        return objects[fragments]


def merge_blocks(blocks: Sequence[Links], threshold: float, min_sizes: Sequence[int], absorb: bool) -> Ids:
    """Merge the fragments of all blocks into objects.

    `min_sizes` are by layer. Smaller objects are removed, unless a neighbour may `absorb` them.
    """
    firsts = np.cumsum([0, *(len(block.sizes) for block in blocks)])

    def placed() -> Iterator[RegionGraph]:
        """Yield all graphs, with their fragments numbered through all blocks."""
        for number, block in enumerate(blocks):
            count = len(block.sizes)
            for other, graph in block.graphs.items():
                shifts = np.where(graph.ends > count, firsts[other] - count, firsts[number])
                yield graph._replace(ends=graph.ends + shifts)

    graph = RegionGraph.pooled(placed())
    sizes = np.concatenate([[0], *(block.sizes for block in blocks)]).astype(np.int64)
    layers = np.concatenate([[0], *(block.layers for block in blocks)]).astype(np.int64)
    roots = merge_by_mean(graph, sizes, threshold, min(min_sizes) if absorb else 0)
    return Ids(firsts, numbered(roots, sizes, np.array(min_sizes)[layers]))
