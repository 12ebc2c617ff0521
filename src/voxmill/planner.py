"""From config files to a plan, and that plan in words.

Whatever the config and the headers of its files can show to be wrong is refused here, before any job starts.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from voxmill.config.experiment import Experiment
from voxmill.config.reading import read_config
from voxmill.config.validation import get_setting, with_values
from voxmill.errors import UserError, error_prefix
from voxmill.files import display_path
from voxmill.modalities import modality_of, parse_experiment
from voxmill.pipeline import halving, markers, sweep
from voxmill.pipeline.context import describe_configuration, read_versioned
from voxmill.pipeline.cost import describe_cost
from voxmill.pipeline.folders import Paths, RunRecord
from voxmill.pipeline.hashing import HashCache
from voxmill.pipeline.jobs import Job, bundle_jobs, shard_jobs
from voxmill.pipeline.model_files import find_model_file, read_without_tensors
from voxmill.pipeline.plan import Modality, Plan, RunPlanner
from voxmill.pipeline.planned_run import PlannedRun, RunFactory
from voxmill.pipeline.presets import ITERATIONS, LOCAL, Execution, apply_gpu_preset, choose_environment, choose_preset
from voxmill.pipeline.stage import ResourceEstimate
from voxmill.project import commit, conda_environment
from voxmill.report import stages as report_stages
from voxmill.settings import flatten

UNLIKE_VALIDATION = (
    "The runs have different validation data, so each is ranked only among those with the same, and the model is the "
    "best of the first run's kind. To rank them all, give them one `split: validation` dataset and one voxel size."
)
# A range whose ends differ by more than this factor is better sampled on a logarithmic scale.
WIDE_RANGE = 30
REPORT_MINUTES_PER_RUN = 1 / 20


def read_settings(files: Sequence[Path], overrides: Mapping[str, Any] | None = None) -> Experiment:
    """Merge config files, and then the values of `--config`, into a checked experiment."""
    content = read_config(files, overrides)
    with error_prefix(_name_sources(files, overrides)):
        return parse_experiment(_with_finished_model(content))


def _with_finished_model(content: dict[str, Any]) -> dict[str, Any]:
    """Return a config's content with the settings that the model of `model.from` brings, if it names one."""
    model = content.get("model")
    source = model.get("from") if isinstance(model, dict) else None
    if not source:
        return content
    with error_prefix(key="model.from"):
        if not isinstance(source, str):
            raise UserError("give one path, such as results/NAME/model.")
        stored = read_without_tensors(find_model_file(Path(source).expanduser()))
        complete = modality_of(stored["task"]["kind"]).with_finished_model
        if not complete:
            raise UserError("this model is not for images. Apply it with `voxmill predict`.")
    return complete(content, stored)


def make_plan(
    files: Sequence[Path],
    overrides: Mapping[str, Any] | None = None,
    to_run: bool = False,
    execution: Execution = LOCAL,
) -> Plan:
    """Plan the experiment of those config files.

    This writes nothing but downloads and, once there are results or the plan is `to_run`, the hashes of inputs.
    """
    as_read = read_settings(files, overrides)
    modality = modality_of(as_read.task.kind)
    paths = Paths.of(as_read)
    hashes = HashCache(paths.shared_state / "identities.json")
    with error_prefix(_name_sources(files, overrides)):
        environment = choose_environment(as_read, execution)
        conda_environment(environment)
        _check_results(paths.root)
        choice = choose_preset(as_read, paths, execution)
        experiment = with_values(as_read, {"environment": environment, "training.preset": choice.preset})
        run_factory = RunFactory(paths, hashes, bool(experiment.sweep.halving))
        runs, ensembles, jobs, notes = _plan_runs(experiment, as_read, modality, run_factory)
    if to_run or paths.root.exists():
        hashes.save()
    done = markers.find_done(jobs, paths)
    jobs = shard_jobs(jobs, set(done), experiment.jobs)
    done += markers.find_shards_done(jobs, set(done), paths)
    bundles = bundle_jobs(jobs, _needed_jobs(jobs, set(done)), experiment.jobs)
    return Plan(modality, experiment, runs, ensembles, jobs, bundles, notes, done, commit(), choice.describe())


def _name_sources(files: Sequence[Path], overrides: Mapping[str, Any] | None) -> str:
    names = [display_path(file) for file in files]
    if overrides:
        names.append("--config")
    return " and ".join(names)


def _check_results(root: Path) -> None:
    existing = next(path for path in [root, *root.parents] if path.exists())
    if not existing.is_dir():
        raise UserError(f"{existing} is a file. Name a folder.", key="results")


