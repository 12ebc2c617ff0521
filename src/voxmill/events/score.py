"""A run's scores on every dataset with truths that it did not train on, and their figures."""

import logging
from pathlib import Path

import numpy as np

from voxmill.config.validation import as_data
from voxmill.events.context import EventContext
from voxmill.events.plan import PlannedEvents
from voxmill.events.plots import Energies, draw_outcomes
from voxmill.files import write_json
from voxmill.metrics.events import ClassificationResult, all_scores
from voxmill.metrics.scorer import mean_scores
from voxmill.report.verdict import LEAST_GAIN, check_learning

WORST_SHOWN = 10
MOST_BY_CHANCE = 0.25
log = logging.getLogger(__name__)


def score(context: EventContext) -> list[Path]:
    task = context.settings.task
    folder = context.folder
    datasets = [dataset for dataset in context.run.datasets.values() if dataset.split in ("validation", "test")]
    metrics = {}
    confusions = {}
    trivial = {}
    for dataset in datasets:
        prediction = context.prediction(dataset)[...]
        truth = context.stored("truth", dataset)
        outcomes = task.outcomes(prediction, truth, context.spreads)
        worst = np.argsort(-outcomes[task.ranking.partition("/")[2]].faults, kind="stable")[:WORST_SHOWN]
        said = map(task.in_words, task.targets(truth[worst]), prediction[worst])
        rows = [[*_place(dataset, number), "; ".join(lines)] for number, lines in zip(worst.tolist(), said)]
        write_json(folder.worst(dataset.name).with_suffix(".json"), rows)
        scores = all_scores(outcomes)
        if scores[task.ranking] is None:
            log.warning("the events of %s are of one class, so it has no %s", dataset.name, task.ranking)
        metrics[dataset.name] = scores
        if dataset.split == "validation":
            trivial[dataset.name] = all_scores({name: own.trivial() for name, own in outcomes.items()})
        confusions[dataset.name] = {
            name: {"classes": own.names, "counts": own.confusion().tolist()}
            for name, own in outcomes.items()
            if isinstance(own, ClassificationResult)
        }
        draw_outcomes(folder.overlay(dataset.name), outcomes, _energies(context, dataset))
    write_json(folder.confusion_file, confusions)
    write_json(folder.metrics_file, metrics)
    reached = mean_scores([metrics[name] for name in trivial])
    events = sum(context.run.datasets[n].rows for n in trivial)
    # Among few events, chance alone closes some of the gap.
    least_gain = min(LEAST_GAIN + 2 / events**0.5, MOST_BY_CHANCE)
    check_learning(context, reached[task.ranking], mean_scores(list(trivial.values()))[task.ranking], least_gain)
    folder.write_config(folder.config() | {name: as_data(context.settings)[name] for name in ("datasets", "task")})
    return [folder.metrics_file, folder.confusion_file, *(folder.overlay(dataset.name) for dataset in datasets)]


def _place(dataset: PlannedEvents, number: int) -> tuple[str, int]:
    """An event's file, and its row there."""
    for item in dataset.items:
        if number < item.rows:
            break
        number -= item.rows
    return item.name, item.start + number


def _energies(context: EventContext, dataset: PlannedEvents) -> Energies | None:
    task = context.settings.task
    if not (name := task.energy_column(dataset.columns)):
        return None
    values = np.concatenate([own[name] for item in dataset.items for _, own in item.columns(task.table, [name], [])])
    return Energies(name, values.astype(np.float64)) if values.dtype.kind in "buif" else None
