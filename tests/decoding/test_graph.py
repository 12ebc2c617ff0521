import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from references import generators

from voxmill.decoding.agglomeration import RegionGraph, merge_by_mean
from voxmill.decoding.mutex_watershed import next_voxel_affinities
from voxmill.targets import affinities


def merged_by_loop(fragments, edges, threshold, absorbed_below):
    """After each merge, all means are taken from the voxels again."""
    while True:
        between = {}
        for place, axis in itertools.product(np.ndindex(fragments.shape), range(2)):
            other = tuple(np.add(place, np.eye(2, dtype=int)[axis]))
            if other[axis] < fragments.shape[axis] and 0 != fragments[place] != fragments[other] != 0:
                between.setdefault(tuple(sorted((fragments[place], fragments[other]))), []).append(edges[axis][place])
        small = {id_ for id_ in np.unique(fragments) if (fragments == id_).sum() < absorbed_below}
        allowed = [(np.mean(own), pair) for pair, own in between.items() if np.mean(own) > threshold or small & {*pair}]
        if not allowed:
            return fragments
        kept, gone = max(allowed)[1]
        fragments = np.where(fragments == gone, kept, fragments)


@given(generators, st.floats(0.3, 0.7), st.integers(0, 6))
def test_merging_equals_a_loop_over_the_voxels(rng, threshold, absorbed_below):
    fragments, edges = rng.integers(0, 16, (5, 6)), rng.random((2, 5, 6))
    graph, sizes = RegionGraph.within(fragments, edges), np.bincount(fragments.ravel())
    ours = merge_by_mean(graph, sizes, threshold, absorbed_below)[fragments].ravel()
    theirs = merged_by_loop(fragments, edges, threshold, absorbed_below).ravel()
    np.testing.assert_array_equal(ours[:, None] == ours, theirs[:, None] == theirs)


@given(generators)
def test_offsets_may_point_either_way(rng):
    labels, backwards = rng.integers(1, 3, (4, 5)), [(0, 3), (0, -1), (-1, 0)]
    found = next_voxel_affinities(affinities(labels, backwards), backwards)
    np.testing.assert_array_equal(found, affinities(labels, [(1, 0), (0, 1)]))
    assert next_voxel_affinities(found, [(1, 0), (0, 2)]) is None
