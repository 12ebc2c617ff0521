"""The task's targets for one dataset, computed once for all runs that share them."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import zarr

from voxmill.errors import UserError
from voxmill.planning.plan import PlannedDataset
from voxmill.sampling.item import Item
from voxmill.stages.work import Work
from voxmill.tasks import Task
from voxmill.volumes import store
from voxmill.volumes.volume import Volume

log = logging.getLogger(__name__)


def targets(work: Work, result: Path) -> None:
    require_labels(work, work.dataset)
    store.create_group(result)
    for planned in work.items:
        _write_targets(work.settings.task, work.open_labels(planned), result / planned.name)
    log.debug("Wrote the targets of %s to %s.", work.job.dataset, work.job.shared)


def _write_targets(task: Task, item: Item, path: Path) -> None:
    group = store.create_group(path)
    images: dict[str, Volume] = {}
    counts = []
    for box in store.blocks(item.labels):
        stored = task.targets(item, box)
        counts.append(task.count(stored))
        for name, values in stored.items():
            if name not in images:
                shape = values.shape[: -item.geometry.ndim] + item.labels.shape
                images[name] = store.create_image(path / name, shape, values.dtype, item.geometry)
            images[name].write(box, values)
    group.attrs["counts"] = np.sum(counts, axis=0).tolist()


def open_targets(item: Item, path: Path) -> tuple[Item, np.ndarray]:
    """The item with its stored targets, and their class counts."""
    group = zarr.open_group(path, mode="r")
    stored = {name: store.open_image(path / name) for name in group.group_keys()}
    return replace(item, targets=stored), np.array(group.attrs["counts"])


def require_labels(work: Work, dataset: PlannedDataset) -> None:
    """Single images of a collection may be empty, or hold one object."""
    ids: set[int] = set()
    for item in map(work.open_labels, dataset.items):
        for box in store.blocks(item.labels):
            ids |= set(np.unique(item.read_labels(box)[0]).tolist()) - {0}
            if len(ids) > 1:
                return
    labels = dataset.items[0].inputs["labels"]
    subject = f"{labels}{' and the others' * (len(dataset.items) > 1)}"
    if not ids:
        raise UserError(
            f"datasets.{dataset.name}: no voxel inside its region and mask has a label other than 0, in {subject}. "
            "Check `labels`, `mask` and `region`; if it is a held-back part, add a `split: validation` dataset."
        )
    if "connected" not in labels.options:
        raise UserError(
            f"datasets.{dataset.name}: its labels have the single value {ids.pop()}, in {subject}. If each connected "
            "piece is an object, write `labels: {path: ..., connected: true}`; if all are one, `connected: false`."
        )
