"""Presets: whether an experiment gets the defaults for a CPU or for a GPU, and how that choice is remembered.

The defaults for a CPU are those of the settings' classes. The `gpu` preset writes others into each run's settings, so
they are part of its key like any that the user gives. Each kind of data adds its own, in its planner's `gpu_defaults`.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from voxmill.config.experiment import Experiment
from voxmill.config.training import Preset
from voxmill.config.validation import with_values
from voxmill.errors import UserError
from voxmill.files import display_path, write_text
from voxmill.gpus import has_signs_of_gpu, probe_in_subprocess
from voxmill.pipeline.folders import Paths, RunFolder
from voxmill.pipeline.initial_weights import locate_weights
from voxmill.pipeline.sweep import SweepPoint
from voxmill.settings import flatten

# This is for one step's activations: half of a card of 12 GB.
GPU_BUDGET_MIB = 6000
# `validate_every` is part of a run's key, so it must not follow the iterations, which may be raised.
GPU_INTERVALS = {
    "training.validate_every": 250,
    "training.checkpoint_every": 2500,
    "training.keep_last": 3,
    "training.snapshot_every": 10_000,
}
ITERATIONS = "training.iterations"
SWITCHING = "Write `training: {{preset: {0}}}` to train new runs with the defaults for a {1}."


class Execution(NamedTuple):
    """How Snakemake will run the jobs."""

    on_cluster: bool = False
    uses_conda: bool = False


LOCAL = Execution()


class PresetChoice(NamedTuple):
    """A preset, with the reason for it as the end of a sentence, and any advice."""

    preset: Preset
    reason: str
    advice: str = ""

    def describe(self) -> str:
        """Return the choice as the user reads it."""
        return f"training.preset is {self.preset}: {self.reason}. {self.advice}".strip()


def choose_environment(experiment: Experiment, execution: Execution) -> str:
    """Return the conda environment: the one that is named, or else `cuda` if the jobs may get a GPU."""
    wants_gpu = experiment.training.asks_for_gpu
    if experiment.environment == "auto":
        return "cuda" if wants_gpu and _expects_gpu(experiment, execution) else "cpu"
    if experiment.environment == "cpu" and wants_gpu and execution.uses_conda and execution.on_cluster:
        raise UserError(
            "the jobs would ask the cluster for a GPU, which torch cannot use in the environment `cpu`. "
            "Remove this, or write `training: {device: cpu}`.",
            key="environment",
        )
    return experiment.environment


def choose_preset(experiment: Experiment, paths: Paths, execution: Execution) -> PresetChoice:
    """Return an experiment's preset. This writes nothing, and tries the GPUs only if nothing else decides."""
    if experiment.training.preset:
        return PresetChoice(experiment.training.preset, "the config says so")
    choice = _remembered(paths) or _of_initial_weights(experiment, paths)
    if not choice:
        return _for_devices(experiment, execution)
    has_gpu = experiment.training.asks_for_gpu and _expects_gpu(experiment, execution)
    if choice.preset == "cpu" and has_gpu:
        return choice._replace(advice=f"There seems to be a GPU now. {SWITCHING.format('gpu', 'GPU')}")
    if choice.preset == "gpu" and not has_gpu:
        advice = f"Any further training here would be on the CPU, and slow. {SWITCHING.format('cpu', 'CPU')}"
        return choice._replace(advice=advice)
    return choice


def remember_preset(experiment: Experiment, paths: Paths) -> None:
    """Store the preset of a planned experiment. A run does so as it starts, so merely planning decides nothing."""
    write_text(paths.preset_file, f"{experiment.training.preset or 'cpu'}\n")


