"""The plan, which is all that rules and jobs know of an experiment, and what a kind of data must declare."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from pydantic import TypeAdapter
from pydantic_core import to_json

from voxmill.config.experiment import Experiment
from voxmill.pipeline.folders import Paths
from voxmill.pipeline.jobs import Job, JobGraph
from voxmill.pipeline.planned_run import PlannedRun, RunFactory
from voxmill.pipeline.stage import Stage
from voxmill.pipeline.sweep import SweepPoint

if TYPE_CHECKING:
    from argparse import Namespace

    import torch

    from voxmill.pipeline.context import JobContext
    from voxmill.training.build import TrainingSetup
    from voxmill.training.saved_model import SavedModel


class RunPlanner(Protocol):
    """Turns the points of a sweep into runs. One lasts for a whole plan, so it may remember the headers it read."""

    def plan(self, settings: Any, point: SweepPoint) -> tuple[PlannedRun, list[str]]:
        """Return the run of a point with those settings, and notes on what its config left open."""

    def pooled(self, settings: Any, point: SweepPoint) -> PlannedRun:
        """Return the run that all folds of a point derive their settings from, and that their ensemble is made of.

        It would train on all folds, and has each as a validation dataset too.
        """

    def builds_on(self, point: SweepPoint) -> SweepPoint | None:
        """Return the point whose run must be trained before this one's, and is planned before it, if there is one."""

    def gpu_defaults(self, settings: Any) -> dict[str, Any]:
        """Return the `gpu` preset's values for those settings and their data, by dotted key, with the iterations."""

    def iterations_for_epochs(self, settings: Any) -> int | None:
        """Return the iterations that `training.epochs` stand for, or `None` if those settings have none."""


@dataclass(frozen=True)
class Modality:
    """A kind of data, such as images or events: all that the rest of voxmill asks of it."""

    name: str
    """The name that its tasks give as their `data`."""
    experiment: type[Experiment]
    run: type[PlannedRun]
    planner: Callable[[RunFactory], RunPlanner]
    graph: type[JobGraph]
    context: "type[JobContext]"
    stages: Sequence[Stage]
    describe_datasets: Callable[[Any], list[str]]
    """Returns the lines that `voxmill check` prints for a run's datasets."""
    training_setup: "Callable[[Any, torch.device], TrainingSetup]"
    """Returns the model, loss and batches for a train job's context."""
    predict_files: "Callable[[SavedModel, torch.device, Namespace], list[Path]]"
    """Does `voxmill predict` with those arguments, and returns what it wrote."""
    python_model: "Callable[[SavedModel, torch.device], Any]"
    """Returns the object that `voxmill.load` gives, whose `predict` takes arrays."""
    python_parameters: Sequence[Mapping[str, Any]]
    """The arguments of that `predict` which MLflow passes on, as its signature lists them."""
    python_inputs: Callable[[Mapping[str, Any]], list[str]]
    """Returns the names of the arrays that this `predict` takes, given the content of a `model.pt`."""
    with_finished_model: Callable[[dict[str, Any], Mapping[str, Any]], dict[str, Any]] | None
    """Completes the content of a config with that of the `model.pt` that it applies, if the workflow can apply one."""
    what_is_tuned: str
    """The report's name for what the `tune` stage chooses."""
    what_is_predicted: str
    """The user's name for what lies in a run's `predictions/`."""
    dataset_keys: str
    """The keys that name the files of a labelled dataset, with placeholders, for advice."""

    def stage(self, name: str) -> Stage:
        """Return the stage of that name."""
        return next(stage for stage in self.stages if stage.name == name)


@dataclass(frozen=True)
class _Outline:
    """The first line of a plan's file. `voxmill clean` reads the jobs' `shared` there, in plans of any version."""

    modality: str
    jobs: dict[str, Job]
    bundles: dict[str, Job]
    notes: list[str]
    done: list[str]
    commit: str | None


# Making an adapter takes far longer than using it.
_adapter: Callable[[Any], TypeAdapter] = cache(TypeAdapter)


@dataclass(frozen=True)
class Plan:
    """An experiment's runs and jobs, frozen before any job starts."""

    modality: Modality
    settings: Experiment
    runs: dict[str, PlannedRun]
    """By name, the runs that are trained, or the one that applies a finished model."""
    ensembles: dict[str, PlannedRun]
    """By name, an ensemble for each point that has several runs. Only that of the best point is made."""
    jobs: dict[str, Job]
    """By id, each after those that it needs."""
    bundles: dict[str, Job]
    """By id, the jobs that Snakemake runs in place of their members."""
    notes: list[str]
    done: list[str]
    """The jobs that were done when the plan was made."""
    commit: str | None = None
    """The git commit of the working directory."""
    preset_note: str = ""
    """Which preset it has, and why. Unlike `notes`, this depends on the machine, and is neither keyed nor stored."""

    @cached_property
    def paths(self) -> Paths:
        """The places of the experiment's results."""
        return Paths.of(self.settings)

    @property
    def report(self) -> Job:
        """The last job, which needs all others."""
        return next(reversed(self.jobs.values()))

    @property
    def promotions(self) -> list[Job]:
        """The jobs that end each rung of halving, in order."""
        return [job for job in self.jobs.values() if job.keep]

    def run(self, name: str) -> PlannedRun:
        """Return the run or the ensemble of that name."""
        return self.runs.get(name) or self.ensembles[name]

    def job(self, job_id: str) -> Job:
        """Return the job or the bundle of that id."""
        return self.bundles.get(job_id) or self.jobs[job_id]

    def scheduled_as(self, job_id: str) -> str:
        """Return the id that Snakemake knows a job by: that of its bundle, if it is in one."""
        return self._bundle_ids.get(job_id, job_id)

    @cached_property
    def _bundle_ids(self) -> dict[str, str]:
        return {member: bundle.id for bundle in self.bundles.values() for member in bundle.members}

    def to_json(self) -> str:
        """Return the text of the plan's file: a line for its jobs, one for its settings, and one for each run."""
        outline = _Outline(self.modality.name, self.jobs, self.bundles, self.notes, self.done, self.commit)
        run_adapter = _adapter(self.modality.run)
        lines = [_adapter(_Outline).dump_json(outline), self.settings.model_dump_json().encode()]
        lines += [run_adapter.dump_json(run) for run in (self.runs | self.ensembles).values()]
        return b"\n".join(lines).decode()

    @staticmethod
    def load(
        file: Path, modalities: Mapping[str, Modality], job_id: str | None = None, with_runs: bool = True
    ) -> "Plan":
        """Read a plan. For one job, only the runs that it is of are read, since each may list thousands of files."""
        outline_line, settings_line, *run_lines = file.read_bytes().split(b"\n")
        outline = _adapter(_Outline).validate_json(outline_line)
        modality = modalities[outline.modality]
        if job_id:
            members = outline.bundles[job_id].members if job_id in outline.bundles else [job_id]
            names = {outline.jobs[member].run for member in members}
            if all(names):
                starts = tuple(b'{"name":%b,' % to_json(name) for name in names)
                run_lines = [line for line in run_lines if line.startswith(starts)]
        runs = [_adapter(modality.run).validate_json(line) for line in run_lines if with_runs]
        return Plan(
            modality,
            modality.experiment.model_validate_json(settings_line),
            {run.name: run for run in runs if not run.members},
            {run.name: run for run in runs if run.members},
            outline.jobs,
            outline.bundles,
            outline.notes,
            outline.done,
            outline.commit,
        )
