"""Scoring of a run on every labelled dataset that it did not train on, with pictures of each result.

The pictures include the sections where a result is worst, among a few that are looked at in each block.
"""

import itertools
import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from voxmill.files import write_json
from voxmill.images.context import PreparedImages
from voxmill.images.plan import PlannedDataset, PlannedItem
from voxmill.images.plots import LARGEST_SIDE, Case, draw_animation, draw_cases, draw_overlay, wrong_voxels
from voxmill.images.results import open_segmentation
from voxmill.images.tune import comparable, comparable_lineages
from voxmill.io import store
from voxmill.metrics.scorer import Block, Layers, Pair, Scorer, mean_scores, seams
from voxmill.pipeline.blockwise import Phases
from voxmill.pipeline.folders import ResultsFolder
from voxmill.report.verdict import ScoringOutcome
from voxmill.tasks._base import ImageTask
from voxmill.volumes.box import Box
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.tiling import scored_block

# The most sections of a block that are rated.
LOOKED_AT = 12
# The number of worst sections that are drawn.
SHOWN = 3
log = logging.getLogger(__name__)


class RatedSection(NamedTuple):
    """A section of an item, and how wrong the result is there."""

    share: float
    """The share of wrong voxels, among those that are in a true or a predicted object."""
    item: str
    box: Box


def worst_sections(
    task: ImageTask,
    geometry: Geometry,
    item: str,
    core: Box,
    seen: Box,
    truth: Layers,
    predicted: Layers,
    known: np.ndarray,
) -> list[RatedSection]:
    """Return the worst of a few sections of the block `core`. The arrays cover the box `seen`."""
    sections = list(core.blocks([1, LARGEST_SIDE, LARGEST_SIDE][-len(core.shape) :]))
    rated = []
    for box in sections[:: math.ceil(len(sections) / LOOKED_AT)]:
        index = box.relative_to(seen).index
        true_section = {name: truth[name][index] for name in truth}
        predicted_section = {name: predicted[name][index] for name in truth}
        wrong = np.count_nonzero(wrong_voxels(task, true_section, predicted_section, known[index], geometry))
        in_object = np.any([layer != 0 for layer in (*true_section.values(), *predicted_section.values())], 0)
        involved = np.count_nonzero(in_object & known[index])
        if wrong:
            rated.append(RatedSection(float(wrong / involved), item, box))
    return _worst(rated)


def draw_worst(
    task: ImageTask,
    prepared: PreparedImages,
    output: ResultsFolder,
    dataset: PlannedDataset,
    sections: list[RatedSection],
) -> list[Path]:
    """Draw the worst of a dataset's rated sections, and return the picture's path in a list, if one is drawn."""
    items = {item.name: item for item in dataset.items}
    picture = output.worst(dataset.name)
    cases = []
    for share, name, box in _worst(sections):
        planned = items[name]
        segmentation = open_segmentation(output.result(dataset.name, name, "segmentation"))
        corner = zip(planned.geometry.axes, box.shift(planned.region.start).start, box.shape, planned.region.shape)
        place = [name[-20:], *(f"{axis} {start}" for axis, start, side, whole in corner if side < whole)]
        title = f"{', '.join(filter(None, place))}: {share:.1%} wrong".removeprefix(": ")
        cases.append(
            Case(title, box, prepared.open(planned, "raw"), segmentation.volume, prepared.open_labels(planned))
        )
    picture.unlink(missing_ok=True)
    # One whole image is in the overlay already.
    if not cases or cases[0].box.size == sum(item.region.size for item in dataset.items):
        return []
    draw_cases(picture, task, cases)
    return [picture]


def _worst(sections: list[RatedSection]) -> list[RatedSection]:
    return sorted(sections, key=lambda section: -section.share)[:SHOWN]


class _Block(NamedTuple):
    dataset: str
    item: PlannedItem
    box: Box
    number: int


