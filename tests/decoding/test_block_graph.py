"""Merging blocks in ever larger groups gives the objects that merging the whole graph gives."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from references import generators

from voxmill.decoding.agglomeration import RegionGraph, merge_by_mean, numbered
from voxmill.decoding.block_graph import MergeRules, Piece, Subgraph
from voxmill.images.joining import BlockGraph, blocks_touching, merge_graphs
from voxmill.pipeline.blockwise import PhasesInMemory
from voxmill.volumes.box import Box


def subgraphs_of(fragments, affinities, block):
    whole = Box.of(fragments.shape)
    cores = list(whole.blocks(block))
    pieces = [Piece.of(fragments[None], core, affinities, ceiling=1) for core in cores]
    subgraphs = []
    for number, core in enumerate(cores):
        following = {}
        for axis, offset in enumerate(np.diag(block).tolist()):
            for other, _ in blocks_touching(whole.shape, block, core.shift(offset)):
                following[axis] = other, pieces[other]
        subgraphs.append(Subgraph.of_piece(number, pieces[number], following))
    return subgraphs


def merged_at_once(subgraphs, threshold, min_size, absorb):
    fragments = np.concatenate([[0], *(subgraph.fragments for subgraph in subgraphs)])
    sizes = np.concatenate([[0], *(subgraph.sizes for subgraph in subgraphs)])
    ends, total, edges = map(np.concatenate, zip(*(subgraph.graph for subgraph in subgraphs)))
    graph = RegionGraph(np.searchsorted(fragments, ends), total, edges)
    return numbered(merge_by_mean(graph, sizes, threshold, min_size * absorb), sizes, min_size)[1:]


@settings(max_examples=25)
@given(
    generators,
    st.sampled_from([((37, 70), (4, 4)), ((18, 9, 28), (2, 3, 3))]),
    st.sampled_from([4, 2**20]),
    st.floats(0.2, 0.7),
    st.integers(0, 12),
    st.booleans(),
)
def test_the_objects_are_those_of_the_whole_graph(rng, sides, levels, threshold, min_size, absorb):
    """With few levels of affinity, most means are tied."""
    shape, block = sides
    fragments = rng.integers(0, 9, shape)
    affinities = rng.integers(0, levels + 1, (len(shape), *shape)) / levels
    subgraphs = subgraphs_of(fragments, affinities, block)
    graph = BlockGraph(shape, block, subgraphs.__getitem__, MergeRules(threshold, [min_size], absorb))
    (objects,) = merge_graphs(PhasesInMemory(), [graph])
    ours = np.concatenate([objects(number)[1:] for number in range(len(subgraphs))])
    theirs = merged_at_once(subgraphs, threshold, min_size, absorb)
    np.testing.assert_array_equal(np.unique(ours), np.unique(theirs))
    np.testing.assert_array_equal(ours == 0, theirs == 0)
    assert len(set(zip(ours, theirs))) == len(set(ours))
