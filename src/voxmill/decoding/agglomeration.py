"""Agglomeration: merging fragments by the mean affinity of the edges between them (Funke et al., TPAMI 2019).

`voxmill.decoding.block_graph` does the same merging across blocks that were decoded apart.
"""

import heapq
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from voxmill.compiled import compiled
from voxmill.volumes.box import edge_ends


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
    fewer voxels than `absorbed_below` then go on to merge with their best neighbours. Ties go to the earlier row.

    >>> ends = np.array([[1, 2], [1, 3], [2, 3]])
    >>> graph = RegionGraph(ends, total=np.array([0.9, 0.8, 0.3]), edges=np.array([1.0, 1, 3]))
    >>> merge_by_mean(graph, np.ones(4), threshold=0.5).tolist()
    [0, 1, 1, 3]
    """
    total, edges = (np.array(values, np.float64) for values in (graph.total, graph.edges))
    order = np.arange(len(total))
    is_waiting = np.zeros(len(sizes), bool)
    ends = graph.ends.ravel().copy()
    return merge_in_place(
        ends, total, edges, order, sizes.astype(np.int64), is_waiting, float(threshold), absorbed_below
    )


@compiled
def merge_in_place(
    ends: np.ndarray,
    total: np.ndarray,
    edges: np.ndarray,
    order: np.ndarray,
    sizes: np.ndarray,
    is_waiting: np.ndarray,
    threshold: float,
    absorbed_below: int,
) -> np.ndarray:
    """Do the work of `merge_by_mean`, and leave the merged graph in the arrays. A row that is gone has no edges.

    Row `r` has the ends `2r` and `2r + 1`, the lower fragment first. The ends at a fragment are a linked list, and a
    merge moves the shorter one. Of rows with the same mean, that with the lower `order` comes first.

    A fragment that `is_waiting` depends on a part of the graph that is not here. It is not merged, and an object whose
    turn it is to merge with it begins to wait too.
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
    queue = [(-total[row] / edges[row], order[row], row) for row in range(len(total))]
    heapq.heapify(queue)
    while queue:
        cost, _, row = heapq.heappop(queue)
        kept = ends[2 * row]
        gone = ends[2 * row + 1]
        if not edges[row] or cost != -total[row] / edges[row]:
            continue
        if -cost <= threshold and min(sizes[kept], sizes[gone]) >= absorbed_below:
            continue
        if is_waiting[kept] or is_waiting[gone]:
            is_waiting[kept] = True
            is_waiting[gone] = True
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
                    order[twin] = min(order[twin], order[moved])
                    total[twin] = total[twin] + total[moved]
                    edges[twin] = edges[twin] + edges[moved]
                    edges[moved] = 0
                    heapq.heappush(queue, (-total[twin] / edges[twin], order[twin], twin))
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
