"""The leaderboard, the report and the best model."""

import json
import logging
import math
import platform
import shutil
import statistics
from pathlib import Path
from typing import Any

import yaml

from voxmill.errors import UserError
from voxmill.files import remove_partials, scratch_path_for, write_json
from voxmill.metrics.scorer import Scores, common_ranking, cost
from voxmill.pipeline.context import JobContext
from voxmill.pipeline.folders import Paths, RunFolder, by_iteration
from voxmill.pipeline.halving import FORMAT, decided_needs
from voxmill.pipeline.sweep import point_of
from voxmill.report.html import write_report
from voxmill.report.ranking import SeedGroup


def report(context: JobContext) -> list[Path]:
    paths = context.plan.paths
    for name, run in context.plan.runs.items():
        # A run from before the sweep joins it in MLflow.
        if (record := paths.run(name).record()) and run.swept.keys() - record["swept"].keys():
            paths.run(name).update_record(swept=run.swept | record["swept"])
    groups = write_report(context.plan)
    model = save_best(paths, groups)
    # Failing here, when all else is done, keeps every call's exit status true without costing any result.
    if diverged := [name for name in context.plan.runs if paths.run(name).diverged]:
        raise UserError(
            f"{', '.join(diverged)} diverged. All other runs are done, and {paths.report} says more. "
            "Change its settings, or take it out of the sweep."
        )
    if (best := groups[0].best).state == "failed":
        raise UserError(f"no run learnt anything, so there is no model. {best.run.name}: {best.folder.learnt_nothing}")
    return [paths.leaderboard, paths.report, *model]


# The best run as an MLflow model. That is a folder with a description, so writing it needs no MLflow.


# By the kind of data: what `predict` takes besides it.
PARAMETERS = {
    "images": [
        {"name": "output", "type": "string", "default": "segmentation", "shape": None},
        {"name": "axes", "type": "string", "default": "", "shape": None},
        {"name": "voxel_size", "type": "double", "default": [], "shape": [-1]},
        {"name": "mirrors", "type": "boolean", "default": False, "shape": None},
    ]
}


def save_best(paths: Paths, groups: list[SeedGroup]) -> list[Path]:
    """Until a run is scored, any earlier one stays."""
    best = groups[0].best
    if best.state != "scored" or not best.folder.model_file.exists():
        return []
    # It names no requirements, or MLflow would look for voxmill on a registry.
    flavour = {"loader_module": "voxmill.pyfunc", "data": "data", "python_version": platform.python_version()}
    # MLflow passes on only those keys of `model_config` that are listed here.
    configurable = {"config": {"trust_code": False}}
    described: dict[str, Any] = {
        "flavors": {"python_function": flavour | configurable},
        "metadata": {"run": best.run.name, "scores": best.scores},
    }
    if parameters := PARAMETERS.get(best.run.settings.task.data):
        described["signature"] = {"inputs": None, "outputs": None, "params": json.dumps(parameters)}
    remove_partials(paths.model)
    with scratch_path_for(paths.model) as draft:
        data = RunFolder(draft / "data")
        data.path.mkdir(parents=True)
        shutil.copyfile(best.folder.model_file, data.model_file)
        if best.folder.code.is_dir():
            shutil.copytree(best.folder.code, data.code, ignore=shutil.ignore_patterns("__pycache__"))
        (draft / "MLmodel").write_text(yaml.safe_dump(described, allow_unicode=True), encoding="utf-8")
        paths.model_delivery.deliver({draft: paths.model}, is_unit=lambda folder: folder == data.code)
    return [paths.model]


# A run's snapshots, drawn as panels.


log = logging.getLogger(__name__)


def snapshots(context: JobContext) -> list[Path]:
    pictures = []
    for iteration, snapshot in by_iteration(context.folder.snapshots).items():
        picture = context.folder.pictures / f"{iteration}.png"
        if not picture.exists() or picture.stat().st_mtime_ns < snapshot.stat().st_mtime_ns:
            title = f"{context.run.name}, iteration {iteration}"
            context.part("drawing")(context, picture, snapshot, title)
            log.debug("Drew %s.", picture)
        pictures.append(picture)
    return pictures


# A rung of halving: the best points go on, by the mean of their seeds' validation scores.


def promote(context: JobContext) -> list[Path]:
    plan = context.plan
    job = context.job
    entrants = {name: need for need in decided_needs(job, plan.jobs, plan.paths) if (name := plan.jobs[need].run)}
    sound = {name: folder for name in entrants if not (folder := plan.paths.run(name)).diverged}
    assessed = {name: _at(folder, job.rung) for name, folder in sound.items()}
    rankings = {JobContext.of(plan, entrants[name], 1).ranking for name in sound}
    ranking = common_ranking(rankings, assessed.values())
    if sound and all(own.get(ranking) is None for own in assessed.values()):
        raise UserError(
            f"not all runs have a validation {' or '.join(sorted(rankings))} at iteration {job.rung}. "
            "Give validation data of each class, and halve tasks that share no score in experiments of their own.",
            key="sweep.halving",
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
