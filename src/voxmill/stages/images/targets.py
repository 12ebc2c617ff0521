"""The task's targets for one dataset, computed once for all runs that share them."""

import itertools
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from voxmill.planning.images.plan import PlannedItem
from voxmill.sampling.anchors import CELL, count_cells
from voxmill.sampling.item import Item
from voxmill.stages.images.work import ImageContext
from voxmill.stages.images.writing import Draft
from voxmill.volumes import store
from voxmill.volumes.box import Box, Point
from voxmill.volumes.completeness import check_complete

log = logging.getLogger(__name__)


class StoredTargets(NamedTuple):
    item: Item
    counts: np.ndarray
    """Of its classes, for the weights."""
    cells: np.ndarray
    """Of the voxels that can anchor a patch."""


class TargetCounts(NamedTuple):
    """In one block."""

    images: list[str]
    counts: np.ndarray
    cells: np.ndarray


def targets(context: ImageContext, result: Path) -> None:
    task, phases = context.settings.task, context.phases

    def compute(block: tuple[PlannedItem, Box]) -> TargetCounts:
        (planned, box), item = block, context.open_labels(block[0])
        stored = task.targets(item, box)
        for name, values in stored.items():
            Draft(phases, Path(planned.name, name), item.labels.shape, item.geometry).write(box, values)
        return TargetCounts(list(stored), task.count(stored), count_cells(item, box, task.members))

    counted = zip(context.blocks, phases.each("compute", context.blocks, compute))
    store.create_group(result)
    parts = [
        _finish_targets(result / item.name, item.region.shape, [(box, part) for (_, box), part in own])
        for item, own in itertools.groupby(counted, key=lambda pair: pair[0][0])
    ]
    counts, (known, *by_class) = (np.sum(own, axis=0) for own in zip(*parts))
    task.check_counts(context.job.dataset, counts)
    annotated = [pair for pair in zip(task.class_names, by_class) if context.items[0].annotation.covers(pair[0])]
    if shares := [f"{100 * voxels / known:.3g}% {name}" for name, voxels in annotated if name]:
        log.info("%s is %s.", context.job.dataset, ", ".join(shares))
    log.debug("Wrote the targets of %s to %s.", context.job.dataset, context.job.shared)


def _finish_targets(path: Path, shape: Point, parts: list[tuple[Box, TargetCounts]]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the item's counts, and the sums of its cells."""
    group, cell, first = store.create_group(path), CELL[len(shape)], parts[0][1]
    cells = np.zeros((len(first.cells), *-(-np.array(shape) // cell)), np.int32)
    for box, part in parts:
        cells[Box.of(part.cells.shape[1:]).shift(np.floor_divide(box.start, cell).tolist()).index] = part.cells
    store.create_array(path, "cells", data=cells)
    for name in first.images:
        check_complete(path / name)
    total = np.sum([part.counts for _, part in parts], axis=0)
    group.attrs.update({"images": first.images, "counts": total.tolist()})
    return total, cells.reshape(len(cells), -1).sum(axis=1)


def open_targets(item: Item, path: Path) -> StoredTargets:
    group: Any = store.open_group(path)
    stored = {name: store.open_image(path / name) for name in group.attrs["images"]}
    return StoredTargets(
        replace(item, targets=stored), np.array(group.attrs["counts"]), store.open_array(path, "cells")[...]
    )
