"""What `voxmill status` prints: how far each run of a sweep is, from the runs' folders alone."""

import itertools
import statistics
from collections import Counter
from datetime import timedelta
from typing import NamedTuple

import pandas as pd

from voxmill.files import is_held
from voxmill.pipeline.folders import RunRecord
from voxmill.pipeline.history import Row, rows_from_the_end
from voxmill.pipeline.plan import Plan
from voxmill.report.leaderboard import format_table
from voxmill.report.ranking import WITH_SCORES, RankedRun, in_order, rank

STATE_ORDER = ("training", "failed", "interrupted", "trained", "waiting", "scored", "dropped", "diverged")
STATES_WITH_WORK_LEFT = ("training", "waiting", "failed", "interrupted")
# The pace is taken over this many of the last iterations, and the loss over that many.
ITERATIONS_TIMED = 200
ITERATIONS_AVERAGED = 20
DURATIONS = ("fetch_time", "step_time", "validation_time", "scoring_time")


class RunProgress(NamedTuple):
    """How far one run is."""

    name: str
    state: str
    iteration: int
    until: int
    """Its next rung, or its end."""
    recent_rows: list[Row]
    """The last rows of its history, the newest first."""
    validation: str
    """Its latest validation score or loss, in words."""

    @property
    def seconds_per_iteration(self) -> float | None:
        """Its recent pace, if it has begun."""
        if not self.recent_rows:
            return None
        return statistics.fmean(sum(row.get(name, 0) for name in DURATIONS) for row in self.recent_rows)

    @property
    def iterations_left(self) -> int:
        """How many iterations it has yet to train before `until`."""
        return max(self.until - self.iteration, 0) if self.state in STATES_WITH_WORK_LEFT else 0


def status_of_jobs(plan: Plan) -> str:
    """Return how many jobs of each stage are done, for an experiment that trains nothing."""
    jobs = plan.jobs.values()
    is_finished = plan.paths.marker(plan.report.id).exists()
    done = Counter(
        job.stage for job in jobs if is_finished or job.id in plan.done or plan.paths.marker(job.id).exists()
    )
    lines = [f"{stage}: {done[stage]} of {count} jobs" for stage, count in Counter(job.stage for job in jobs).items()]
    state = "running" if is_held(plan.paths.lock) else "not running"
    return "\n".join([*lines, "", f"{plan.settings.name} is {state}."])


def status(plan: Plan) -> str:
    """Return a table of the runs' progress, and a line on the whole experiment."""
    entries = in_order(rank(plan))
    pending_rungs = [job for job in plan.promotions if not any(job.rung in entry.rungs for entry in entries)]
    runs = [_progress(entry, pending_rungs[0].rung if pending_rungs else entry.run.until) for entry in entries]
    runs.sort(key=lambda run: STATE_ORDER.index(run.state))
    paces = [pace for run in runs if (pace := run.seconds_per_iteration)]
    usual_pace = statistics.median(paces) if paces else 0
    seconds_left = [run.iterations_left * (run.seconds_per_iteration or usual_pace) for run in runs]
    table = pd.DataFrame([_row(run, seconds) for run, seconds in zip(runs, seconds_left)])

    ends = [*(job.rung for job in pending_rungs), max(entry.run.until for entry in entries)]
    repeats = (plan.settings.sweep.seeds or 1) * (plan.settings.sweep.folds or 1)
    iterations_after_rungs = sum(job.keep * repeats * (end - job.rung) for job, end in zip(pending_rungs, ends[1:]))
    total_seconds = sum(seconds_left) + iterations_after_rungs * usual_pace
    counts = Counter(run.state for run in runs)
    summary = f"{plan.settings.name} is {'running' if is_held(plan.paths.lock) else 'not running'}: "
    summary += ", ".join(f"{count} {state}" for state, count in counts.items()) + "."
    if total_seconds:
        at_once = counts["training"] or 1
        summary += (
            f" Its steps of training take about {_clock(total_seconds / at_once)} more, with {at_once} at a time."
        )
    return f"{format_table(table)}\n\n{summary}"


def _progress(entry: RankedRun, until: int) -> RunProgress:
    record = entry.folder.record()
    recent_rows = list(itertools.islice(rows_from_the_end(entry.folder.history_file), ITERATIONS_TIMED))
    iteration = int(recent_rows[0]["iteration"]) if recent_rows else 0
    state: str = record.state
    if entry.state != "unfinished":
        state = entry.state
        until = iteration
    elif state == "training" and not entry.folder.is_training:
        state = "interrupted"
    elif state == "trained" and iteration < until and not record.stopped_early:
        state = "waiting"
    validation = _latest_validation(entry, record)
    return RunProgress(entry.run.name, state, iteration, max(until, iteration), recent_rows, validation)


def _latest_validation(entry: RankedRun, record: RunRecord) -> str:
    """Return the most telling figure that a run has so far: its final score, a score in training, or its loss."""
    if entry.state in WITH_SCORES and entry.score is not None:
        return f"{entry.ranking} {entry.score:.3f}"
    ranking = entry.first_ranking or record.ranking
    for iteration, scores in reversed(record.validation_scores.items()):
        if scores.get(ranking) is not None:
            return f"{ranking} {scores[ranking]:.3f} at {iteration}"
    rows = itertools.islice(rows_from_the_end(entry.folder.history_file), entry.run.settings.training.validate_every)
    return next((f"loss {row['validation_loss']:.4f}" for row in rows if "validation_loss" in row), "")


def _row(run: RunProgress, seconds_left: float) -> dict[str, str]:
    losses = [row["loss"] for row in run.recent_rows[:ITERATIONS_AVERAGED] if "loss" in row]
    return {
        "run": run.name,
        "state": run.state,
        "iteration": f"{run.iteration} of {run.until}" if run.iterations_left else str(run.iteration),
        "loss": f"{statistics.fmean(losses):.4f}" if losses else "",
        "validation": run.validation,
        "left": _clock(seconds_left) if seconds_left else "",
    }


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
