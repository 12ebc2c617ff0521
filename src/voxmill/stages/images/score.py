"""A run's scores on every labelled dataset that it did not train on, and a picture of each result."""

import itertools
import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from voxmill.config.dotted import as_data
from voxmill.files import write_json
from voxmill.metrics.pair import Pair
from voxmill.metrics.scorer import Block, Scorer
from voxmill.metrics.seams import seams
from voxmill.planning.images.plan import PlannedDataset, PlannedItem
from voxmill.report.animation import draw_animation
from voxmill.report.pictures import draw_overlay
from voxmill.stages.images.results import open_segmentation
from voxmill.stages.images.statistics import checked_labels
from voxmill.stages.images.work import ImageWork
from voxmill.stages.images.worst import Section, draw_worst, worst_sections
from voxmill.targets.census import Census
from voxmill.volumes import store
from voxmill.volumes.blocks import scored_block
from voxmill.volumes.box import Box

log = logging.getLogger(__name__)


class _Block(NamedTuple):
    dataset: str
    item: PlannedItem
    box: Box
    number: int


def score(work: ImageWork) -> list[Path]:
    folder, task, geometry = work.folder, work.settings.task, work.run.geometry
    evaluated = [dataset for dataset in work.run.datasets.values() if dataset.split != "train"]
    scorers = {d.name: Scorer(task.measures(geometry), task.class_names, geometry.spacing) for d in evaluated}
    # In an order that the job's key fixes.
    blocks = [
        _Block(name, item, box, number)
        for name, dataset in sorted(work.run.datasets.items())
        for item in (dataset.items if dataset.split in ("validation", "test") else ())
        for number, box in enumerate(Box.of(item.region.shape).blocks(scored_block(item.region.shape, geometry.axes)))
    ]
    compared = work.steps.each("compare", blocks, lambda block: _compare(work, scorers[block.dataset], block))
    counted: dict[str, Census] = {}
    worst: dict[str, list[Section]] = {dataset.name: [] for dataset in evaluated}
    for (name, _), own in itertools.groupby(zip(blocks, compared), key=lambda pair: pair[0][:2]):
        censuses, parts, sections = zip(*(outcome for _, outcome in own))
        worst[name] += itertools.chain(*sections)
        counted[name] = Census.merge([*censuses, *filter(None, [counted.get(name)])])
        scorers[name].add_blocks(parts)
    for name, census in counted.items():
        checked_labels(task, work.run.datasets[name], census)

    metrics = {name: scorer.scores() for name, scorer in scorers.items() if name in counted}
    pictures = [picture for dataset in evaluated for picture in _draw(work, dataset)]
    pictures += [picture for dataset in evaluated for picture in draw_worst(work, dataset, worst[dataset.name])]
    write_json(folder.metrics_file, metrics)
    folder.write_config(folder.config() | {"datasets": as_data(work.settings)["datasets"]})
    work.steps.discard()
    return [folder.metrics_file, *pictures]


def _compare(work: ImageWork, scorer: Scorer, block: _Block) -> tuple[Census, Block, list[Section]]:
    (dataset, planned, core, _), task, spacing = block, work.settings.task, work.run.geometry.spacing
    item, found = (
        work.open_labels(planned),
        open_segmentation(work.folder.result(dataset, planned.name, "segmentation")),
    )
    reach = math.inf if core == item.labels.box else max(measure.reach for measure in scorer.measures)
    seen = core.grow([1 + int(reach / size) for size in spacing]) & item.labels.box if reach < math.inf else core
    layers, known, pairs = task.layers(found.volume.read(seen)), item.mask.read(seen), {}
    for name, truth in (truths := task.truth(item, seen)).items():
        parents, inner = (planned.parents, found.parents), core.relative_to(seen).index
        pairs[name] = Pair(truth, layers[name], known, spacing, parents, inner, reach)
        if task.numbers_its_truth and seen != core:
            truth = (truth.astype(np.int64) + (block.number << 32)) * (truth != 0)
            pairs[name] = replace(pairs[name], truth=truth, seams=seams(truth, seen, core, item.labels.shape))
    labels, mask = item.read_labels(core)
    _compare_lineage(block, labels)
    worst = worst_sections(work, planned.name, core, seen, truths, layers, known)
    return Census.of(labels, mask, [False] * len(spacing)), scorer.take(pairs), worst


def _compare_lineage(block: _Block, frames: np.ndarray) -> None:
    """One of another video would else pass for a video without divisions."""
    dataset, planned, box, _ = block
    for frame, labels in enumerate(frames if planned.lineage else (), planned.region.start[0] + box.start[0]):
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
