"""One job of a plan, as its stage sees it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from voxmill.config.dotted import with_values
from voxmill.config.schema import Experiment
from voxmill.errors import check_format
from voxmill.files import read_json
from voxmill.planning.plan import Job, Plan, PlannedItem, PlannedRun
from voxmill.runs import RunFolder
from voxmill.sampling.item import Item
from voxmill.volumes import store
from voxmill.volumes.volume import Volume

JSON_FORMAT = 1


def read_versioned(path: Path) -> dict[str, Any]:
    found = read_json(path)
    check_format(found.pop("format"), JSON_FORMAT, path)
    return found


@dataclass(frozen=True)
class Work:
    plan: Plan
    job: Job
    threads: int

    @property
    def run(self) -> PlannedRun:
        return self.plan.runs[self.job.run]

    @property
    def folder(self) -> RunFolder:
        return self.plan.paths.run(self.job.run)

    @property
    def items(self) -> list[PlannedItem]:
        return self.run.datasets[self.job.dataset].items

    @property
    def item(self) -> PlannedItem:
        return self.items[self.job.item]

    @cached_property
    def configuration(self) -> dict[str, Any]:
        return read_versioned(self.plan.paths.configuration(self.run.configuration))

    @cached_property
    def settings(self) -> Experiment:
        """The run's settings with the derived ones filled in. Once it has started, its folder has those."""
        record = self.folder.record()
        derived = record["derived"] if record else self.configuration["derived"]
        return with_values(self.run.settings, {name: found["value"] for name, found in derived.items()})

    def open(self, item: PlannedItem, role: str) -> Volume:
        """A prepared array, through the window of the item's region."""
        return store.open_image(self.plan.paths.prepared(role, item.inputs[role].key)).crop(item.region)

    def open_labels(self, item: PlannedItem) -> Item:
        return Item.of(self.open(item, "labels"), self.open(item, "mask") if "mask" in item.inputs else None)
