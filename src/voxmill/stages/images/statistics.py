"""What one dataset holds: the values of its labels, and if it is for training, its intensities."""

import logging
from dataclasses import asdict
from pathlib import Path

from voxmill.errors import UserError
from voxmill.files import write_json
from voxmill.planning.images.plan import PlannedDataset, PlannedItem
from voxmill.sampling.normalisation import Normalisation
from voxmill.stages.images.work import ImageWork
from voxmill.stages.work import FORMAT
from voxmill.targets.census import Census
from voxmill.tasks import ImageTask, Labelled
from voxmill.volumes.box import Box
from voxmill.volumes.geometry import fine_axes

log = logging.getLogger(__name__)


def statistics(work: ImageWork, result: Path) -> None:
    geometry, is_for_training = work.run.geometry, work.dataset.split == "train"

    def count(block: tuple[PlannedItem, Box]) -> tuple[Census, Normalisation | None]:
        item, box = block
        census = Census.of(*work.open_labels(item).read_labels(box), fine_axes(geometry.spacing))
        return census, Normalisation.of(work.open(item, "raw").read(box), geometry.ndim) if is_for_training else None

    counted = work.steps.each("count", work.blocks, count)
    found = {"format": FORMAT, "labels": asdict(Census.merge(labels for labels, _ in counted))}
    if is_for_training:
        found["intensities"] = asdict(Normalisation.merge(part for _, part in counted if part))
    write_json(result, found)
    log.debug("Counted %s into %s.", work.job.dataset, work.job.shared)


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
