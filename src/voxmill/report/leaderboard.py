"""The runs of a plan, best first."""

import csv
import io
import math
import statistics
from dataclasses import dataclass
from typing import Any

from voxmill.planning import markers
from voxmill.planning.plan import Plan, PlannedRun
from voxmill.planning.sweep import as_text
from voxmill.runs import RunFolder, by_iteration


@dataclass(frozen=True)
class Entry:
    """`state` is scored, diverged or unfinished. `scores` are by "<dataset>/<metric>"."""

    run: PlannedRun
    folder: RunFolder
    state: str
    scores: dict[str, float]

    def headline(self, *splits: str) -> dict[str, float]:
        """The score that ranks runs, on each dataset of those splits."""
        datasets = [dataset for split in splits for dataset in self.run.datasets.values() if dataset.split == split]
        names = [f"{dataset.name}/{self.run.settings.task.ranking}" for dataset in datasets]
        return {name: self.scores[name] for name in names if name in self.scores}

    def row(self, scores: dict[str, float]) -> dict[str, Any]:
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
    scored = {job.run for job in plan.jobs.values() if job.stage == "score" and markers.is_marked(job, plan.paths)}
    entries = []
    for run in plan.runs.values():
        folder = plan.paths.run(run.name)
        diverged = folder.diverged
        scores = folder.scores() if run.name in scored and not diverged else {}
        state = "diverged" if diverged else "scored" if scores else "unfinished"
        entries.append(Entry(run, folder, state, scores))
    return sorted(entries, key=lambda entry: statistics.fmean(entry.headline("validation").values() or [math.inf]))


def as_csv(entries: list[Entry]) -> str:
    rows = [entry.row(entry.scores) for entry in entries]
    text = io.StringIO()
    writer = csv.DictWriter(text, list({name: None for row in rows for name in row}), lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: _inert(cell) for name, cell in row.items()} for row in rows)
    return text.getvalue()


def as_cells(entries: list[Entry]) -> list[list[str]]:
    """A short table for reading, header first."""
    rows = [entry.row(entry.headline("validation", "test")) for entry in entries]
    columns = list({name: None for row in rows for name in row})
    cells = [[row.get(name, "") for name in columns] for row in rows]
    return [columns, *([f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row] for row in cells)]


def as_table(entries: list[Entry]) -> str:
    table = as_cells(entries)
    widths = [max(map(len, column)) for column in zip(*table)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def _inert(cell: Any) -> Any:
    """Keep a spreadsheet from running the user's text as a formula."""
    try:
        float(cell)
    except ValueError:
        return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
    return cell
