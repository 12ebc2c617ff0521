"""The task's targets for one item, computed once for all runs that share them."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import zarr

from voxmill.errors import UserError
from voxmill.sampling.item import Item
from voxmill.stages.work import Work
from voxmill.volumes import store
from voxmill.volumes.volume import Volume

log = logging.getLogger(__name__)


def targets(work: Work, result: Path) -> None:
    task, item = work.settings.task, work.open_labels(work.item)
    require_labels(item, work.job.dataset, scored=work.run.datasets[work.job.dataset].split != "train")
    group = store.create_group(result)
    images: dict[str, Volume] = {}
    counts = []
    for box in item.labels.box.blocks(store.BLOCK[item.geometry.ndim]):
        stored = task.targets(item, box)
        counts.append(task.count(stored))
        for name, values in stored.items():
            if name not in images:
                shape = values.shape[: -item.geometry.ndim] + item.labels.shape
                images[name] = store.create_image(result / name, shape, values.dtype, item.geometry)
            images[name].write(box, values)
    group.attrs["counts"] = np.sum(counts, axis=0).tolist()
    log.debug("Wrote %s of %s to %s.", ", ".join(images), work.job.dataset, work.job.shared)


def open_targets(item: Item, path: Path) -> tuple[Item, np.ndarray]:
    """The item with its stored targets, and their class counts."""
    group = zarr.open_group(path, mode="r")
    stored = {name: store.open_image(path / name) for name in group.group_keys()}
    return replace(item, targets=stored), np.array(group.attrs["counts"])


def require_labels(item: Item, dataset: str, scored: bool) -> None:
    ids: set[int] = set()
    for box in item.labels.box.blocks(store.BLOCK[item.geometry.ndim]):
        ids |= set(np.unique(item.read_labels(box)[0]).tolist()) - {0}
        if len(ids) >= (2 if scored else 1):
            return
    if not ids:
        raise UserError(
            f"datasets.{dataset}: no voxel inside its region and mask has a label other than 0. "
            "Check `labels`, `mask` and `region`; if it is a held-back part, add a `split: validation` dataset."
        )
    raise UserError(
        f"datasets.{dataset}: its labels hold one object, with the id {ids.pop()}, so merging everything would score "
        "perfectly. If they are a binary mask, give each object an id of its own; else choose a larger `region`."
    )
