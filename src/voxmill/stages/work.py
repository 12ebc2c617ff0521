"""One job of a plan, as its stage sees it."""

import zipfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from voxmill.config.dotted import with_derived
from voxmill.config.schema import Experiment
from voxmill.delivery import is_zarr_unit
from voxmill.errors import check_format
from voxmill.files import read_json, remove_partials
from voxmill.planning.jobs import Job
from voxmill.planning.markers import delivery_of
from voxmill.planning.plan import Plan
from voxmill.planning.run import PlannedRun
from voxmill.runs import RunFolder
from voxmill.stages.steps import Phases

FORMAT = 1
DERIVED_STAGES = {"predict": ("export", "segment", "tabulate"), "segment": ("export",)}


def read_versioned(path: Path) -> dict[str, Any]:
    found = read_json(path)
    check_format(found.pop("format"), FORMAT, path)
    return found


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    """No input's name starts with an underscore."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in (arrays | {"_format": FORMAT}).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with np.load(path) as file:
        check_format(int(file["_format"]), FORMAT, path)
        return {name: file[name] for name in file if name != "_format"}


@dataclass(frozen=True)
class JobContext:
    plan: Plan
    job: Job
    threads: int

    @staticmethod
    def of(plan: Plan, job: str, threads: int) -> "JobContext":
        """With what its kind of data adds."""
        return _of_its_data(plan, "work").WORK(plan, plan.jobs[job], threads)

    def part(self, name: str) -> Any:
        """A stage, the `setup` of training, its `assessment`, or the `drawing` of a snapshot.

        What differs with the kind of data is in that kind's folder.
        """
        shared = f"{__package__}.{name}"
        return getattr(import_module(shared) if find_spec(shared) else _of_its_data(self.plan, name), name)

    @property
    def run(self) -> PlannedRun:
        return self.plan.runs[self.job.run]

    @property
    def until(self) -> int:
        return self.job.rung or self.run.until

    @property
    def folder(self) -> RunFolder:
        return self.plan.paths.run(self.job.run)

    @property
    def ranking(self) -> str:
        """The score that ranks its run."""
        raise NotImplementedError

    @property
    def unfinished(self) -> Path:
        """The hidden folder of its drafts, which is named by the job's key."""
        job = self.job
        if job.shared:
            return job.shared.with_name(f".unfinished-{job.shared.name}")
        return self.folder.path / f".unfinished-{job.stage}-{job.dataset}-{Path(job.name).name}"

    @cached_property
    def phases(self) -> Phases:
        """Its steps so far. Those of a run's earlier keys can no longer be needed, and are removed."""
        without_key = self.unfinished.name.rpartition("-")[0]
        for other in () if self.job.shared else self.folder.path.glob(".unfinished-*"):
            if other != self.unfinished and other.name.rpartition("-")[0] == without_key:
                with suppress(OSError):
                    Phases(other).discard()
        phases = Phases(self.unfinished, self.job.share)
        phases.resume()
        return phases

    def deliver(self, drafts: dict[Path, Path]) -> None:
        """Move each draft to its place, and end the stage. What was derived from the earlier result is withdrawn."""
        self.phases.release()
        for stage in DERIVED_STAGES.get(self.job.stage, ()):
            self.folder.delivery(stage, self.job.dataset).withdraw()
        for place in drafts.values():
            remove_partials(place)
        # Nobody has reason to save anything in a shared result, so it is one unit.
        is_unit = (lambda _: True) if self.job.shared else is_zarr_unit
        delivery_of(self.job, self.plan.paths).deliver(drafts, is_unit)
        self.phases.discard()

    @cached_property
    def configuration(self) -> dict[str, Any]:
        return read_versioned(self.plan.paths.configuration(self.run.configuration))

    @cached_property
    def settings(self) -> Experiment:
        """The run's settings with the derived ones filled in. Once it has started, its folder has those."""
        record = self.folder.record()
        derived = record["derived"] if record else self.configuration["derived"]
        return with_derived(self.run.settings, {name: found["value"] for name, found in derived.items()})

    @cached_property
    def means(self) -> dict[str, np.ndarray]:
        """The mean image of each input, if the run subtracts those."""
        return read_arrays(self.plan.paths.mean(self.run.mean_key)) if self.run.sums else {}


def _of_its_data(plan: Plan, module: str) -> ModuleType:
    return import_module(f"{__package__}.{plan.settings.task.data}.{module}")
