"""The stages that compare runs, for any kind of data: the rungs of halving, and the report with the best model."""

import logging
import math
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from voxmill.errors import UserError
from voxmill.files import remove_partials, scratch_path_for, write_json
from voxmill.metrics.scorer import Scores, common_ranking, cost
from voxmill.pipeline import halving
from voxmill.pipeline.context import JobContext
from voxmill.pipeline.folders import RunFolder, by_iteration
from voxmill.pipeline.plan import Plan
from voxmill.pipeline.stage import stage
from voxmill.pipeline.sweep import point_of
from voxmill.report.mlflow_model import DATA, write_mlflow_model
from voxmill.report.ranking import RankedPoint, rank

log = logging.getLogger(__name__)


@stage(version=1)
def promote(context: JobContext) -> list[Path]:
    """Choose the points that go on from a rung of halving, by the mean of their seeds' validation scores."""
    plan = context.plan
    job = context.job
    if not job.rung:
        return _choose_best(context)
    needs = (plan.jobs[need] for need in halving.decided_needs(job, plan.jobs, plan.paths))
    entrants = {need.run: need.id for need in needs if need.run}
    finite = [name for name in entrants if not plan.paths.run(name).diverged]
    all_scores = {name: _scores_at_rung(plan.paths.run(name), job.rung) for name in finite}
    rankings = {JobContext.of(plan, entrants[name], threads=1).ranking for name in finite}
    ranking = common_ranking(rankings, all_scores.values())
    if finite and all(scores.get(ranking) is None for scores in all_scores.values()):
        raise UserError(
            f"not all runs have a validation {' or '.join(sorted(rankings))} at iteration {job.rung}. "
            "Give validation data of each class, and halve tasks that share no score in experiments of their own.",
            key="sweep.halving",
        )
    scores = {name: all_scores.get(name, {}).get(ranking) for name in entrants}
    costs = {name: math.inf if score is None else cost(ranking, score) for name, score in scores.items()}
    seeds_by_point: dict[str, list[str]] = {}
    for name in entrants:
        seeds_by_point.setdefault(point_of(plan.runs[name].swept), []).append(name)
    points = [seeds for seeds in seeds_by_point.values() if set(seeds) <= set(finite)]
    points.sort(key=lambda seeds: statistics.fmean(costs[name] for name in seeds))
    promoted = [name for seeds in points[: job.keep] for name in seeds]

    log.info("by %s at iteration %d, these go on: %s", ranking, job.rung, ", ".join(promoted) or "none")
    outcome = {"iteration": job.rung, "ranking": ranking, "promoted": promoted, "scores": scores}
    write_json(plan.paths.rung(job.rung), {"format": halving.FORMAT} | outcome)
    return [plan.paths.rung(job.rung)]


def _choose_best(context: JobContext) -> list[Path]:
    """Name the ensemble or the run that is to be the experiment's model. All finalists go on to the report."""
    plan = context.plan
    needs = halving.decided_needs(context.job, plan.jobs, plan.paths)
    finalists = sorted({plan.jobs[need].run for need in needs} - {""})
    leader = rank(plan)[0]
    with_results = {job.run for job in plan.jobs.values() if job.for_best} & plan.ensembles.keys()
    ensembles = [name for name in with_results if leader.best.run.name in plan.ensembles[name].members]
    best = []
    if ensembles and all(entry.state == "scored" for entry in leader.entries):
        best = ensembles
        log.info("the model is %s, which averages the %d runs of the best point.", best[0], len(leader.entries))
    elif leader.best.state == "scored":
        best = [leader.best.run.name]
        log.info("%s is the best run, so it is the model.", best[0])
        if ensembles:
            log.warning("not all runs of the best point learnt something, so the model is one run and no ensemble.")
    if plan.settings.sweep.predict == "all":
        best += finalists
    file = halving.outcome_file(context.job, plan.paths)
    write_json(file, {"format": halving.FORMAT, "promoted": finalists, "best": best})
    return [file]


def _scores_at_rung(folder: RunFolder, rung: int) -> Scores:
    """Return a run's scores at a rung: the next later ones if it passed unscored, or its last if it stopped early."""
    scores = folder.record().validation_scores
    return scores[next((iteration for iteration in scores if iteration >= rung), max(scores))]


@stage(version=2)
def report(context: JobContext) -> list[Path]:
    """Rank the runs, and write the leaderboard, the report and the best model."""
    plan = context.plan
    paths = plan.paths
    if plan.settings.model.source:
        # With a finished model, there are no runs to compare.
        return []
    from voxmill.report.html import write_report

    for name, run in plan.runs.items():
        # A run from before the sweep joins it in MLflow.
        record = paths.run(name).record()
        if record.has_started and run.swept.keys() - record.swept.keys():
            paths.run(name).update_record(swept=run.swept | record.swept)
    groups = write_report(plan)
    model = save_best_model(plan, groups)
    # Failing here, when all else is done, keeps every call's exit status true without costing any result.
    if diverged := [name for name in plan.runs if paths.run(name).diverged]:
        raise UserError(
            f"{', '.join(diverged)} diverged. All other runs are done, and {paths.report} says more. "
            "Change its settings, or take it out of the sweep."
        )
    best = groups[0].best
    if best.state == "failed":
        raise UserError(f"no run learnt anything, so there is no model. {best.run.name}: {best.folder.learnt_nothing}")
    return [paths.leaderboard, paths.report, *model]


def save_best_model(plan: Plan, groups: list[RankedPoint]) -> list[Path]:
    """Save the best ensemble or run as an MLflow model, and return its folder. Until one is scored, any other stays."""
    paths = plan.paths
    best = groups[0].model
    if best.state != "scored" or not best.folder.model_file.exists():
        return []
    remove_partials(paths.model)
    with scratch_path_for(paths.model) as draft:
        write_mlflow_model(best.folder, draft, plan.modality.python_parameters)
        code = RunFolder(draft / DATA).code
        paths.model_delivery.deliver({draft: paths.model}, is_unit=lambda folder: folder == code)
    return [paths.model]


C = TypeVar("C", bound=JobContext)


def draw_snapshots(context: C, draw: Callable[[C, Path, Path, str], None]) -> list[Path]:
    """Draw each snapshot of a run that has no picture yet. `draw` takes the picture, the snapshot and a title."""
    pictures = []
    for iteration, snapshot in by_iteration(context.folder.snapshots).items():
        picture = context.folder.pictures / f"{iteration}.png"
        if not picture.exists() or picture.stat().st_mtime_ns < snapshot.stat().st_mtime_ns:
            draw(context, picture, snapshot, f"{context.run.name}, iteration {iteration}")
            log.debug("Drew %s.", picture)
        pictures.append(picture)
    return pictures


STAGES = (promote, report)
