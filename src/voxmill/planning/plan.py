"""The plan: all that rules and jobs know of an experiment."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from voxmill.config.schema import Experiment, Phantom
from voxmill.planning.code import Code
from voxmill.planning.initial import InitialWeights
from voxmill.planning.keys import digest, key
from voxmill.planning.paths import Paths
from voxmill.volumes.box import Box
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.layout import Layout

ROLES = ("raw", "labels", "mask")


def setting_of(role: str) -> str:
    """Its key within a dataset."""
    return role if role in ROLES else f"arrays.{role}"


@dataclass(frozen=True)
class Input:
    """One array of the user's, or of a phantom. Its `role` is raw, labels, mask, or a further array's name."""

    role: str
    key: str
    layout: Layout
    geometry: Geometry
    file: Path | None = None
    array: str = ""
    stamp: str = ""
    phantom: Phantom | None = None

    def __str__(self) -> str:
        return str(self.file / self.array) if self.file else "phantom"


@dataclass(frozen=True)
class PlannedItem:
    """A region of one volume or image. The only item of a dataset has no name."""

    inputs: dict[str, Input]
    region: Box
    name: str = ""

    @property
    def geometry(self) -> Geometry:
        return self.inputs["raw"].geometry.moved(self.region.start)

    @property
    def further(self) -> list[str]:
        return sorted(self.inputs.keys() - ROLES)

    def key(self, *roles: str) -> str:
        """Of the region of those arrays, or of all."""
        keys = {role: found.key for role, found in self.inputs.items() if role in roles or not roles}
        return digest(keys, asdict(self.region))


@dataclass(frozen=True)
class PlannedDataset:
    name: str
    split: str
    items: list[PlannedItem]


@dataclass(frozen=True)
class PlannedRun:
    name: str
    key: str
    settings: Experiment
    swept: dict[str, Any]
    datasets: dict[str, PlannedDataset]
    configuration: str
    """The key of its derived settings."""
    targets: str
    """The part of its targets' keys that comes from the task."""
    until: int
    code: Code
    initial: InitialWeights | None

    def items(self, *splits: str) -> list[tuple[str, PlannedItem]]:
        """With their datasets' names, in an order that depends on neither those nor the config's order."""
        found = [(d.name, item) for d in self.datasets.values() if d.split in splits for item in d.items]
        return sorted(found, key=lambda pair: pair[1].key())

    @property
    def geometry(self) -> Geometry:
        return self.items("train")[0][1].geometry

    @property
    def predicts_from(self) -> list[str]:
        """The arrays that its model may take. Only a job can ask the user's own."""
        further = self.items("train")[0][1].further
        return ["raw"] if self.settings.model.is_unet else ["raw", "mask", *further]

    def targets_key(self, item: PlannedItem) -> str:
        return key("targets", self.targets, item.key("labels", "mask"))


def statistics_key(item: PlannedItem) -> str:
    return key("statistics", item.key("raw"))


@dataclass(frozen=True)
class Job:
    """One call of a stage. `name` ends with the key of its result, and its marker says that this exists."""

    stage: str
    name: str
    needs: list[str]
    threads: int
    mem_mb: int
    minutes: int
    run: str = ""
    dataset: str = ""
    item: int = 0
    role: str = ""
    shared: Path | None = None
    """Its result, if that has a path of its own by key, where all runs and experiments find it."""

    @property
    def id(self) -> str:
        return f"{self.stage}/{self.name}"


@dataclass(frozen=True)
class Plan:
    settings: Experiment
    runs: dict[str, PlannedRun]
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
