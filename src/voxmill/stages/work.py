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
from voxmill.errors import check_format
from voxmill.files import read_json
from voxmill.planning.jobs import Job
from voxmill.planning.plan import Plan
from voxmill.planning.run import PlannedRun
from voxmill.runs import RunFolder
from voxmill.stages.steps import Steps

FORMAT = 1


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
class Work:
    plan: Plan
    job: Job
    threads: int

    @staticmethod
    def of(plan: Plan, job: str, threads: int) -> "Work":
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

    @cached_property
    def steps(self) -> Steps:
        """In a hidden folder that is named by the job's key. Those of a run's earlier keys can no longer be needed."""
        job = self.job
        if job.shared:
            steps = Steps(job.shared.with_name(f".unfinished-{job.shared.name}"), job.share)
        else:
            steps = Steps(self.folder.path / f".unfinished-{job.stage}-{job.dataset}-{Path(job.name).name}", job.share)
            for other in self.folder.path.glob(".unfinished-*"):
                if other != steps.folder and other.name.rpartition("-")[0] == steps.folder.name.rpartition("-")[0]:
                    with suppress(OSError):
                        Steps(other).discard()
        steps.resume()
        return steps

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
