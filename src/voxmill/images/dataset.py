"""The data that a network is trained on: the stage `targets`, and the batches for training and validation.

The task's targets for a dataset are computed once, for all runs that share them. A run then draws its patches from
the prepared arrays and those targets.
"""

import itertools
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from voxmill.images.context import ImageContext
from voxmill.images.plan import PlannedItem
from voxmill.images.results import Draft
from voxmill.io import store
from voxmill.io.completeness import check_complete
from voxmill.sampling.batch import Batch
from voxmill.sampling.centring import centred
from voxmill.sampling.item import Item
from voxmill.sampling.patches import Example, Patches
from voxmill.sampling.random_location import CELL, Anchors, RandomPatches, count_cells
from voxmill.volumes.box import Box, Point, round_up
from voxmill.volumes.tiling import CHUNK
from voxmill.volumes.volume import ChunkCache, Volume

if TYPE_CHECKING:
    from voxmill.models.receptive_field import ReceptiveField

VALIDATION_PATCHES = 32

log = logging.getLogger(__name__)


class StoredTargets(NamedTuple):
    """An item with its stored targets, and what was counted in them."""

    item: Item
    counts: np.ndarray
    """The task's counts of its classes, for the loss weights."""
    cells: np.ndarray
    """For each cell of a coarse grid, the voxels that can anchor a patch: the known ones, then those of each class."""


class TargetCounts(NamedTuple):
    """The names of the target images, and the counts of `StoredTargets`, for one block."""

    images: list[str]
    counts: np.ndarray
    cells: np.ndarray


def targets(context: ImageContext, result: Path) -> None:
    """Compute and store the task's targets for each item of a dataset, block by block."""
    task = context.settings.task
    phases = context.phases

    def compute(block: tuple[PlannedItem, Box]) -> TargetCounts:
        planned, box = block
        item = context.prepared.open_labels(planned)
        stored = task.targets(item, box)
        for name, values in stored.items():
            Draft(phases, Path(planned.name, name), item.labels.shape, item.geometry).write(box, values)
        return TargetCounts(list(stored), task.count(stored), count_cells(item, box, task.members))

    counted = zip(context.blocks, phases.each("compute", context.blocks, compute))
    store.create_group(result)
    totals = []
    for item, item_blocks in itertools.groupby(counted, key=lambda pair: pair[0][0]):
        parts = [(box, part) for (_, box), part in item_blocks]
        totals.append(_finish_targets(result / item.name, item.region.shape, parts))
    item_counts, item_voxels = zip(*totals)
    known, *by_class = np.sum(item_voxels, axis=0)
    task.check_counts(context.job.dataset, np.sum(item_counts, axis=0))
    annotation = context.items[0].annotation
    annotated = [(name, voxels) for name, voxels in zip(task.class_names, by_class) if annotation.covers(name)]
    if shares := [f"{100 * voxels / known:.3g}% {name}" for name, voxels in annotated if name]:
        log.info("%s is %s.", context.job.dataset, ", ".join(shares))
    log.debug("Wrote the targets of %s to %s.", context.job.dataset, context.job.shared)


def open_targets(item: Item, path: Path) -> StoredTargets:
    """Return an item with the targets that are stored at `path`."""
    group: Any = store.open_group(path)
    stored = {name: store.open_image(path / name) for name in group.attrs["images"]}
    return StoredTargets(
        replace(item, targets=stored), np.array(group.attrs["counts"]), store.open_array(path, "cells")[...]
    )


