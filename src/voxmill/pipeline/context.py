"""One job of a plan, as its stage sees it."""

import json
import logging
import sys
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from voxmill.config.experiment import Experiment
from voxmill.config.validation import get_setting, with_derived
from voxmill.errors import check_format
from voxmill.files import read_json, remove_partials, write_json
from voxmill.pipeline.blockwise import Phases
from voxmill.pipeline.delivery import is_zarr_unit
from voxmill.pipeline.folders import RunFolder
from voxmill.pipeline.jobs import Job
from voxmill.pipeline.markers import delivery_of
from voxmill.pipeline.plan import Plan
from voxmill.pipeline.planned_run import PlannedRun
from voxmill.sampling.centring import Sum
from voxmill.settings import Derived

FORMAT = 1
MODULES = dict(
    train="training.job",
    centre="pipeline.context",
    setup="train",
    assessment="train",
    drawing="plots",
    preview="plots",
    export="results",
    tabulate="table",
)
MODULES |= dict.fromkeys(("report", "promote", "snapshots"), "report.stages")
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
        return _of_its_data(plan, "context").WORK(plan, plan.jobs[job], threads)

    def part(self, name: str) -> Any:
        """A stage, the `setup` of training, its `assessment`, or the `drawing` of a snapshot.

        What differs with the kind of data is in that kind's folder.
        """
        modules = MODULES | {"targets": "dataset", "sums": "statistics"}
        if self.plan.settings.task.data == "events":
            modules |= dict.fromkeys(("targets", "configure", "sums"), "prepare") | {"tune": "predict"}
        return getattr(_of_its_data(self.plan, modules.get(name, name)), name)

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
    return import_module("voxmill." + (module if "." in module else f"{plan.settings.task.data}.{module}"))


# What `configure` has found, for the user and for later jobs.


log = logging.getLogger(__name__)


def write_configuration(
    context: JobContext, result: Path, derived: dict[str, Derived], said: list[str], **facts: Any
) -> None:
    """`said` are the findings that are no settings."""
    found = {"format": FORMAT, **facts, "said": said, "derived": {name: own._asdict() for name, own in derived.items()}}
    log.debug("\n".join(_lines(found, context.run.settings)))
    write_json(result, found)


def explain(plan: Plan) -> str:
    """Once for all runs that were configured alike."""
    alike: dict[str, list[str]] = {}
    for run in plan.runs.values():
        lines = _lines(read_versioned(plan.paths.configuration(run.configuration)), run.settings)
        alike.setdefault("\n  ".join(lines), []).append(run.name)
    return "\n".join(
        f"{first}{f' and {len(others)} more' * bool(others)}:\n  {text}" for text, (first, *others) in alike.items()
    )


def _lines(configuration: dict[str, Any], settings: Experiment) -> Iterator[str]:
    for name, found in configuration["derived"].items():
        if get_setting(settings, name) is None:
            yield f"{name} is {json.dumps(found['value'])}: {found['reason']}."
    yield from configuration["said"]


if __name__ == "__main__":
    print(explain(Plan.load(Path(sys.argv[1]))))


# The mean image of each input, from the sums of its files.


def centre(context: JobContext, result: Path) -> None:
    def parts(keys: list[str]) -> Sum:
        return Sum.merge(Sum(**read_arrays(context.plan.paths.sums(key))) for key in keys)

    write_arrays(result, {name: parts(keys).mean for name, keys in context.run.sums.items()})
