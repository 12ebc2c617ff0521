"""A run's scores as tables for the report, in which each score stands with its definition."""

from typing import NamedTuple

from voxmill.metrics.definition import Definition
from voxmill.metrics.glossary import define
from voxmill.metrics.scorer import Scores
from voxmill.report.leaderboard import format_cell


class ScoreRow(NamedTuple):
    """A score with its values."""

    score: str
    definition: Definition | None
    cells: list[str]


class ScoreTable(NamedTuple):
    """Scores, with a column for each dataset or for each class."""

    title: str
    columns: list[str]
    rows: list[ScoreRow]


def score_tables(metrics: dict[str, Scores], ranking: str, element: str) -> list[ScoreTable]:
    """Return a table with a column for each dataset; with several classes, a table for each dataset.

    The score that ranks comes first. `element` is the word for a voxel.
    """
    names = list(dict.fromkeys(name for scores in metrics.values() for name in scores))
    names.sort(key=lambda name: name != ranking)
    overall = [name for name in names if "/" not in name]
    classes = list(dict.fromkeys(name.partition("/")[2] for name in names if "/" in name))

    def row(score: str, values: list[float | None]) -> ScoreRow:
        return ScoreRow(score, define(score, element), list(map(format_cell, values)))

    if not overall or len(classes) < 2:
        # Heads have scores of different kinds, and no mean.
        rows = [row(name, [scores.get(name) for scores in metrics.values()]) for name in overall or names]
        return [ScoreTable("score", list(metrics), rows)]
    suffixes = ["", *(f"/{name}" for name in classes)]
    tables = []
    for dataset, scores in metrics.items():
        rows = [row(name, [scores.get(name + suffix) for suffix in suffixes]) for name in overall]
        tables.append(ScoreTable(f"score on {dataset}", ["mean", *classes], rows))
    return tables
