"""A run's scores on every dataset with truths that it did not train on, and their figures."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from voxmill.events.context import open_prediction, read_spreads
from voxmill.events.findings import describe_heads
from voxmill.events.plan import PlannedEvents
from voxmill.events.plots import Energies, draw_outcomes
from voxmill.files import write_json
from voxmill.metrics.events import ClassificationResult, all_scores
from voxmill.metrics.scorer import mean_scores
from voxmill.pipeline.folders import ResultsFolder
from voxmill.report.findings import Findings, write_findings
from voxmill.report.verdict import LEAST_GAIN, ScoringOutcome
from voxmill.tasks.events import Events

WORST_SHOWN = 10
WORST_NAMED = 3
# The largest share of the gap to a perfect score that is put down to chance.
MOST_BY_CHANCE = 0.25
log = logging.getLogger(__name__)


def score_results(
    task: Events,
    datasets: list[PlannedEvents],
    read_stored: Callable[[str, PlannedEvents], np.ndarray],
    output: ResultsFolder,
) -> ScoringOutcome:
    """Score the predictions in `output` for those datasets, and write scores and figures there.

    `read_stored` gives a dataset's `truth` or `weight`. The figures and the ranking count all events alike.
    """
    spreads = read_spreads(output)
    metrics = {}
    confusions = {}
    trivial = {}
    findings = Findings("event", {})
    for dataset in datasets:
        prediction = open_prediction(output, dataset)[...]
        truth = read_stored("truth", dataset)
        heads = task.outcomes(prediction, truth, spreads)
        worst = np.argsort(-heads[task.ranking.partition("/")[2]].faults, kind="stable")[:WORST_SHOWN]
        in_words = map(partial(task.in_words, spreads=spreads), task.targets(truth[worst]), prediction[worst])
        rows = [[*_place(dataset, number), "; ".join(lines)] for number, lines in zip(worst.tolist(), in_words)]
        write_json(output.worst(dataset.name).with_suffix(".json"), rows)
        metrics[dataset.name] = all_scores(heads, read_stored("weight", dataset) if task.weight else None)
        if metrics[dataset.name][task.ranking] is None:
            log.warning("the events of %s are of one class, so it has no %s", dataset.name, task.ranking)
        trivial_scores = all_scores({name: head.trivial() for name, head in heads.items()})
        if dataset.split == "validation":
            trivial[dataset.name] = trivial_scores
        places = [_place(dataset, number) for number in worst[:WORST_NAMED].tolist()]
        names = [f"row {row} of {Path(file).name}" for file, row in places]
        findings.datasets[dataset.name] = describe_heads(task, heads, trivial_scores, names)
        confusions[dataset.name] = {
            name: {"classes": head.names, "counts": head.confusion().tolist()}
            for name, head in heads.items()
            if isinstance(head, ClassificationResult)
        }
        draw_outcomes(output.overlay(dataset.name), heads, _energies(task, dataset))
    write_json(output.confusion_file, confusions)
    write_findings(output, findings)
    write_json(output.metrics_file, metrics)
    validation_events = sum(dataset.rows for dataset in datasets if dataset.name in trivial)
    figures = [output.overlay(dataset.name) for dataset in datasets]
    return ScoringOutcome(
        files=[output.metrics_file, output.findings_file, output.confusion_file, *figures],
        validation_score=mean_scores([metrics[name] for name in trivial])[task.ranking],
        trivial_score=mean_scores(list(trivial.values()))[task.ranking],
        # Among few events, chance alone closes some of the gap.
        least_gain=min(LEAST_GAIN + 2 / validation_events**0.5, MOST_BY_CHANCE),
    )


def _place(dataset: PlannedEvents, number: int) -> tuple[str, int]:
    """Return the file of the dataset's event with that number, and its row there."""
    for item in dataset.items:
        if number < item.rows:
            break
        number -= item.rows
    return item.name, int(item.kept[number])


def _energies(task: Events, dataset: PlannedEvents) -> Energies | None:
    """Return the energy of each event, if the dataset has a numeric column for it."""
    name = task.energy_column(dataset.columns)
    if not name:
        return None
    pieces = [columns[name] for item in dataset.items for _, columns in item.columns(task.table, [name], [])]
    values = np.concatenate(pieces)
    return Energies(name, values.astype(np.float64)) if values.dtype.kind in "buif" else None