def open_patches(context: ImageContext, positions: range, readers: int = 1) -> RandomPatches:
    """Return the source of random training patches, for a network whose output covers all of its input.

    Args:
        context: The job's context.
        positions: Which samples of each batch to draw.
        readers: How many processes will draw them. They share data that fit in memory, but not a cache.
    """
    task = context.settings.task
    training = context.settings.training
    geometry = context.run.geometry
    assert training.patch
    examples, stored = _open(context, "train")
    limit = training.memory_mib * 2**20
    fits = sum(example.nbytes for example in examples) <= limit
    hold = Volume.in_memory if fits else ChunkCache(limit // readers, CHUNK[geometry.axes]).through
    held = (_normalised(context, example, hold) for example in examples)
    examples = [replace(example, item=example.item.narrowed()) if fits else example for example in held]

    counts = np.sum([item_targets.counts for item_targets in stored], axis=0)
    cells = [item_targets.cells for item_targets in stored]
    patches = Patches(examples, tuple(training.patch), (0,) * geometry.ndim, context.normalisation, task, counts)
    anchors = Anchors(cells, _density(context, examples, cells), task.members, training.favour_rare or 0)
    augmentation = training.augment.on(geometry, task.swappable(geometry))
    return RandomPatches(patches, anchors, augmentation, positions, training.seed, _one_blas_thread)


def validation_batches(context: ImageContext, patches: Patches, receptive_field: "ReceptiveField") -> list[Batch]:
    """Return the fixed batches of validation patches on which the validation loss is measured."""
    training = context.settings.training
    shape = np.array(patches.shape)
    examples, _ = _open(context, "validation")
    held_back = [_normalised(context, example, lambda volume: volume) for example in examples]
    if receptive_field.step:
        # Padding counts in the mean, so patches larger than the data would make the loss look lower than it is.
        largest = np.max([example.item.labels.shape for example in held_back], axis=0)
        shape += np.minimum(round_up((largest - shape).tolist(), receptive_field.step), 0)
    fixed = replace(patches, examples=held_back, shape=tuple(shape.tolist()))
    return fixed.tiling(training.samples_at_once, VALIDATION_PATCHES)


def _finish_targets(path: Path, shape: Point, parts: list[tuple[Box, TargetCounts]]) -> tuple[np.ndarray, np.ndarray]:
    """Store the counts of an item's blocks beside its targets, and return its counts and the sums of its cells."""
    group = store.create_group(path)
    cell = CELL[len(shape)]
    first = parts[0][1]
    grid_shape = -(-np.array(shape) // cell)
    cells = np.zeros((len(first.cells), *grid_shape), np.int32)
    for box, part in parts:
        first_cell = np.floor_divide(box.start, cell).tolist()
        cells[Box.of(part.cells.shape[1:]).shift(first_cell).index] = part.cells
    store.create_array(path, "cells", data=cells)
    for name in first.images:
        check_complete(path / name)
    total = np.sum([part.counts for _, part in parts], axis=0)
    group.attrs.update({"images": first.images, "counts": total.tolist()})
    return total, cells.reshape(len(cells), -1).sum(axis=1)


def _normalised(context: ImageContext, example: Example, hold: Callable[[Volume], Volume]) -> Example:
    """Return the example with its arrays held in memory or in a cache, in their stored types, and its raw scaled."""
    held = example.map(hold)
    scaling = context.normalisation.scaling
    return replace(held, raw=scaling.apply(example.raw, held.raw)) if scaling else held


def _density(context: ImageContext, examples: list[Example], cells: list[np.ndarray]) -> list[float]:
    """Return the relative chance that a known voxel of each example is drawn. Without weights, all are alike."""
    datasets = context.run.datasets
    known = Counter[str]()
    if not any(dataset.weight for dataset in datasets.values()):
        return [1.0] * len(examples)
    for example, counts in zip(examples, cells):
        known[example.dataset] += int(counts[0].sum())
    return [(datasets[example.dataset].weight or 1) / known[example.dataset] for example in examples]


def _open(context: ImageContext, split: str) -> tuple[list[Example], list[StoredTargets]]:
    """Open the prepared arrays and the stored targets of each item of a split."""
    examples = []
    stored = []
    keys = {
        name: context.run.targets_key(dataset)
        for name, dataset in context.run.datasets.items()
        if dataset.split == split
    }
    for dataset, planned in context.run.items(split):
        stored.append(
            open_targets(
                context.prepared.open_labels(planned), context.plan.paths.targets(keys[dataset]) / planned.name
            )
        )
        # Only a patch that is much reduced reaches further than this, and then sees a mirror image.
        reach = [max(context.settings.training.patch or [0])] * planned.geometry.ndim
        seen = planned.region if context.means else planned.region.grow(reach) & planned.context
        seen &= planned.inputs["raw"].prepared_box
        raw, *further = (context.prepared.open(planned, role, seen) for role in ("raw", *planned.further))
        corner = planned.region.relative_to(seen).start
        arrays = dict(zip(planned.further, further))
        examples.append(
            Example(dataset, centred(raw, context.means.get("raw")), stored[-1].item, corner, arrays, planned.name)
        )
    return examples, stored


def _one_blas_thread() -> AbstractContextManager:
    """Return a context in which BLAS uses one thread.

    A sample's matrix products are small, and threads that spin after them would take the cores from training.
    """
    return _thread_pools().limit(limits=1, user_api="blas")


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