def _plan_runs(
    experiment: Experiment, as_read: Experiment, modality: Modality, run_factory: RunFactory
) -> tuple[dict[str, PlannedRun], dict[str, PlannedRun], dict[str, Job], list[str]]:
    """Return the runs and the ensembles by name, all jobs by id, and notes. `as_read` knows what the config gave."""
    planner = modality.planner(run_factory)
    points = list(sweep.expand_sweep(experiment))
    if experiment.training.preset == "gpu":
        points = apply_gpu_preset(as_read, points, planner.gpu_defaults)
    points = [_with_epochs_as_iterations(point, as_read, planner) for point in points]
    rungs, notes = halving.find_rungs(experiment, points)
    for name, ends in experiment.sweep.ranges.items():
        if not ends.log and 0 < WIDE_RANGE * ends.min < ends.max:
            notes.append(f"Few samples of {name} will be near {ends.min:g}. `log: true` would spread them.")

    runs: dict[str, PlannedRun] = {}
    by_point: dict[str, list[tuple[sweep.SweepPoint, PlannedRun]]] = defaultdict(list)
    for point, is_implied in _with_those_built_on(points, planner, bool(experiment.sweep.halving)):
        run, dataset_notes = planner.plan(point.settings, point)
        if twin := runs.get(run.key):
            if is_implied:
                continue
            both = f"{sweep.as_text(twin.swept)} and {sweep.as_text(run.swept)}"
            raise UserError(f"{both} are the same run. Remove one.", key="sweep")
        runs[run.key] = run
        run_factory.names[run.key] = run.name
        by_point[sweep.point_of(run.swept)].append((point, run))
        notes += dataset_notes + _notes_on(run)

    ensembles = {}
    jobs: dict[str, Job] = {}
    results = []
    for (point, first), *others in by_point.values():
        members = [first, *(run for _, run in others)]
        ensemble = run_factory.ensemble(planner.pooled(point.settings, point) if point.fold else first, members)
        graphs = [modality.graph(run, run_factory.paths, jobs, [rung.iteration for rung in rungs]) for run in members]
        of_ensemble = modality.graph(ensemble, run_factory.paths, jobs)
        for graph in graphs:
            graph.pooled = of_ensemble if point.fold else graph
            results += graph.add_all(modality.stages)
        if _can_be_averaged(members):
            of_ensemble.members = graphs
            results += of_ensemble.add_all(modality.stages)
        if point.fold or of_ensemble.members:
            ensembles[ensemble.name] = ensemble

    if len({run.validation_key for run in runs.values()}) > 1:
        if rungs:
            raise UserError(
                "the runs have different validation data, so their scores cannot say which should go "
                "on. Give all the same `split: validation` dataset and voxel size, or remove `halving`.",
                key="sweep.halving",
            )
        notes.append(UNLIKE_VALIDATION)
    notes = list(dict.fromkeys(notes))

    promotions = halving.promotion_jobs(report_stages.promote, rungs, jobs, points)
    candidates = {jobs[result].run for result in results if jobs[result].for_best}
    if candidates & ensembles.keys() or (experiment.sweep.predict == "best" and len(candidates) > 1):
        last_rung = promotions[-1].id if promotions else ""
        best = halving.choice_of_best(report_stages.promote, results, jobs, last_rung, experiment.sweep.predict)
        promotions.append(best)
    after = promotions[-1].id if promotions else ""
    report_key = report_stages.report.key(results, [run.swept for run in runs.values()], notes, after)
    estimate = ResourceEstimate(minutes=REPORT_MINUTES_PER_RUN * len(runs))
    report = Job(report_stages.report.name, report_key, results, estimates=[estimate], after=after)
    jobs |= {job.id: job for job in (*promotions, report)}
    return {run.name: run for run in runs.values()}, ensembles, jobs, notes


def _with_epochs_as_iterations(point: sweep.SweepPoint, as_read: Experiment, planner: RunPlanner) -> sweep.SweepPoint:
    """Return a point with the iterations that its epochs stand for. A run's own config has both, and they agree."""
    iterations = planner.iterations_for_epochs(point.settings)
    if not iterations:
        return point
    given = as_read.training.iterations if "iterations" in as_read.training.model_fields_set else iterations
    if flatten(point.changed).get(ITERATIONS, given) != iterations:
        raise UserError(f"these are {iterations:,} iterations. Remove either them or {ITERATIONS}.", "training.epochs")
    return point._replace(settings=with_values(point.settings, {ITERATIONS: iterations}))


