"""The memory and the time for merging a generated graph of fragments in levels, as the stage `segment` does.

The fragments are cubes on a lattice, 12³ to a block, and the objects are a Voronoi tessellation with cells of about 300
fragments, crossed by tubes that span the whole volume. Noise lets the affinities within objects and between them
overlap. A smaller graph is also merged at once, to compare the objects. 10⁸ edges take five minutes and 4 GB in TMPDIR.

.venv/bin/python benchmarks/merging.py [EDGES]
"""

import math
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from voxmill.decoding.agglomeration import RegionGraph, merge_by_mean, numbered
from voxmill.decoding.block_graph import BLOCK_BITS, Hierarchy, MergeRules, Subgraph
from voxmill.images.joining import BlockGraph, merge_graphs
from voxmill.pipeline.blockwise import Phases, read_block_result

SIDE = 12
FRAGMENTS_IN_CELL = 300
TUBE_SPACING = 9
RULES = MergeRules(threshold=0.4, min_sizes=[100], absorb=True)


def generated_graph(edges):
    blocks = round((edges / 3) ** (1 / 3) / SIDE + 0.49)
    grid = (blocks,) * 3
    length = blocks * SIDE
    cells = KDTree(np.random.default_rng(0).random((length**3 // FRAGMENTS_IN_CELL, 3)) * length)

    def subgraph(number):
        rng = np.random.default_rng(number)
        within = np.indices((SIDE + 1,) * 3)
        places = within + SIDE * np.reshape(np.unravel_index(number, grid), (3, 1, 1, 1))
        objects = cells.query(np.moveaxis(places, 0, -1))[1]
        is_in_tube = (places[1:] % TUBE_SPACING < 2).all(axis=0)
        objects[is_in_tube] = -1 - (places[1] // TUBE_SPACING * length + places[2] // TUBE_SPACING)[is_in_tube]
        block_numbers = np.ravel_multi_index(places // SIDE, grid, mode="clip")
        ids = (block_numbers << BLOCK_BITS) + 1 + np.ravel_multi_index(within % SIDE, (SIDE,) * 3)
        own = (slice(SIDE),) * 3
        ends = []
        are_alike = []
        faces = np.zeros((SIDE,) * 3, np.uint8)
        for axis in range(3):
            following = (*own[:axis], slice(1, None), *own[axis + 1 :])
            exists = places[axis][following] < length
            ends.append(np.column_stack([ids[own][exists], ids[following][exists]]))
            are_alike.append((objects[own] == objects[following])[exists])
            for bit, place in enumerate((0, SIDE - 1), start=2 * axis):
                faces[within[axis][own] == place] |= 1 << bit
        are_alike = np.concatenate(are_alike)
        contact = rng.integers(1, 200, len(are_alike)).astype(float)
        means = np.rint(256 * rng.normal(np.where(are_alike, 0.7, 0.15), 0.15).clip(0, 1)) / 256
        graph = RegionGraph(np.concatenate(ends), means * contact, contact)
        return Subgraph.of_block(number, rng.integers(25, 1500, SIDE**3), np.zeros(SIDE**3), faces.ravel(), graph)

    return BlockGraph(grid, (1, 1, 1), subgraph, RULES), 3 * length**2 * (length - 1)


def compare_with_merging_at_once(edges):
    graph, edges = generated_graph(edges)
    blocks = range(math.prod(graph.grid))
    with tempfile.TemporaryDirectory() as folder:
        (objects,) = merge_graphs(Phases(Path(folder)), [graph])
        ours = np.concatenate([objects(number)[1:] for number in blocks])
    parts = list(map(graph.subgraph, blocks))
    fragments = np.concatenate([[0], *(part.fragments for part in parts)])
    sizes = np.concatenate([[0], *(part.sizes for part in parts)])
    ends, total, contact = map(np.concatenate, zip(*(part.graph for part in parts)))
    roots = merge_by_mean(RegionGraph(np.searchsorted(fragments, ends), total, contact), sizes, RULES.threshold, 100)
    theirs = numbered(roots, sizes, 100)[1:]
    are_same = len(np.unique(ours * len(ours) + theirs)) == ours.max() == theirs.max()
    print(f"With {edges:,} edges, the {ours.max():,} objects are {'' if are_same else 'NOT '}those of merging at once.")


def measure(edges):
    graph, edges = generated_graph(edges)
    started = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        (objects,) = merge_graphs(Phases(Path(folder)), [graph])
        count = max(objects(number).max() for number in range(math.prod(graph.grid)))
        gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        minutes = (time.process_time() - started) / 60
        print(
            f"{edges:,} edges make {count:,} objects, in {gib:.2f} GiB and {minutes:.1f} minutes with generating them."
        )
        for level in range(Hierarchy(graph.grid).levels):
            left = sum(len(read_block_result(file).rest.order) for file in Path(folder).glob(f"*/merge-{level}/*"))
            print(f"  Level {level} leaves {left / edges:.1%} of the edges.")


if __name__ == "__main__":
    measure(float(sys.argv[1]) if sys.argv[1:] else 1e8)
    compare_with_merging_at_once(3e6)
