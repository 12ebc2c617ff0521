"""The task's targets for one dataset, computed once for all runs that share them."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import zarr

from voxmill.sampling.anchors import CELL, count_cells
from voxmill.sampling.item import Item
from voxmill.stages.images.work import ImageWork
from voxmill.tasks import ImageTask
from voxmill.volumes import store
from voxmill.volumes.box import Box
from voxmill.volumes.volume import Volume

log = logging.getLogger(__name__)


class Stored(NamedTuple):
    item: Item
    counts: np.ndarray
    """Of its classes, for the weights."""
    cells: np.ndarray
    """Of the voxels that can anchor a patch."""


def targets(work: ImageWork, result: Path) -> None:
    store.create_group(result)
    task = work.settings.task
    parts = [_write_targets(task, work.open_labels(planned), result / planned.name) for planned in work.items]
    counts, (known, *by_class) = (np.sum(own, axis=0) for own in zip(*parts))
    task.check_counts(work.job.dataset, counts)
    annotated = [pair for pair in zip(task.class_names, by_class) if work.items[0].annotation.covers(pair[0])]
    if shares := [f"{100 * voxels / known:.3g}% {name}" for name, voxels in annotated if name]:
        log.info("%s is %s.", work.job.dataset, ", ".join(shares))
    log.debug("Wrote the targets of %s to %s.", work.job.dataset, work.job.shared)


def _write_targets(task: ImageTask, item: Item, path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Returns its counts, and the sums of its cells."""
    group, cell = store.create_group(path), CELL[item.geometry.ndim]
    images: dict[str, Volume] = {}
    counts, cells = [], np.zeros((1 + len(task.class_names), *-(-np.array(item.labels.shape) // cell)), np.int32)
    for box in store.blocks(item.labels):
        stored, part = task.targets(item, box), count_cells(item, box, task.members)
        counts.append(task.count(stored))
        cells[Box.of(part.shape[1:]).shift(np.floor_divide(box.start, cell).tolist()).index] = part
        for name, values in stored.items():
            if name not in images:
                shape = values.shape[: -item.geometry.ndim] + item.labels.shape
                images[name] = store.create_image(path / name, shape, values.dtype, item.geometry)
            images[name].write(box, values)
    group.create_array("cells", data=cells)
    total = np.sum(counts, axis=0)
    group.attrs.update({"images": list(images), "counts": total.tolist()})
    return total, cells.reshape(len(cells), -1).sum(axis=1)


def open_targets(item: Item, path: Path) -> Stored:
    group: Any = zarr.open_group(path, mode="r")
    stored = {name: store.open_image(path / name) for name in group.attrs["images"]}
    return Stored(replace(item, targets=stored), np.array(group.attrs["counts"]), group["cells"][...])
