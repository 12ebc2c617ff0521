"""Successive halving: its rungs, and which runs went on from each.

Every run has all its jobs in the plan. A job that comes `after` a rung needs only those of the runs that went on. In
the same way, a last promotion chooses the best point of any sweep. Only its ensemble is made, and only that or its one
run predicts the new data.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from voxmill.config.experiment import Experiment, Halving
from voxmill.errors import UserError, check_format
from voxmill.files import read_json
from voxmill.pipeline.folders import Paths
from voxmill.pipeline.jobs import Job
from voxmill.pipeline.stage import Stage
from voxmill.pipeline.sweep import SweepPoint, point_of

FORMAT = 1


class Rung(NamedTuple):
    """An iteration at which runs are compared, and only the best go on."""

    iteration: int
    keep: int
    """The number of points that go on, with all their seeds."""


def halving_rungs(points: int, iterations: int, halving: Halving) -> list[Rung]:
    """Return the rungs for a sweep of that many points. Where a rung would come too early, the next cuts for both.

    >>> [list(map(tuple, halving_rungs(16, iterations, Halving()))) for iterations in (800, 400)]
    [[(100, 8), (200, 4), (400, 2)], [(100, 4), (200, 2)]]
    """
    kept = []
    while points > halving.finalists:
        points = max(math.ceil(points / halving.factor), halving.finalists)
        kept.append(points)
    rungs = [Rung(iterations // halving.factor ** (len(kept) - number), keep) for number, keep in enumerate(kept)]
    return [rung for rung in rungs if rung.iteration >= halving.least]


def find_rungs(experiment: Experiment, points: Sequence[SweepPoint]) -> tuple[list[Rung], list[str]]:
    """Return the rungs of an experiment, if it uses halving, and a note on how much training they save."""
    halving = experiment.sweep.halving
    if not halving:
        return [], []
    trainings = [point.settings.training for point in points]
    iterations, *others = {training.iterations for training in trainings}
    if others:
        raise UserError(
            "it needs runs of equally many iterations. Give one training.iterations for all, outside the sweep.",
            "sweep.halving",
        )
    if any(training.init_from and training.init_from.keep_count for training in trainings):
        raise UserError("its rungs count from 0. Remove training.init_from.keep_count.", key="sweep.halving")
    count = len({point_of(point.swept) for point in points})
    rungs = halving_rungs(count, iterations, halving)
    if not rungs:
        why = f"there are only {count} to choose from" if count <= halving.finalists else "the iterations are too few"
        return [], [f"sweep.halving drops nothing: {why}. See its `finalists` and `least`."]
    counts = [count, *(rung.keep for rung in rungs)]
    ends = [*(rung.iteration for rung in rungs), iterations]
    spent = sum(left * (end - start) for left, start, end in zip(counts, [0, *ends], ends))
    rounds = ", then ".join(f"{left} to iteration {end}" for left, end in zip(counts, ends))
    return rungs, [f"Of the points, halving trains {rounds}: {spent / count / iterations:.0%} of training them all."]


def promotion_jobs(
    promote: Stage, rungs: Sequence[Rung], jobs: dict[str, Job], points: Sequence[SweepPoint]
) -> list[Job]:
    """Return a job for each rung, which needs all runs' training up to it, and chooses those that go on."""
    if not rungs:
        return []
    # These settings are in no run's key, but may change the score that ranks.
    tasks = [point.settings.task.model_dump(include=set(point.settings.task.unkeyed())) for point in points]
    promotions: list[Job] = []
    for iteration, keep in rungs:
        needs = [job.id for job in jobs.values() if job.rung == iteration]
        after = promotions[-1].id if promotions else ""
        name = f"{iteration}/{promote.key(sorted(needs), after, keep, tasks)}"
        promotions.append(Job(promote.name, name, needs, rung=iteration, keep=keep, after=after))
    return promotions


def choice_of_best(promote: Stage, results: Sequence[str], jobs: dict[str, Job], after: str, predict: str) -> Job:
    """Return the job that chooses the experiment's model. `predict` is the value of `sweep.predict`."""
    needs = [result for result in results if not jobs[result].for_best]
    return Job(promote.name, f"best/{promote.key(sorted(needs), after, predict)}", needs, after=after)


def outcome_file(promotion: Job, paths: Paths) -> Path:
    """Return the file that a promotion writes."""
    return paths.rung(promotion.rung) if promotion.rung else paths.state / "best.json"


def read_outcome(promotion: Job, paths: Paths) -> dict[str, Any]:
    """Return what a promotion wrote: the score of each run, and the names of those that were promoted."""
    file = outcome_file(promotion, paths)
    outcome = read_json(file)
    check_format(outcome["format"], FORMAT, file)
    return outcome


def decided_needs(job: Job, jobs: dict[str, Job], paths: Paths) -> list[str]:
    """Return the ids of the jobs that a job needs. If it comes after a rung, that must be done."""
    if not job.after:
        return job.needs
    outcome = read_outcome(jobs[job.after], paths)
    promoted = set(outcome["promoted"])
    best = outcome.get("best", promoted)
    return [job.after, *(need for need in job.needs if jobs[need].run in (best if jobs[need].for_best else promoted))]