def _with_those_built_on(
    points: Sequence[sweep.SweepPoint], planner: RunPlanner, halves: bool
) -> list[tuple[sweep.SweepPoint, bool]]:
    """Return the points, each after any that it builds on, and for each whether only another one asks for it."""
    independent = []
    implied = []
    dependent = []
    for point in points:
        earlier = planner.builds_on(point)
        if not earlier:
            independent.append((point, False))
            continue
        differences = {name: get_setting(point.settings, name) for name in earlier.swept.keys() - point.swept.keys()}
        if halves:
            raise UserError("it might drop the first network of auto-context. Remove one of them.", "sweep.halving")
        implied.append((earlier, True))
        dependent.append((point._replace(swept=point.swept | differences), False))
    return independent + implied + dependent


def _can_be_averaged(runs: Sequence[PlannedRun]) -> bool:
    """Tell whether the runs of a point make an ensemble. Those that voxmill 0.1 began have other derived settings."""
    return len(runs) > 1 and runs[0].can_be_averaged and len({run.configuration for run in runs}) == 1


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


def _needed_jobs(jobs: dict[str, Job], done: set[str]) -> set[str]:
    """Return the pending jobs that the report may need. A shared result that is gone is made again only for those."""
    needed = {next(reversed(jobs))}
    for job in reversed(jobs.values()):
        if job.id in needed and job.id not in done:
            needed.update(job.needs)
    return needed - done


def _wanted_jobs(plan: Plan) -> list[Job]:
    """Return the pending jobs that the report needs, as far as halving has decided.

    Until the best run is known, the jobs of the first ensemble or run stand for those of the best.
    """
    done = set(plan.done)
    wanted = {plan.report.id}
    for job in reversed(plan.jobs.values()):
        if job.id not in wanted or job.id in done:
            continue
        if not job.after or job.after in done:
            wanted.update(halving.decided_needs(job, plan.jobs, plan.paths))
            continue
        wanted.add(job.after)
        if not plan.jobs[job.after].rung:
            for_best = [plan.jobs[need] for need in job.needs if plan.jobs[need].for_best]
            first = min(for_best, key=lambda need: need.run not in plan.ensembles).run
            wanted.update(need.id for need in for_best if need.run == first)
    return [job for job in plan.jobs.values() if job.id in wanted and job.id not in done]


def pending_jobs(plan: Plan) -> list[Job]:
    """Return the jobs and bundles that Snakemake will run for the report."""
    return [plan.job(job_id) for job_id in dict.fromkeys(plan.scheduled_as(job.id) for job in _wanted_jobs(plan))]


def summarise(plan: Plan) -> str:
    """Return what `voxmill check` prints: the datasets, the runs, and the jobs that are left with their cost."""
    datasets = dict.fromkeys(line for run in plan.runs.values() for line in plan.modality.describe_datasets(run))
    lines = [f"{plan.settings.name}: results in {plan.paths.experiment}", "", "Datasets", *datasets, "", "Runs"]
    for run in plan.runs.values():
        if run.applied:
            lines.append(f"  {run.name}: it applies {run.applied.file}, and trains nothing")
            continue
        state = _training_state(plan.paths.run(run.name).record(), run.until)
        swept = "".join(f", {name}: {sweep.as_text(value)}" for name, value in run.swept.items())
        lines.append(f"  {run.name} ({state}): {run.until} iterations{swept}")
    if any(job.for_best and job.run in plan.ensembles for job in plan.jobs.values()):
        lines.append("  The model will be the ensemble of the best point's runs.")
    counts = Counter(job.rule for job in pending_jobs(plan))
    jobs = ", ".join(f"{count} {rule}" for rule, count in counts.items()) or "none"
    if any(job.id not in plan.done for job in plan.promotions):
        jobs += ", and then those of the runs that go on"
    lines += ["", plan.preset_note, *plan.notes]
    if counts:
        lines.append(describe_cost(_wanted_jobs(plan), plan.paths.root, plan.settings.training.preset == "gpu"))
    return "\n".join([*lines, f"Jobs to run: {jobs}."])


def _training_state(record: RunRecord, until: int) -> str:
    if record.state == "diverged":
        return "diverged"
    if record.iterations >= until or record.stopped_early:
        return "trained"
    return f"trained to {record.iterations}" if record.iterations else "to train"


def explain_derived_settings(plan: Plan) -> str:
    """Return what `snakemake configure` prints: each derived setting with its reason, once for runs that are alike."""
    names_by_text: dict[str, list[str]] = {}
    for run in plan.runs.values():
        lines = describe_configuration(read_versioned(plan.paths.configuration(run.configuration)), run.settings)
        names_by_text.setdefault("\n  ".join(lines), []).append(run.name)
    paragraphs = []
    for text, (first, *others) in names_by_text.items():
        heading = f"{first} and {len(others)} more" if others else first
        paragraphs.append(f"{heading}:\n  {text}")
    return "\n".join(paragraphs)