def score_results(task: ImageTask, prepared: PreparedImages, output: ResultsFolder, phases: Phases) -> ScoringOutcome:
    """Score the segmentations in `output`, and write the scores and pictures there. This needs no weights."""
    ranking = task.ranking(prepared.geometry)
    geometry = prepared.geometry
    evaluated = [dataset for dataset in prepared.datasets.values() if dataset.split != "train"]
    scorers = {
        dataset.name: Scorer(task.measures(geometry), task.class_names, geometry.spacing) for dataset in evaluated
    }
    # The blocks are in an order that the job's key fixes.
    blocks = [
        _Block(name, item, box, number)
        for name, dataset in sorted(prepared.datasets.items())
        if dataset.split in ("validation", "test")
        for item in dataset.items
        for number, box in enumerate(Box.of(item.region.shape).blocks(scored_block(item.region.shape, geometry.axes)))
    ]
    ranks = [measure for measure in task.measures(geometry) if ranking in measure.names]
    trivial = {
        dataset.name: Scorer(ranks, task.class_names, geometry.spacing)
        for dataset in evaluated
        if dataset.split == "validation"
    }
    compared = phases.each(
        "compare",
        blocks,
        lambda block: _compare(task, prepared, output, scorers[block.dataset], trivial.get(block.dataset), block),
    )
    worst: dict[str, list[RatedSection]] = {dataset.name: [] for dataset in evaluated}
    for (name, _), of_item in itertools.groupby(zip(blocks, compared), key=lambda pair: pair[0][:2]):
        parts, trivial_parts, sections = zip(*(outcome for _, outcome in of_item))
        worst[name] += itertools.chain(*sections)
        scorers[name].add_blocks(parts)
        if name in trivial:
            trivial[name].add_blocks(trivial_parts)

    metrics = {name: scorer.scores() for name, scorer in scorers.items() if prepared.datasets[name].split != "predict"}
    pictures = [picture for dataset in evaluated for picture in _draw(task, prepared, output, dataset)]
    pictures += [
        picture for dataset in evaluated for picture in draw_worst(task, prepared, output, dataset, worst[dataset.name])
    ]
    write_json(output.metrics_file, metrics)
    return ScoringOutcome(
        files=[output.metrics_file, *pictures],
        validation_score=mean_scores([metrics[name] for name in trivial])[ranking],
        trivial_score=mean_scores([scorer.scores() for scorer in trivial.values()])[ranking],
    )


def _compare(
    task: ImageTask,
    prepared: PreparedImages,
    output: ResultsFolder,
    scorer: Scorer,
    trivial: Scorer | None,
    block: _Block,
) -> tuple[Block, Block, list[RatedSection]]:
    """Return a block's parts of the scores, its parts of those of one object that fills it, and its worst sections."""
    dataset, planned, core, _ = block
    spacing = prepared.geometry.spacing
    item = prepared.open_labels(planned)
    segmentation = open_segmentation(output.result(dataset, planned.name, "segmentation"))
    reach = math.inf if core == item.labels.box else max(measure.reach for measure in scorer.measures)
    seen = core.grow([1 + int(reach / size) for size in spacing]) & item.labels.box if reach < math.inf else core
    layers = task.layers(segmentation.volume.read(seen))
    known = item.mask.read(seen)
    pairs = {}
    truths = task.truth(item, seen)
    parents = comparable_lineages(planned, segmentation.parents)
    true_layers, predicted_layers = comparable(task, planned, seen, truths, layers, known)
    for name, truth in true_layers.items():
        inner = core.relative_to(seen).index
        pairs[name] = Pair(truth, predicted_layers[name], known, spacing, parents, inner, reach)
        if task.numbers_its_truth and seen != core:
            truth = (truth.astype(np.int64) + (block.number << 32)) * (truth != 0)
            pairs[name] = replace(pairs[name], truth=truth, seams=seams(truth, seen, core, item.labels.shape))
    _compare_lineage(block, item.read_labels(core)[0])
    worst = worst_sections(task, prepared.geometry, planned.name, core, seen, truths, layers, known)
    filled = {name: replace(pair, found=np.ones_like(pair.found)) for name, pair in pairs.items() if trivial}
    return scorer.take(pairs), trivial.take(filled) if trivial else {}, worst


def _compare_lineage(block: _Block, frames: np.ndarray) -> None:
    """Warn if the lineage lacks a labelled track. That of another video would else pass for one without divisions."""
    dataset, planned, box, _ = block
    if not planned.lineage:
        return
    for frame, labels in enumerate(frames, planned.region.start[0] + box.start[0]):
        for track in np.unique(labels[labels != 0]).tolist():
            span = planned.lineage.get(track)
            if not span or not span.first <= frame <= span.last:
                log.warning(
                    "the lineage of %s lacks track %d in frame %d of %s. Is it that of another video?",
                    dataset,
                    track,
                    frame,
                    planned.labels,
                )
                return


def _draw(task: ImageTask, prepared: PreparedImages, output: ResultsFolder, dataset: PlannedDataset) -> list[Path]:
    """Draw the overlay of a dataset's first item, and for tracks an animation. Return their paths."""
    planned = dataset.items[0]
    prediction = store.open_image(output.result(dataset.name, planned.name, "prediction"))
    segmentation = open_segmentation(output.result(dataset.name, planned.name, "segmentation"))
    raw = prepared.open(planned, "raw")
    truth = prepared.open_labels(planned) if planned.labels else None
    draw_overlay(output.overlay(dataset.name), task, raw, prediction, segmentation.volume, truth)
    if not task.finds_tracks(raw.geometry):
        return [output.overlay(dataset.name)]
    draw_animation(output.animation(dataset.name), task, raw, prediction, segmentation)
    return [output.overlay(dataset.name), output.animation(dataset.name)]
