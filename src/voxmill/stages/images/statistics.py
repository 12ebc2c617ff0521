"""What one dataset holds: the values of its labels, and if it is for training, its intensities."""

import logging
from dataclasses import asdict
from pathlib import Path

from voxmill.errors import UserError
from voxmill.files import write_json
from voxmill.planning.images.plan import PlannedDataset
from voxmill.sampling.normalisation import Normalisation
from voxmill.stages.images.work import ImageWork
from voxmill.stages.work import FORMAT
from voxmill.targets.census import Census
from voxmill.tasks import ImageTask, Labelled
from voxmill.volumes import store
from voxmill.volumes.geometry import fine_axes

log = logging.getLogger(__name__)


def statistics(work: ImageWork, result: Path) -> None:
    found = {"format": FORMAT, "labels": asdict(count_labels(work, work.dataset))}
    if work.dataset.split == "train":
        raws, ndim = [work.open(item, "raw") for item in work.items], work.run.geometry.ndim
        parts = (Normalisation.of(raw.read(box), ndim) for raw in raws for box in store.blocks(raw))
        found["intensities"] = asdict(Normalisation.merge(parts))
    write_json(result, found)
    log.debug("Counted %s into %s.", work.job.dataset, work.job.shared)


def count_labels(work: ImageWork, dataset: PlannedDataset) -> Census:
    items, axes = map(work.open_labels, dataset.items), fine_axes(work.run.geometry.spacing)
    return Census.merge(Census.of(*item.read_labels(box), axes) for item in items for box in store.blocks(item.labels))


def checked_labels(task: ImageTask, dataset: PlannedDataset, census: Census) -> Labelled:
    first = dataset.items[0]
    assert first.labels
    files = f"{first.labels}{' and the others' * (len(dataset.items) > 1)}"
    if not census.voxels:
        raise UserError(
            f"datasets.{dataset.name}: no voxel inside its region and mask is annotated, in {files}. Check `mask`, "
            "`ignore` and `region`; if it is a held-back part, add a `split: validation` dataset."
        )
    labelled = Labelled(dataset.name, dataset.split, files, first.annotation, first.labels.options, census)
    task.check_labels(labelled)
    return labelled
