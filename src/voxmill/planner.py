"""Makes the plan. Whatever the config and the files' headers can show to be wrong is refused here."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from voxmill.config.experiment import Experiment
from voxmill.config.reading import read_config
from voxmill.config.validation import validate_experiment
from voxmill.errors import UserError, error_prefix
from voxmill.events.config import EventExperiment
from voxmill.events.plan import EventRun
from voxmill.events.planner import EventPlanner, describe_events
from voxmill.files import display_path
from voxmill.images.config import ImageExperiment
from voxmill.images.planner import ImagePlanner, describe_images
from voxmill.pipeline import halving, markers, sweep
from voxmill.pipeline.folders import Paths
from voxmill.pipeline.halving import decided_needs
from voxmill.pipeline.hashing import HashCache, key
from voxmill.pipeline.jobs import Job, shard_jobs
from voxmill.pipeline.plan import Plan
from voxmill.pipeline.planned_run import PlannedRun, RunFactory
from voxmill.pipeline.stage import ResourceEstimate
from voxmill.pipeline.sweep import as_text
from voxmill.project import commit, conda_environment

UNLIKE_VALIDATION = (
    "The runs have different validation data, so each is ranked only among those with the same, and the model is the "
    "best of the first run's kind. To rank them all, give them one `split: validation` dataset and one voxel size."
)


def read_settings(files: Sequence[Path], overrides: Mapping[str, Any] | None = None) -> Experiment:
    data = read_config(files, overrides)
    with error_prefix(_subject(files, overrides)):
        return validate_experiment(data)


def make_plan(files: Sequence[Path], overrides: Mapping[str, Any] | None = None, to_run: bool = False) -> Plan:
    """Writes nothing but downloads and, once there are results or it is `to_run`, the hashes of inputs."""
    experiment = read_settings(files, overrides)
    paths = Paths.of(experiment)
    hashes = HashCache(paths.shared_state / "identities.json")
    with error_prefix(_subject(files, overrides)):
        conda_environment(experiment.environment)
        _check_results(paths.root)
        runs, jobs, notes = _plan_runs(experiment, RunFactory(paths, hashes, bool(experiment.sweep.halving)))
    if to_run or paths.root.exists():
        hashes.save()
    assert isinstance(experiment, ImageExperiment | EventExperiment)
    done = markers.find_done(jobs, paths)
    jobs = shard_jobs(jobs, set(done), experiment.jobs)
    return Plan(experiment, runs, jobs, notes, done + markers.find_shares_done(jobs, set(done), paths), commit())


def _subject(files: Sequence[Path], overrides: Mapping[str, Any] | None) -> str:
    return " and ".join([*map(display_path, files), *(["--config"] if overrides else [])])


def _check_results(root: Path) -> None:
    existing = next(path for path in [root, *root.parents] if path.exists())
    if not existing.is_dir():
        raise UserError(f"{existing} is a file. Name a folder.", key="results")


def _plan_runs(experiment: Experiment, run_factory: RunFactory) -> tuple[dict[str, Any], dict[str, Job], list[str]]:
    planner: Any = {"images": ImagePlanner, "events": EventPlanner}[experiment.task.data](run_factory)
    runs: dict[str, PlannedRun] = {}
    jobs: dict[str, Job] = {}
    results = []
    points = list(sweep.expand_sweep(experiment))
    rungs, notes = halving.find_rungs(experiment, points)
    for name, ends in experiment.sweep.ranges.items():
        if not ends.log and 0 < 30 * ends.min < ends.max:
            notes.append(f"Few samples of {name} will be near {ends.min:g}. `log: true` would spread them.")
    for point in points:
        run, on_datasets = planner.plan(point.settings, point)
        if twin := runs.get(run.key):
            raise UserError(
                f"{sweep.as_text(twin.swept)} and {sweep.as_text(run.swept)} are the same run. Remove one.", key="sweep"
            )
        runs[run.key] = run
        results += planner.graph(run, run_factory.paths, jobs, [rung.iteration for rung in rungs]).results()
        notes += on_datasets + _notes_on(run)
    if len({run.validation_key for run in runs.values()}) > 1:
        if rungs:
            raise UserError(
                "the runs have different validation data, so their scores cannot say which should go "
                "on. Give all the same `split: validation` dataset and voxel size, or remove `halving`.",
                key="sweep.halving",
            )
        notes.append(UNLIKE_VALIDATION)
    notes = list(dict.fromkeys(notes))
    promotions = halving.promotion_jobs(rungs, jobs, points)
    after = promotions[-1].id if promotions else ""
    name = key("report", results, [run.swept for run in runs.values()], notes, after)
    report = Job("report", name, results, 1, [ResourceEstimate(minutes=len(runs) / 20)], after=after)
    return {run.name: run for run in runs.values()}, jobs | {job.id: job for job in (*promotions, report)}, notes


def _notes_on(run: PlannedRun) -> list[str]:
    training = run.settings.training
    notes = []
    if run.until > training.iterations:
        notes.append(f"{run.name} has {run.until} iterations already, and keeps them: training is never undone.")
    if training.schedule.kind == "cosine":
        notes.append("The cosine schedule depends on training.iterations: changing it starts new runs.")
    if any(name.startswith("task.decoder") for name in run.swept):
        notes.append("Each swept decoder trains a run of its own. A list under task.decoder is tuned on one run.")
    return notes


# A plan in words, for `voxmill check`.


def summarise(plan: Plan) -> str:
    described = (
        describe_events(run) if isinstance(run, EventRun) else describe_images(run) for run in plan.runs.values()
    )
    datasets = {dataset: None for own in described for dataset in own}
    done = set(plan.done)
    lines = [f"{plan.settings.name}: results in {plan.paths.experiment}", "", "Datasets", *datasets, "", "Runs"]
    for run in plan.runs.values():
        record = plan.paths.run(run.name).record()
        reached = record.get("iterations", 0)
        is_over = reached >= run.until or (record.get("state") == "trained" and record["reason"])
        state = "trained" if is_over else f"trained to {reached}" if reached else "to train"
        state = "diverged" if record.get("state") == "diverged" else state
        swept = "".join(f", {name}: {as_text(value)}" for name, value in run.swept.items())
        lines.append(f"  {run.name} ({state}): {run.until} iterations{swept}")
    pending = Counter(plan.jobs[job].rule for job in _pending(plan, done))
    todo = ", ".join(f"{count} {stage}" for stage, count in pending.items()) or "none"
    later = ", and then those of the runs that go on" * any(job.id not in done for job in plan.promotions)
    return "\n".join([*lines, "", *plan.notes, f"Jobs to run: {todo}{later}."])


def _pending(plan: Plan, done: set[str]) -> list[str]:
    """A shared result that is gone is made again only for a job that needs it."""
    wanted = {plan.report.id}
    for job in reversed(plan.jobs.values()):
        if job.id in wanted and job.id not in done:
            is_open = job.after and job.after not in done
            wanted.update([job.after] if is_open else decided_needs(job, plan.jobs, plan.paths))
    return [job for job in plan.jobs if job in wanted and job not in done]
