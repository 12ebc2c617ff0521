"""One job of a plan as its stage sees it, and the small files that stages pass on to one another."""

import json
import logging
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from voxmill.config.experiment import Experiment
from voxmill.config.validation import get_setting, with_derived
from voxmill.errors import UserError, check_format
from voxmill.files import read_json, remove_partials, write_json
from voxmill.pipeline.blockwise import Phases
from voxmill.pipeline.delivery import is_zarr_unit
from voxmill.pipeline.folders import Paths, RunFolder
from voxmill.pipeline.jobs import Job
from voxmill.pipeline.markers import delivery_of
from voxmill.pipeline.plan import Plan
from voxmill.pipeline.planned_run import PlannedRun
from voxmill.pipeline.stage import stage
from voxmill.sampling.centring import Sum
from voxmill.settings import Derived

FORMAT = 1

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobContext:
    """What a stage's function is given. Each kind of data has a subclass."""

    plan: Plan
    job: Job
    threads: int
    minutes: float | None = None
    """The time that the job has asked a cluster for."""

    @staticmethod
    def of(plan: Plan, job_id: str, threads: int, minutes: float | None = None) -> "JobContext":
        """Return the context of a job, of the subclass for the plan's kind of data."""
        return plan.modality.context(plan, plan.jobs[job_id], threads, minutes)

    @property
    def run(self) -> PlannedRun:
        """The job's run."""
        return self.plan.run(self.job.run)

    @property
    def until(self) -> int:
        """The iteration that a train job stops at."""
        return self.job.rung or self.run.until

    @property
    def folder(self) -> RunFolder:
        """The folder of the job's run."""
        return self.plan.paths.run(self.job.run)

    @property
    def ranking(self) -> str:
        """The name of the score that ranks the run."""
        raise NotImplementedError

    def suggest_smaller_step(self, available_mib: float, activation_bytes: int) -> dict[str, object]:
        """Return settings under `training` for a step that fits a GPU with that memory, or none if there are none."""
        raise NotImplementedError

    @cached_property
    def configuration(self) -> dict[str, Any]:
        """What the `configure` stage has found for the run."""
        return read_versioned(self.plan.paths.configuration(self.run.configuration))

    @cached_property
    def settings(self) -> Experiment:
        """The run's settings with the derived ones filled in. A run that has started keeps those that it began with."""
        if self.run.applied:
            return self.run.settings
        record = self.folder.record()
        derived = record.derived if record.has_started else self.configuration["derived"]
        return with_derived(self.run.settings, {name: setting["value"] for name, setting in derived.items()})

    @cached_property
    def means(self) -> dict[str, np.ndarray]:
        """The mean image of each input, if the run subtracts those."""
        return read_arrays(mean_file(self.run, self.plan.paths)) if self.run.sums else {}

    @property
    def unfinished(self) -> Path:
        """The hidden folder of the job's drafts, which is named by its key."""
        job = self.job
        if job.shared:
            return job.shared.with_name(f".unfinished-{job.shared.name}")
        return self.folder.path / f".unfinished-{job.stage}-{job.dataset}-{Path(job.name).name}"

    @cached_property
    def phases(self) -> Phases:
        """The phases of the stage, as far as earlier jobs have got with them."""
        if not self.job.shared:
            self._discard_drafts_of_other_keys()
        phases = Phases(self.unfinished, self.job.shard)
        phases.resume()
        return phases

    def _discard_drafts_of_other_keys(self) -> None:
        without_key = self.unfinished.name.rpartition("-")[0]
        for other in self.folder.path.glob(".unfinished-*"):
            if other != self.unfinished and other.name.rpartition("-")[0] == without_key:
                with suppress(OSError):
                    Phases(other).discard()

    def deliver(self, places: dict[Path, Path], retained: Collection[Path] = ()) -> list[Path]:
        """Move each draft to its place, and return the places. What was made of the earlier result is withdrawn.

        The parts of the earlier result that are `retained` stay, and so does what was made of them in their folders.
        """
        self.phases.release()
        for stage_name in self.plan.modality.stage(self.job.stage).outdates:
            self.folder.delivery(stage_name, self.job.dataset).withdraw({path.parent for path in retained})
        for place in places.values():
            remove_partials(place)
        # Nobody has reason to save anything in a shared result, so it is one unit.
        is_unit = (lambda _: True) if self.job.shared else is_zarr_unit
        delivery_of(self.job, self.plan.paths).deliver(places, is_unit, retained)
        self.phases.discard()
        return list(places.values())

    def make_shared(self, write: Callable[[Self, Path], None]) -> list[Path]:
        """Let a function write the job's shared result at a path that it is given, and deliver that."""
        assert self.job.shared
        write(self, self.phases.draft)
        return self.deliver({self.phases.draft: self.job.shared})


@stage(version=1)
def centre(context: JobContext) -> list[Path]:
    """Merge the sums of each input's files into its mean image."""
    return context.make_shared(_write_means)


def mean_file(run: PlannedRun, paths: Paths) -> Path:
    """Return the file with the mean images that a run subtracts."""
    return paths.mean(centre.key(run.sums))


def _write_means(context: JobContext, result: Path) -> None:
    means = {}
    for name, keys in context.run.sums.items():
        summed = Sum.merge(Sum(**read_arrays(context.plan.paths.sums(key))) for key in keys)
        if not summed.samples:
            raise UserError("no training event has a hit. Loosen its `where`, or remove it.", key=f"task.inputs.{name}")
        means[name] = summed.mean
    write_arrays(result, means)


def read_versioned(path: Path) -> dict[str, Any]:
    """Read a JSON file that has a `format`, and refuse one of a newer voxmill."""
    content = read_json(path)
    check_format(content.pop("format"), FORMAT, path)
    return content


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    """Write named arrays as NumPy's `.npz`, with the format's version. No input's name starts with an underscore."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in (arrays | {"_format": FORMAT}).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Read what `write_arrays` wrote."""
    with np.load(path) as file:
        check_format(int(file["_format"]), FORMAT, path)
        return {name: file[name] for name in file if name != "_format"}


def write_configuration(
    context: JobContext, result: Path, derived: dict[str, Derived], findings: list[str], **facts: Any
) -> None:
    """Write the result of `configure`: derived settings, findings in words for the user, and facts for later jobs."""
    settings = {name: setting._asdict() for name, setting in derived.items()}
    configuration = {"format": FORMAT, **facts, "said": findings, "derived": settings}
    log.debug("\n".join(describe_configuration(configuration, context.run.settings)))
    write_json(result, configuration)


def describe_configuration(configuration: dict[str, Any], settings: Experiment) -> Iterator[str]:
    """Yield a line for each setting that was derived, with its reason, and then the other findings."""
    for name, setting in configuration["derived"].items():
        if get_setting(settings, name) is None:
            yield f"{name} is {json.dumps(setting['value'])}: {setting['reason']}."
    yield from configuration["said"]