def apply_gpu_preset(
    experiment: Experiment, points: Sequence[SweepPoint], gpu_defaults: Callable[[Any], Mapping[str, Any]]
) -> list[SweepPoint]:
    """Return the points of a sweep with the `gpu` preset's value for each setting that the user has not given.

    Args:
        experiment: The settings as they were read, which still know what the config gave.
        points: The points of its sweep.
        gpu_defaults: Returns, by dotted key, the defaults that follow from a point's kind of data and its datasets.
    """
    given = flatten(experiment.model_dump(exclude_unset=True)).keys()
    defaults = [gpu_defaults(point.settings) for point in points]
    # Runs are compared with one another, so all train equally long.
    common = GPU_INTERVALS | {ITERATIONS: max(of_point[ITERATIONS] for of_point in defaults)}
    filled = []
    for point, of_point in zip(points, defaults):
        taken = given | flatten(point.changed).keys()
        values = {name: value for name, value in {**of_point, **common}.items() if name not in taken}
        filled.append(point._replace(settings=with_values(point.settings, values | {"training.preset": "gpu"})))
    return filled


def _expects_gpu(experiment: Experiment, execution: Execution) -> bool:
    return execution.on_cluster or experiment.training.device.startswith("cuda") or has_signs_of_gpu()


def _remembered(paths: Paths) -> PresetChoice | None:
    is_applied = any(paths.runs.glob("*/model.pt")) and paths.preset_file.exists()
    if not any(paths.runs.glob("*/run.json")):
        stored = paths.preset_file.read_text(encoding="utf-8", errors="replace").strip() if is_applied else ""
        return PresetChoice("gpu" if stored == "gpu" else "cpu", "its model was applied so") if stored else None
    if not paths.preset_file.exists():
        return _of_newest_run(paths)
    stored = paths.preset_file.read_text(encoding="utf-8", errors="replace").strip()
    if stored not in ("cpu", "gpu"):
        return _of_newest_run(paths)
    return PresetChoice(
        "gpu" if stored == "gpu" else "cpu", f"its runs were trained so, as {display_path(paths.preset_file)} records"
    )


def _of_newest_run(paths: Paths) -> PresetChoice:
    newest = max(paths.runs.glob("*/run.json"), key=lambda record: record.stat().st_mtime_ns)
    return PresetChoice(_preset_of_run(newest.parent) or "cpu", "its runs were trained with those defaults")


def _of_initial_weights(experiment: Experiment, paths: Paths) -> PresetChoice | None:
    """Return the preset of the run that `init_from` names, if the size of the network would depend on the preset."""
    init_from = experiment.training.init_from
    model = experiment.model
    sizes = model.families[model.kind].settings if model.is_built_in else ()
    if not init_from or model.model_fields_set >= {"width", "depth"}.intersection(sizes):
        return None
    # Weights that are absent are refused later, with their key.
    with suppress(UserError):
        file = locate_weights(Path(init_from.path).expanduser(), paths)
        if preset := _preset_of_run(file.parent) or _preset_of_run(file.parent.parent):
            return PresetChoice(preset, "the run of training.init_from had it, and the network must fit its weights")
    return None


def _preset_of_run(folder: Path) -> Preset | None:
    """Return the preset in a run's settings, or `None` if that is no run's folder. Runs of 0.1 count as `cpu`."""
    run = RunFolder(folder)
    if not (run.record_file.exists() and run.config_file.exists()):
        return None
    return run.config()["training"].get("preset") or "cpu"


def _for_devices(experiment: Experiment, execution: Execution) -> PresetChoice:
    device = experiment.training.device
    if device != "auto":
        return PresetChoice("cpu" if device == "cpu" else "gpu", f"training.device is {device}")
    if execution.on_cluster:
        advice = "If it has none for you, write `training: {device: cpu}`."
        return PresetChoice("gpu", "training will ask the cluster for a GPU", advice)
    if not has_signs_of_gpu():
        return PresetChoice("cpu", "this machine has no GPU", "With a cluster's profile, it would be gpu.")
    if execution.uses_conda:
        # The torch that could be tried here is not the one that the jobs will have.
        if experiment.environment == "cpu":
            return PresetChoice("cpu", "the conda environment `cpu` cannot use a GPU")
        return PresetChoice("gpu", "this machine has a driver for a GPU, and the jobs' environment brings its torch")
    probe = probe_in_subprocess()
    if probe.usable:
        return PresetChoice("gpu", "this machine has a GPU that torch can run on")
    return PresetChoice("cpu", probe.problem)
