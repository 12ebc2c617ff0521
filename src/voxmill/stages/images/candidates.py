"""A decoder's candidates, tried on parts of the validation data."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from voxmill.metrics.objects import OBJECTS, TRUE_OBJECTS
from voxmill.metrics.pair import Measure
from voxmill.metrics.scorer import Scorer, Scores, mean_scores
from voxmill.planning.images.plan import PlannedItem
from voxmill.sampling.item import Item
from voxmill.stages.images.comparing import comparable, comparable_lineages
from voxmill.tasks import Candidate, ImageTask, Prediction
from voxmill.volumes.box import Box, Point
from voxmill.volumes.geometry import Geometry

Trials = list[tuple[Candidate, Scores]]


class Part(NamedTuple):
    item: Item
    planned: PlannedItem
    box: Box
    prediction: Prediction
    """Of that box."""


def try_candidates(
    task: ImageTask, geometry: Geometry, datasets: Iterable[Iterable[Part]], items: Sequence[PlannedItem]
) -> Trials:
    """Return the candidates that those validation items may choose, with the score that ranks, also by class."""
    ranking = task.ranking(geometry)
    ranks = [measure for measure in task.measures(geometry) if ranking in measure.names]
    if OBJECTS in ranks:
        ranks.append(TRUE_OBJECTS)
    lineages = [item.parents if item.lineage else None for item in items]
    return [
        (tried, {name: value for name, value in scores.items() if name.partition("/")[0] in (ranking, "true_objects")})
        for tried, scores in score_candidates(task, geometry, datasets, ranks)
        if task.may_choose(tried, lineages)
    ]


def score_candidates(
    task: ImageTask, geometry: Geometry, datasets: Iterable[Iterable[Part]], measures: Sequence[Measure]
) -> Trials:
    """Return each candidate with its scores, which are means over the datasets that have the class."""
    by_dataset = []
    for parts in datasets:
        trials: dict[int, tuple[Candidate, Scorer]] = {}
        for item, planned, box, prediction in parts:
            truth, known = task.truth(item, box), item.mask.read(box)
            for number, (tried, found) in enumerate(task.decode(prediction)):
                _, scorer = trials.setdefault(number, (tried, Scorer(measures, task.class_names, geometry.spacing)))
                layers = comparable(task, planned, box, truth, task.layers(found.volume.read()), known)
                scorer.add(*layers, known, comparable_lineages(planned, found.parents))
        by_dataset.append(trials.values())
    return [(own[0][0], mean_scores([scorer.scores() for _, scorer in own])) for own in zip(*by_dataset)]


def best_labelled_parts(task: ImageTask, item: Item, shape: Point) -> list[Box]:
    """For each class, the part that has most of it."""
    parts = list(item.labels.box.blocks(shape))
    counts = [[np.count_nonzero(inside) for inside in task.members(item, box)] for box in parts]
    return [parts[number] for number in np.unique(np.argmax(counts, axis=0))]
