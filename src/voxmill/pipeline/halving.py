"""Successive halving: its rungs, and which runs went on from each.

Every run has all its jobs in the plan. A job that comes `after` a rung needs only those of the runs that went on.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from voxmill.config.experiment import Experiment, Halving
from voxmill.errors import UserError, check_format
from voxmill.files import read_json
from voxmill.pipeline.folders import Paths
from voxmill.pipeline.hashing import key
from voxmill.pipeline.jobs import Job
from voxmill.pipeline.stage import ResourceEstimate
from voxmill.pipeline.sweep import SweepPoint, point_of

FORMAT = 1


class Rung(NamedTuple):
    iteration: int
    keep: int
    """The points that go on, with all their seeds."""


def halving_rungs(points: int, iterations: int, halving: Halving) -> list[Rung]:
    """Where a rung would come too early, the next one cuts for both.

    >>> [list(map(tuple, halving_rungs(16, iterations, Halving()))) for iterations in (800, 400)]
    [[(100, 8), (200, 4), (400, 2)], [(100, 4), (200, 2)]]
    """
    kept = []
    while points > halving.finalists:
        kept.append(points := max(math.ceil(points / halving.factor), halving.finalists))
    rungs = [Rung(iterations // halving.factor ** (len(kept) - number), keep) for number, keep in enumerate(kept)]
    return [rung for rung in rungs if rung.iteration >= halving.least]


def find_rungs(experiment: Experiment, points: Sequence[SweepPoint]) -> tuple[list[Rung], list[str]]:
    """With a note on them."""
    if not (halving := experiment.sweep.halving):
        return [], []
    iterations, *others = {point.settings.training.iterations for point in points}
    if others:
        raise UserError(
            "it sets how long each run trains. Take training.iterations out of the sweep.", key="sweep.halving"
        )
    if any((origin := point.settings.training.init_from) and origin.keep_count for point in points):
        raise UserError("its rungs count from 0. Remove training.init_from.keep_count.", key="sweep.halving")
    count = len({point_of(point.swept) for point in points})
    if not (rungs := halving_rungs(count, iterations, halving)):
        why = f"there are only {count} to choose from" if count <= halving.finalists else "the iterations are too few"
        return [], [f"sweep.halving drops nothing: {why}. See its `finalists` and `least`."]
    stages = list(zip([count, *(rung.keep for rung in rungs)], [*(rung.iteration for rung in rungs), iterations]))
    spent = sum(left * (end - start) for (left, end), start in zip(stages, [0, *(rung.iteration for rung in rungs)]))
    steps = ", then ".join(f"{left} to iteration {end}" for left, end in stages)
    return rungs, [f"Of the points, halving trains {steps}: {spent / count / iterations:.0%} of training them all."]


def promotion_jobs(rungs: Sequence[Rung], jobs: dict[str, Job], points: Sequence[SweepPoint]) -> list[Job]:
    found: list[Job] = []
    # These may change the score that ranks.
    tasks = [own.settings.task.model_dump(include=set(own.settings.task.unkeyed())) for own in points if rungs]
    for iteration, keep in rungs:
        needs = [job.id for job in jobs.values() if job.rung == iteration]
        after = found[-1].id if found else ""
        name = f"{iteration}/{key('promote', sorted(needs), after, keep, tasks)}"
        found.append(Job("promote", name, needs, 1, [ResourceEstimate()], rung=iteration, keep=keep, after=after))
    return found


def read_outcome(promotion: Job, paths: Paths) -> dict[str, Any]:
    outcome = read_json(file := paths.rung(promotion.rung))
    check_format(outcome["format"], FORMAT, file)
    return outcome


def decided_needs(job: Job, jobs: dict[str, Job], paths: Paths) -> list[str]:
    """Once the rung that it comes after is done."""
    if not job.after:
        return job.needs
    promoted = set(read_outcome(jobs[job.after], paths)["promoted"])
    return [job.after, *(need for need in job.needs if jobs[need].run in promoted)]
