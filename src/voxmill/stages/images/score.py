"""A run's scores on every labelled dataset that it did not train on, and a picture of each result."""

import logging
from pathlib import Path

import numpy as np

from voxmill.config.dotted import as_data
from voxmill.files import write_json
from voxmill.metrics.scorer import Scorer, Scores
from voxmill.planning.images.plan import PlannedDataset, PlannedItem
from voxmill.report.animation import draw_animation
from voxmill.report.pictures import draw_overlay
from voxmill.sampling.item import Item
from voxmill.stages.images.results import open_segmentation
from voxmill.stages.images.statistics import checked_labels, count_labels
from voxmill.stages.images.work import ImageWork
from voxmill.volumes import store

log = logging.getLogger(__name__)


def score(work: ImageWork) -> list[Path]:
    folder = work.folder
    evaluated = [dataset for dataset in work.run.datasets.values() if dataset.split != "train"]
    metrics, pictures = {}, []
    for dataset in evaluated:
        if dataset.split != "predict":
            metrics[dataset.name] = _score(work, dataset)
            log.debug("%s: %s", dataset.name, metrics[dataset.name])
        pictures += _draw(work, dataset)
    write_json(folder.metrics_file, metrics)
    folder.write_config(folder.config() | {"datasets": as_data(work.settings)["datasets"]})
    return [folder.metrics_file, *pictures]


def _score(work: ImageWork, dataset: PlannedDataset) -> Scores:
    task, geometry = work.settings.task, work.run.geometry
    checked_labels(task, dataset, count_labels(work, dataset))
    scorer = Scorer(task.measures(geometry), task.class_names, geometry.spacing)
    for planned in dataset.items:
        item = work.open_labels(planned)
        found = open_segmentation(work.folder.result(dataset.name, planned.name, "segmentation"))
        layers = task.truth(item, item.labels.box), task.layers(found.volume.read())
        _compare_lineage(dataset.name, planned, item)
        scorer.add(*layers, item.mask.read(), (planned.parents, found.parents))
    return scorer.scores()


def _compare_lineage(dataset: str, planned: PlannedItem, item: Item) -> None:
    """One of another video would else pass for a video without divisions."""
    for frame, labels in enumerate(store.sections(item.labels) if planned.lineage else (), planned.region.start[0]):
        for track in np.unique(labels[labels != 0]).tolist():
            if not (span := planned.lineage.get(track)) or not span.first <= frame <= span.last:
                log.warning(
                    "the lineage of %s lacks track %d in frame %d of %s. Is it that of another video?",
                    *(dataset, track, frame, planned.labels),
                )
                return


def _draw(work: ImageWork, dataset: PlannedDataset) -> list[Path]:
    task, folder, planned = work.settings.task, work.folder, dataset.items[0]
    prediction = store.open_image(folder.result(dataset.name, planned.name, "prediction"))
    found = open_segmentation(folder.result(dataset.name, planned.name, "segmentation"))
    raw, truth = work.open(planned, "raw"), work.open_labels(planned) if planned.labels else None
    draw_overlay(folder.overlay(dataset.name), task, raw, prediction, found.volume, truth)
    if not task.finds_tracks(raw.geometry):
        return [folder.overlay(dataset.name)]
    draw_animation(folder.animation(dataset.name), task, raw, prediction, found)
    return [folder.overlay(dataset.name), folder.animation(dataset.name)]
