"""A run's scores on every labelled dataset that it did not train on, and a picture of each result."""

import logging
import statistics
from pathlib import Path

from voxmill.config.dotted import as_data
from voxmill.files import write_json
from voxmill.planning.plan import PlannedDataset, PlannedItem
from voxmill.report.pictures import draw_overlay
from voxmill.stages.targets import require_labels
from voxmill.stages.work import Work
from voxmill.volumes import store

log = logging.getLogger(__name__)


def score(work: Work) -> list[Path]:
    folder = work.folder
    evaluated = [dataset for dataset in work.run.datasets.values() if dataset.split != "train"]
    metrics = {}
    for dataset in evaluated:
        if dataset.split != "predict":
            require_labels(work, dataset)
            by_item = list(filter(None, (_score_item(work, dataset.name, item) for item in dataset.items)))
            metrics[dataset.name] = {name: statistics.fmean(scores[name] for scores in by_item) for name in by_item[0]}
            log.debug("%s: %s", dataset.name, metrics[dataset.name])
        _draw(work, dataset)
    write_json(folder.metrics_file, metrics)
    folder.write_config(folder.config() | {"datasets": as_data(work.settings)["datasets"]})
    return [folder.metrics_file, *(folder.overlay(dataset.name) for dataset in evaluated)]


def _score_item(work: Work, dataset: str, planned: PlannedItem) -> dict[str, float]:
    """Empty for an image without objects."""
    item = work.open_labels(planned)
    if not any(item.read_labels(box)[0].any() for box in store.blocks(item.labels)):
        return {}
    found = store.open_image(work.folder.result(dataset, planned.name, "segmentation"))
    return work.settings.task.score((item.read_labels(box)[0], found.read(box)) for box in store.blocks(found))


def _draw(work: Work, dataset: PlannedDataset) -> None:
    planned = dataset.items[0]
    prediction, found = (
        store.open_image(work.folder.result(dataset.name, planned.name, kind))
        for kind in ("prediction", "segmentation")
    )
    truth = work.open_labels(planned) if "labels" in planned.inputs else None
    draw_overlay(work.folder.overlay(dataset.name), work.open(planned, "raw"), prediction, found, truth)
