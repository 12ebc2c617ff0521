"""The plan: all that rules and jobs know of an experiment."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from pydantic import TypeAdapter
from pydantic_core import to_json

from voxmill.events.config import EventExperiment
from voxmill.events.plan import EventRun
from voxmill.images.config import ImageExperiment
from voxmill.images.plan import ImageRun
from voxmill.pipeline.folders import Paths
from voxmill.pipeline.jobs import Job


@dataclass(frozen=True)
class Plan:
    settings: ImageExperiment | EventExperiment
    runs: dict[str, ImageRun | EventRun]
    jobs: dict[str, Job]
    """By id, each after those that it needs."""
    notes: list[str]
    done: list[str]
    """The jobs that were done when the plan was made."""
    commit: str | None = None
    """Of the working directory."""

    @cached_property
    def paths(self) -> Paths:
        return Paths.of(self.settings)

    @property
    def report(self) -> Job:
        return next(reversed(self.jobs.values()))

    @property
    def promotions(self) -> list[Job]:
        return [job for job in self.jobs.values() if job.stage == "promote"]

    def to_json(self) -> str:
        """A line for each run, after one for the rest."""
        lines = [TypeAdapter(Plan).dump_json(replace(self, runs={})), *map(self._runs.dump_json, self.runs.values())]
        return b"\n".join(lines).decode()

    @staticmethod
    def load(file: Path, job: str | None = None, with_runs: bool = True) -> "Plan":
        """For a job of one run, without the others: they may each list thousands of files."""
        first, *lines = file.read_bytes().split(b"\n")[: None if with_runs else 1]
        plan = TypeAdapter(Plan).validate_json(first)
        if job and (name := plan.jobs[job].run):
            lines = [line for line in lines if line.startswith(b'{"name":%b,' % to_json(name))]
        return replace(plan, runs={run.name: run for run in map(plan._runs.validate_json, lines)})

    @property
    def _runs(self) -> TypeAdapter:
        return TypeAdapter(EventRun if isinstance(self.settings, EventExperiment) else ImageRun)
