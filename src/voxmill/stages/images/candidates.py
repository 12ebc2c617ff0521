"""A decoder's candidates, tried on parts of the validation data."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from voxmill.metrics.pair import Measure
from voxmill.metrics.scorer import Scorer, Scores
from voxmill.sampling.item import Item
from voxmill.tasks import Candidate, ImageTask, Prediction
from voxmill.volumes.box import Box, Point
from voxmill.volumes.geometry import Geometry

Trials = list[tuple[Candidate, Scores]]


class Part(NamedTuple):
    item: Item
    parents: Mapping[int, int]
    box: Box
    prediction: Prediction
    """Of that box."""


def try_candidates(task: ImageTask, geometry: Geometry, datasets: Iterable[Iterable[Part]]) -> Trials:
    """Each with the score that ranks, in all and for each class."""
    ranking = task.ranking(geometry)
    ranks = [measure for measure in task.measures(geometry) if ranking in measure.names]
    return [
        (tried, {name: value for name, value in scores.items() if name.partition("/")[0] == ranking})
        for tried, scores in score_candidates(task, geometry, datasets, ranks)
    ]


def score_candidates(
    task: ImageTask, geometry: Geometry, datasets: Iterable[Iterable[Part]], measures: Sequence[Measure]
) -> Trials:
    """Scores are means over the datasets that have the class."""
    by_dataset = []
    for parts in datasets:
        trials: dict[int, tuple[Candidate, Scorer]] = {}
        for item, parents, box, prediction in parts:
            truth, known = task.truth(item, box), item.mask.read(box)
            for number, (tried, found) in enumerate(task.decode(prediction)):
                _, scorer = trials.setdefault(number, (tried, Scorer(measures, task.class_names, geometry.spacing)))
                scorer.add(truth, task.layers(found.volume.read()), known, (parents, found.parents))
        by_dataset.append(trials.values())
    return [(own[0][0], _mean([scorer.scores() for _, scorer in own])) for own in zip(*by_dataset)]


def _mean(by_dataset: list[Scores]) -> Scores:
    defined = {name: [value for own in by_dataset if (value := own[name]) is not None] for name in by_dataset[0]}
    return {name: statistics.fmean(values) if values else None for name, values in defined.items()}


def best_labelled_parts(task: ImageTask, item: Item, shape: Point) -> list[Box]:
    """For each class, the part that has most of it."""
    parts = list(item.labels.box.blocks(shape))
    counts = [[np.count_nonzero(inside) for inside in task.members(item, box)] for box in parts]
    return [parts[number] for number in np.unique(np.argmax(counts, axis=0))]
