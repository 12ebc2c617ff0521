"""The plan: all that rules and jobs know of an experiment."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import TypeAdapter

from voxmill.config.events import EventExperiment
from voxmill.config.images.experiment import ImageExperiment
from voxmill.planning.events.plan import EventRun
from voxmill.planning.images.plan import ImageRun
from voxmill.planning.jobs import Job
from voxmill.planning.paths import Paths


@dataclass(frozen=True)
class Plan:
    settings: ImageExperiment | EventExperiment
    runs: dict[str, ImageRun | EventRun]
    jobs: dict[str, Job]
    """By id, each after those that it needs."""
    notes: list[str]
    done: list[str]
    """The jobs that were done when the plan was made."""

    @cached_property
    def paths(self) -> Paths:
        return Paths.of(self.settings)

    @property
    def report(self) -> Job:
        return next(reversed(self.jobs.values()))

    def to_json(self) -> str:
        return TypeAdapter(Plan).dump_json(self).decode()

    @staticmethod
    def load(file: Path) -> "Plan":
        return TypeAdapter(Plan).validate_json(file.read_bytes())
