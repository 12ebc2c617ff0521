"""One job of a plan, as its stage sees it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from voxmill.config.datasets import CLASS_ROLE
from voxmill.config.dotted import with_derived
from voxmill.config.schema import Experiment
from voxmill.errors import check_format
from voxmill.files import read_json
from voxmill.planning.plan import Job, Plan, PlannedDataset, PlannedItem, PlannedRun
from voxmill.runs import RunFolder
from voxmill.sampling.item import Item, as_bits
from voxmill.volumes import store
from voxmill.volumes.box import Box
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
    def dataset(self) -> PlannedDataset:
        return self.run.datasets[self.job.dataset]

    @property
    def items(self) -> list[PlannedItem]:
        return self.dataset.items

    @cached_property
    def configuration(self) -> dict[str, Any]:
        return read_versioned(self.plan.paths.configuration(self.run.configuration))

    @cached_property
    def settings(self) -> Experiment:
        """The run's settings with the derived ones filled in. Once it has started, its folder has those."""
        record = self.folder.record()
        derived = record["derived"] if record else self.configuration["derived"]
        return with_derived(self.run.settings, {name: found["value"] for name, found in derived.items()})

    def open(self, item: PlannedItem, role: str, box: Box | None = None) -> Volume:
        """A prepared array, through the window of that box of raw, or of the item's region."""
        found = item.inputs[role]
        image = store.open_image(self.plan.paths.prepared(role, found.store_key) / item.name)
        return image.crop((box or item.region).relative_to(found.box))

    def open_labels(self, item: PlannedItem) -> Item:
        masks = [self.open(item, role) for role in ("mask", "kept") if role in item.inputs]
        classes = [self.open(item, CLASS_ROLE + name) for name in item.annotation.files]
        arrays = [self.open(item, "labels")] if "labels" in item.inputs else []
        labels, *beside = arrays + ([as_bits(classes)] if classes else [])
        return Item.of(labels, *masks, annotation=item.annotation, classes=next(iter(beside), None))
