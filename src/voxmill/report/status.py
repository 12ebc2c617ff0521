"""How far a sweep is, from its runs' folders alone."""

import statistics
from datetime import timedelta
from typing import NamedTuple

from voxmill.files import is_held
from voxmill.pipeline.plan import Plan
from voxmill.report.leaderboard import as_text_table
from voxmill.report.ranking import WITH_SCORES, RankedRun, in_order, rank

HEADER = ["run", "state", "iteration", "loss", "validation", "left"]
ORDER = ("training", "failed", "interrupted", "trained", "waiting", "scored", "dropped", "diverged")
RECENT = 200


class Progress(NamedTuple):
    entry: RankedRun
    state: str
    iteration: int
    until: int
    """Its next rung, or its end."""
    recent: list[dict[str, float]]
    validation: str

    @property
    def pace(self) -> float | None:
        """Seconds an iteration."""
        spent = [sum(value for name, value in row.items() if name.endswith("_time")) for row in self.recent]
        return statistics.fmean(spent) if spent else None

    @property
    def left(self) -> int:
        return max(self.until - self.iteration, 0) * (self.state in ("training", "waiting", "failed", "interrupted"))


def status(plan: Plan) -> str:
    entries = in_order(rank(plan))
    pending = [job for job in plan.promotions if not any(job.rung in entry.rungs for entry in entries)]
    runs = [_progress(entry, pending[0].rung if pending else entry.run.until) for entry in entries]
    runs.sort(key=lambda run: ORDER.index(run.state))
    paces = [pace for run in runs if (pace := run.pace)]
    usual = statistics.median(paces) if paces else 0
    seconds = [run.left * (run.pace or usual) for run in runs]
    rows = [_row(run, own) for run, own in zip(runs, seconds)]

    ends = [*(job.rung for job in pending), max(entry.run.until for entry in entries)]
    seeds = plan.settings.sweep.seeds or 1
    later = sum(job.keep * seeds * (end - job.rung) for job, end in zip(pending, ends[1:]))
    at_once = sum(run.state == "training" for run in runs) or 1
    total = sum(seconds) + later * usual
    counts = ", ".join(f"{count} {state}" for state in ORDER if (count := sum(run.state == state for run in runs)))
    summary = f"{plan.settings.name} is {'running' if is_held(plan.paths.lock) else 'not running'}: {counts}."
    if total:
        summary += f" Its steps of training take about {_clock(total / at_once)} more, with {at_once} at a time."
    return f"{as_text_table([HEADER, *rows])}\n\n{summary}"


def _progress(entry: RankedRun, until: int) -> Progress:
    folder = entry.folder
    record = entry.folder.record()
    history = entry.folder.history()
    iteration = int(history[-1]["iteration"]) if history else 0
    state = record.get("state", "waiting")
    if entry.state != "unfinished":
        state = entry.state
        until = iteration
    elif state == "training" and not folder.is_training:
        state = "interrupted"
    elif state == "trained" and iteration < until and not record["reason"]:
        state = "waiting"

    latest = [f"loss {row['validation_loss']:.4f}" for row in history if "validation_loss" in row]
    for at, scores in folder.validation_scores().items():
        if (value := scores.get(ranking := entry.first_ranking or record["ranking"])) is not None:
            latest.append(f"{ranking} {value:.3f} at {at}")
    if entry.state in WITH_SCORES and entry.score is not None:
        latest.append(f"{entry.ranking} {entry.score:.3f}")
    return Progress(entry, state, iteration, max(until, iteration), history[-RECENT:], latest[-1] if latest else "")


def _row(run: Progress, seconds: float) -> list[str]:
    loss = f"{statistics.fmean(row['loss'] for row in run.recent[-20:]):.4f}" if run.recent else ""
    reached = f"{run.iteration} of {run.until}" if run.left else str(run.iteration)
    return [run.entry.run.name, run.state, reached, loss, run.validation, _clock(seconds) if seconds else ""]


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
