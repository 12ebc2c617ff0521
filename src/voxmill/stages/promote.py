"""A rung of halving: the best points go on, by the mean of their seeds' validation scores."""

import logging
import math
import statistics
from pathlib import Path

from voxmill.errors import UserError
from voxmill.files import write_json
from voxmill.metrics.scorer import Scores, common_ranking, cost
from voxmill.planning.halving import FORMAT, decided_needs
from voxmill.planning.sweep import point_of
from voxmill.runs import RunFolder
from voxmill.stages.work import JobContext

log = logging.getLogger(__name__)


def promote(context: JobContext) -> list[Path]:
    plan, job = context.plan, context.job
    entrants = {name: need for need in decided_needs(job, plan.jobs, plan.paths) if (name := plan.jobs[need].run)}
    sound = {name: folder for name in entrants if not (folder := plan.paths.run(name)).diverged}
    assessed = {name: _at(folder, job.rung) for name, folder in sound.items()}
    rankings = {JobContext.of(plan, entrants[name], 1).ranking for name in sound}
    ranking = common_ranking(rankings, assessed.values())
    if sound and all(own.get(ranking) is None for own in assessed.values()):
        raise UserError(
            f"sweep.halving: not all runs have a validation {' or '.join(sorted(rankings))} at iteration {job.rung}. "
            "Give validation data of each class, and halve tasks that share no score in experiments of their own."
        )
    scores = {name: assessed.get(name, {}).get(ranking) for name in entrants}

    points: dict[str, list[str]] = {}
    for name in entrants:
        points.setdefault(point_of(plan.runs[name].swept), []).append(name)

    def mean_cost(seeds: list[str]) -> float:
        return statistics.fmean(math.inf if (own := scores[name]) is None else cost(ranking, own) for name in seeds)

    best = sorted((seeds for seeds in points.values() if set(seeds) <= sound.keys()), key=mean_cost)[: job.keep]
    promoted = [name for seeds in best for name in seeds]
    log.info("by %s at iteration %d, these go on: %s", ranking, job.rung, ", ".join(promoted) or "none")
    outcome = {"format": FORMAT, "iteration": job.rung, "ranking": ranking, "promoted": promoted, "scores": scores}
    write_json(plan.paths.rung(job.rung), outcome)
    return [plan.paths.rung(job.rung)]


def _at(folder: RunFolder, rung: int) -> Scores:
    """The next later ones of a run that passed the rung unscored, or the last of one that stopped early."""
    assessed = folder.validation_scores()
    return assessed[next((iteration for iteration in assessed if iteration >= rung), max(assessed))]
