"""The runs of a plan, best first."""

import math
import statistics
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from voxmill import files
from voxmill.metrics.scorer import Scores, cost
from voxmill.planning import markers
from voxmill.planning.events.plan import EventRun
from voxmill.planning.images.plan import ImageRun
from voxmill.planning.plan import Plan
from voxmill.planning.sweep import as_text
from voxmill.runs import RunFolder, by_iteration


@dataclass(frozen=True)
class Entry:
    """`state` is scored, diverged or unfinished. `scores` are by "<dataset>/<metric>"."""

    run: ImageRun | EventRun
    folder: RunFolder
    state: str
    scores: Scores
    ranking: str = ""

    @property
    def cost(self) -> float:
        values = [value for value in self.headline("validation").values() if value is not None]
        return cost(self.ranking, statistics.fmean(values)) if values else math.inf

    def headline(self, *splits: str) -> Scores:
        """The score that ranks runs, on each dataset of those splits."""
        datasets = [dataset for split in splits for dataset in self.run.datasets.values() if dataset.split == split]
        names = [f"{dataset.name}/{self.ranking}" for dataset in datasets]
        return {name: self.scores[name] for name in names if name in self.scores}

    def row(self, scores: Scores) -> dict[str, Any]:
        record = self.folder.record()
        lengths = {name: record.get(name, "") for name in ("iterations", "best_iteration")}
        if record.get("state") != "trained":
            lengths = {
                "iterations": max(by_iteration(self.folder.checkpoints, ".pt"), default=""),
                "best_iteration": "",
            }
        swept = {name: as_text(value) for name, value in self.run.swept.items()}
        return {"run": self.run.name, **swept, **scores, **lengths, "state": self.state}


def rank(plan: Plan) -> list[Entry]:
    """By the mean validation score; test data choose nothing. Runs without scores come last."""
    scoring = (job for job in plan.jobs.values() if job.stage == "score" and not job.share)
    scored = {job.run for job in scoring if markers.is_marked(job, plan.paths)}
    entries = []
    for run in plan.runs.values():
        folder = plan.paths.run(run.name)
        diverged = folder.diverged
        scores = folder.scores() if run.name in scored and not diverged else {}
        state = "diverged" if diverged else "scored" if scores else "unfinished"
        entries.append(
            Entry(run, folder, state, scores, files.read_json(folder.decoder_file)["ranking"] if scores else "")
        )
    return sorted(_by_one_score(entries), key=lambda entry: (not entry.scores, entry.ranking, entry.cost))


def _by_one_score(entries: list[Entry]) -> list[Entry]:
    """Tasks rank by different scores. If all runs have one of those, it ranks them all."""
    for ranking in sorted({entry.ranking for entry in entries} - {""}):
        alike = [replace(entry, ranking=ranking) if entry.scores else entry for entry in entries]
        if all(entry.headline("validation") for entry in alike if entry.scores):
            return alike
    return entries


def write_csv(path: Path, entries: list[Entry]) -> None:
    files.write_csv(path, *_table([entry.row(entry.scores) for entry in entries]))


def as_cells(entries: list[Entry]) -> list[list[str]]:
    """A short table for reading, header first."""
    header, rows = _table([entry.row(entry.headline("validation", "test")) for entry in entries])
    return [header, *(list(map(shown, row)) for row in rows)]


def shown(cell: Any) -> str:
    return "absent" if cell is None else f"{cell:.3f}" if isinstance(cell, float) else str(cell)


def _table(rows: list[dict[str, Any]]) -> tuple[list[str], list[list[Any]]]:
    header = list({name: None for row in rows for name in row})
    return header, [[row.get(name, "") for name in header] for row in rows]


def as_table(entries: list[Entry]) -> str:
    table = as_cells(entries)
    widths = [max(map(len, column)) for column in zip(*table)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
