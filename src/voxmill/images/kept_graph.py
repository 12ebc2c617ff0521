"""The graph of the fragments that are kept beside a segmentation, and further segmentations that are made of it.

The graph is a Zarr group of plain arrays, whose rows are in the order of the blocks that were decoded.
"""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from voxmill.decoding.agglomeration import RegionGraph
from voxmill.decoding.block_graph import BLOCK_BITS, MergeRules, Subgraph
from voxmill.images.context import ImageContext
from voxmill.images.joining import BlockGraph, Lookup, blocks_touching, merge_graphs
from voxmill.images.results import FRAGMENTS, GRAPH, Draft, EarlierResults, fill_scales, find_up_to_date, stored_key
from voxmill.io import store
from voxmill.pipeline.hashing import digest
from voxmill.pipeline.jobs import MERGE_PHASE
from voxmill.volumes.box import Box

ROWS_IN_CHUNK = 2**16
BLOCKS_WRITTEN_AT_ONCE = 256


def write_graph(path: Path, graph: BlockGraph, objects: Lookup, zarr_format: int) -> None:
    """Write the nodes and the edges of a graph, and the object that each node belongs to."""
    store.create_group(path, zarr_format)
    rules = graph.rules
    store.set_facts(path, block=graph.block, threshold=rules.threshold, min_sizes=rules.min_sizes, absorb=rules.absorb)

    def rows(number: int) -> dict[str, np.ndarray]:
        subgraph = graph.subgraph(number)
        return {
            "nodes": subgraph.fragments.astype(np.uint64),
            "voxels": subgraph.sizes,
            "faces": subgraph.faces,
            "objects": objects(number)[1:],
            "edges": subgraph.graph.ends.astype(np.uint64),
            "affinity_sum": subgraph.graph.total.astype(np.float64),
            "contact": subgraph.graph.edges.astype(np.int64),
            "rows_in_block": np.array([[len(subgraph.fragments), len(subgraph.order)]]),
        }

    _write_arrays(path, map(rows, range(math.prod(graph.grid))), zarr_format)


def _write_arrays(group: Path, blocks: Iterator[dict[str, np.ndarray]], zarr_format: Any) -> None:
    """Write arrays whose rows are those of all blocks in turn, without holding all."""
    arrays: dict[str, zarr.Array] = {}
    while batch := list(itertools.islice(blocks, BLOCKS_WRITTEN_AT_ONCE)):
        for name in batch[0]:
            rows = np.concatenate([block[name] for block in batch])
            if name not in arrays:
                layout: Any = {"shape": (0, *rows.shape[1:]), "chunks": (ROWS_IN_CHUNK, *rows.shape[1:])}
                layout |= {"dtype": rows.dtype, "zarr_format": zarr_format, "config": store.ALL_CHUNKS}
                arrays[name] = zarr.create_array(group / name, overwrite=True, **layout)
            arrays[name].append(rows)


def open_graph(item: Path, threshold: float) -> BlockGraph:
    """Open the graph in an item's group, to be merged with that threshold."""
    facts = store.read_facts(item / GRAPH)

    @lru_cache(maxsize=1)
    def opened() -> tuple[dict[str, Any], np.ndarray]:
        names = ("voxels", "faces", "edges", "affinity_sum", "contact")
        counts = store.open_array(item / GRAPH, "rows_in_block")[...]
        firsts = np.cumsum([[0, 0], *counts], axis=0)
        return {name: store.open_array(item / GRAPH, name) for name in names}, firsts

    def subgraph(number: int) -> Subgraph:
        arrays, firsts = opened()
        nodes, edges = (slice(*ends) for ends in firsts[number : number + 2].T.tolist())
        ends = arrays["edges"][edges].astype(np.int64)
        graph = RegionGraph(ends, arrays["affinity_sum"][edges], arrays["contact"][edges].astype(np.float64))
        sizes = arrays["voxels"][nodes]
        return Subgraph.of_block(number, sizes, np.zeros_like(sizes), arrays["faces"][nodes], graph)

    rules = MergeRules(threshold, facts["min_sizes"], facts["absorb"])
    return BlockGraph(store.open_image(item / FRAGMENTS).shape, tuple(facts["block"]), subgraph, rules)


def agglomerate(context: ImageContext) -> list[Path]:
    """Write a segmentation for each further threshold that a dataset lacks, from its fragments and their graph."""
    phases = context.phases
    settings = context.run.settings.prediction
    results = context.folder.predictions(context.dataset.name)
    wanted = {
        f"{item.name}/segmentation_{threshold:g}".removeprefix("/"): (item, threshold)
        for item in context.items
        for threshold in settings.thresholds or ()
    }
    paths = {name: [results / name, results / _objects_of(name)] for name in wanted}
    keys = {name: digest(stored_key((results / name).with_name("segmentation")), name) for name in wanted}
    delivery = context.folder.delivery(context.job.stage, context.dataset.name)
    up_to_date = find_up_to_date(phases, EarlierResults(delivery, paths, keys))
    missing = {name: pair for name, pair in wanted.items() if name not in up_to_date}
    graphs = [open_graph(results / item.name, threshold) for item, threshold in missing.values()]
    drafts = [
        Draft(phases, Path(name), item.region.shape, item.geometry, settings.zarr_format)
        for name, (item, _) in missing.items()
    ]
    lookups = merge_graphs(phases, graphs)
    phases.skip(MERGE_PHASE.format(""))

    def paint(block: tuple[int, Box]) -> None:
        place, box = block
        graph = graphs[place]
        ids = store.open_image((results / drafts[place].name).with_name(FRAGMENTS)).read(box)
        for number, core in blocks_touching(graph.shape, graph.block, box):
            index = (core & box).relative_to(box).index
            ids[index] = lookups[place](number)[ids[index] % 2**BLOCK_BITS]
        drafts[place].write(box, ids, store.create_scales)

    phases.each("paint", [(place, box) for place, draft in enumerate(drafts) for box in draft.blocks], paint)
    fill_scales(phases, drafts)
    places: dict[Path, Path] = {}
    for name, draft, graph, lookup in zip(missing, drafts, graphs, lookups):
        store.set_facts(draft.path, key=keys[name])
        objects = _objects_of(name)
        rows = ({objects.name: lookup(number)[1:]} for number in range(math.prod(graph.grid)))
        _write_arrays(phases.draft / objects.parent, rows, settings.zarr_format)
        places |= {phases.draft / path: results / path for path in (name, objects)}
    context.deliver(places, retained=[path for name in up_to_date for path in paths[name]])
    return [results / name for name in wanted]


def _objects_of(segmentation: str) -> Path:
    """Return the path of the array with the object of each node, for the segmentation of a threshold."""
    path = Path(segmentation)
    return path.with_name(GRAPH) / path.name.replace("segmentation", "objects")
