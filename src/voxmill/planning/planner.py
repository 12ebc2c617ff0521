"""Makes the plan. Whatever the config and the files' headers can show to be wrong is refused here."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from voxmill.config.datasets import Dataset
from voxmill.config.dotted import with_derived
from voxmill.config.reading import read_config
from voxmill.config.schema import Experiment
from voxmill.config.validation import validate
from voxmill.errors import UserError, about
from voxmill.files import shortened
from voxmill.planning import inputs, markers, sweep
from voxmill.planning.code import find_code
from voxmill.planning.datasets import plan_datasets
from voxmill.planning.derivation import derive
from voxmill.planning.identity import Identities
from voxmill.planning.initial import find_pretrained, find_weights
from voxmill.planning.jobs import plan_jobs
from voxmill.planning.keys import VERSIONS, digest, key
from voxmill.planning.limits import check_sizes
from voxmill.planning.paths import Paths
from voxmill.planning.plan import Plan, PlannedDataset, PlannedRun
from voxmill.planning.wiring import check_exports, check_wiring
from voxmill.project import conda_environment
from voxmill.runs import RunFolder, by_iteration
from voxmill.settings import lies_under

SHORT_KEY = 8


def read_settings(files: Sequence[Path], overrides: Mapping[str, Any] | None = None) -> Experiment:
    data = read_config(files, overrides)
    with about(_subject(files, overrides)):
        return validate(data)


def make_plan(files: Sequence[Path], overrides: Mapping[str, Any] | None = None) -> Plan:
    """Writes nothing but downloads and, once there are results, the hashes of inputs."""
    experiment = read_settings(files, overrides)
    paths = Paths.of(experiment)
    identities = Identities(paths.shared_state / "identities.json")
    with about(_subject(files, overrides)):
        conda_environment(experiment.environment)
        _check_results(paths.root)
        runs, notes = _plan_runs(experiment, paths, identities)
    if paths.root.exists():
        identities.save()
    jobs = plan_jobs(runs, paths, notes)
    return Plan(experiment, runs, jobs, notes, markers.find_done(jobs, paths))


def _subject(files: Sequence[Path], overrides: Mapping[str, Any] | None) -> str:
    return " and ".join([*map(shortened, files), *(["--config"] if overrides else [])])


def _check_results(root: Path) -> None:
    existing = next(path for path in [root, *root.parents] if path.exists())
    if not existing.is_dir():
        raise UserError(f"results: {existing} is a file. Name a folder.")


def _check_inputs_stay(datasets: dict[str, PlannedDataset], results: Path) -> None:
    for dataset in datasets.values():
        for found in dataset.items[0].inputs.values():
            if found.origin and results.resolve().is_relative_to(found.origin.files[0].resolve()):
                raise UserError(f"results: {results} lies in the input {found.origin}. Name another folder.")


def _plan_runs(experiment: Experiment, paths: Paths, identities: Identities) -> tuple[dict[str, PlannedRun], list[str]]:
    @cache
    def inspect_once(name: str, section: str) -> inputs.Inspection:
        return inputs.inspect(name, Dataset.model_validate_json(section), paths.downloads, identities)

    existing = {folder.name[-SHORT_KEY:]: folder.name for folder in paths.runs.glob("*")}
    runs: dict[str, PlannedRun] = {}
    planned: dict[str, tuple[dict[str, PlannedDataset], list[str]]] = {}
    notes: list[str] = []
    for swept, settings in sweep.expand(experiment):
        data = settings.model_dump_json(include={"datasets", "voxel_size", "unit"}) + settings.task.kind
        if data not in planned:
            planned[data] = plan_datasets(settings, lambda name, one: inspect_once(name, one.model_dump_json()))
            _check_inputs_stay(planned[data][0], paths.root)
        datasets, on_datasets = planned[data]
        run = _plan_run(settings, swept, datasets, existing, paths, identities)
        if twin := runs.get(run.key):
            raise UserError(
                f"sweep.grid: {sweep.as_text(twin.swept)} and {sweep.as_text(swept)} are the same run. Remove one."
            )
        runs[run.key] = run
        notes += on_datasets + _notes_on(run)
    return {run.name: run for run in runs.values()}, list(dict.fromkeys(notes))


def _plan_run(
    settings: Experiment,
    swept: dict[str, Any],
    datasets: dict[str, PlannedDataset],
    existing: dict[str, str],
    paths: Paths,
    identities: Identities,
) -> PlannedRun:
    def items(split: str) -> list:
        return [item for dataset in datasets.values() if dataset.split == split for item in dataset.items]

    check_wiring(settings, datasets)
    for dataset in datasets.values():
        if labels := (first := dataset.items[0]).labels:
            settings.task.check_annotation(dataset.name, first.annotation, labels.options)
    derived = derive(settings, items("train"))
    complete = with_derived(settings, {name: found.value for name, found in derived.items()})
    check_exports(settings, items("train")[0].geometry)
    check_sizes(complete, datasets, items("train")[0].geometry)
    auto = {name: VERSIONS["auto"] for name in derived if not lies_under(name, settings.unkeyed())}
    task, training = settings.task, settings.training
    training_data, validation_data = (sorted(item.key() for item in items(s)) for s in ("train", "validation"))

    # Each point of a sweep is a run of its own, also where its setting is otherwise left out of the key.
    also = {name: value for name, value in swept.items() if lies_under(name, settings.unkeyed())}
    if training.schedule.kind == "cosine":
        also["training.iterations"] = training.iterations
    if any(dataset.weight for dataset in datasets.values()):
        also["datasets"] = sorted([d.key(), d.weight or 1] for d in datasets.values() if d.split == "train")
    code, initial, pretrained = find_code(settings, identities), None, None
    if code.files:
        also["code"] = code.key()
    if training.init_from:
        with about("training.init_from"):
            initial = find_weights(training.init_from.path, paths, identities)
        also["weights"] = initial.identity
    if settings.model.pretrained:
        with about("model.pretrained"):
            pretrained = find_pretrained(settings.model.pretrained, identities)
        also["pretrained"] = pretrained.identity
    run_key = key("train", settings.keyed(), also, auto, task.version, training_data, validation_data)

    name = existing.get(run_key[:SHORT_KEY], f"{sweep.readable_name(swept)}_{run_key[:SHORT_KEY]}")
    targets = digest(task.target_settings(), task.version, {k: v for k, v in auto.items() if k.startswith("task.")})
    fixed = {name: value for name, value in training.keyed().items() if name in ("patch", "normalise")}
    fixed |= {"stride": stride} if (stride := max(training.augment.frame_stride)) > 1 else {}
    configuration = key("configure", training_data, validation_data, targets, settings.model.keyed(), fixed, auto)
    until = _until(paths.run(name), training.iterations)
    if initial and not initial.file and not paths.run(name).record():
        raise UserError(f"training.init_from: {name} has not started, and those weights are gone. Put them back.")
    return PlannedRun(
        name, run_key, settings, swept, datasets, configuration, targets, until, code, initial, pretrained
    )


def _until(folder: RunFolder, wanted: int) -> int:
    """Training is never undone, and never done again over a finished one."""
    saved, finished = by_iteration(folder.checkpoints, ".pt"), folder.record().get("iterations", 0)
    if finished and not saved and (wanted > finished or not folder.model_file.exists()):
        raise UserError(
            f"{folder.path} was trained to iteration {finished}, but has no checkpoint to go on from. "
            "Put one back, or start afresh with `voxmill set-aside`."
        )
    return max(wanted, finished, *saved)


def _notes_on(run: PlannedRun) -> list[str]:
    training, notes = run.settings.training, []
    if run.until > training.iterations:
        notes.append(f"{run.name} has {run.until} iterations already, and keeps them: training is never undone.")
    if training.schedule.kind == "cosine":
        notes.append("The cosine schedule depends on training.iterations: changing it starts new runs.")
    if any(name.startswith("task.decoder") for name in run.swept):
        notes.append("Each swept decoder trains a run of its own. A list under task.decoder is tuned on one run.")
    return notes
