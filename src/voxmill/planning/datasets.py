"""Datasets as lists of items: their regions, their agreement, and what is held back for validation."""

import itertools
from collections.abc import Callable
from dataclasses import replace

from voxmill.config.schema import Dataset
from voxmill.errors import UserError, about, by
from voxmill.planning.inputs import Inspection
from voxmill.planning.plan import Input, PlannedDataset, PlannedItem
from voxmill.volumes.box import Box

HELD_BACK = 1 / 5


def plan_datasets(
    sections: dict[str, Dataset], inspect: Callable[[str, Dataset], Inspection]
) -> tuple[dict[str, PlannedDataset], list[str]]:
    """The datasets, and notes on what the config left open."""
    if not any(section.split == "train" for section in sections.values()):
        raise UserError("datasets: none is for training. Give one `split: train`.")
    datasets, notes = {}, []
    for name, section in sections.items():
        inputs, assumed = inspect(name, section)
        notes += assumed
        with about(f"datasets.{name}.region"):
            item = PlannedItem(inputs, _region(section, inputs["raw"]))
        datasets[name] = PlannedDataset(name, section.split, [item])
    _check_alike(datasets)
    _check_apart(datasets)

    if not any(dataset.split == "validation" for dataset in datasets.values()):
        for dataset in [dataset for dataset in datasets.values() if dataset.split == "train"]:
            kept, held, note = _hold_back(dataset)
            if held.name in datasets:
                raise UserError(f"datasets.{held.name}: the held-back part needs this name. Rename the dataset.")
            datasets |= {kept.name: kept, held.name: held}
            notes.append(note)
    return datasets, notes


def _region(section: Dataset, raw: Input) -> Box:
    spans = {axis: (0, side) for axis, side in zip(raw.layout.axes, raw.layout.shape)}
    for axis, (start, stop) in section.region.items():
        if axis not in spans:
            raise UserError(f"the data have no axis {axis}. Use {' or '.join(spans)}.")
        if not start < stop <= spans[axis][1]:
            raise UserError(f"{axis}: [{start}, {stop}] is no part of the data. Stay within {list(spans[axis])}.")
        spans[axis] = (start, stop)
    return Box(*zip(*spans.values()))


def _check_alike(datasets: dict[str, PlannedDataset]) -> None:
    """One network sees them all."""

    def describe(dataset: PlannedDataset) -> dict[str, str]:
        raw = dataset.items[0].inputs["raw"]
        size = f"{by(raw.geometry.voxel_size)} {raw.geometry.unit or '(no unit)'}"
        return {"axes": raw.geometry.axes, "number of channels": str(raw.layout.length("c")), "voxel size": size}

    first, *others = datasets.values()
    for other in others:
        for (what, ours), theirs in zip(describe(other).items(), describe(first).values()):
            if ours != theirs:
                raise UserError(
                    f"datasets.{other.name}: it differs from {first.name} in its {what}: {ours}, not {theirs}. "
                    "All datasets must agree: if they really do, give them the same `axes`, `voxel_size` and `unit`."
                )


def _check_apart(datasets: dict[str, PlannedDataset]) -> None:
    """Test data choose nothing, so they are neither trained nor validated on."""
    for test, other in itertools.permutations(datasets.values(), 2):
        if test.split == "test" and other.split in ("train", "validation"):
            for ours, theirs in itertools.product(test.items, other.items):
                same = all(ours.inputs[role].key == theirs.inputs[role].key for role in ("raw", "labels"))
                # Two masks may well part one volume between them, which no header shows.
                parted = len({item.inputs["mask"].key for item in (ours, theirs) if "mask" in item.inputs}) == 2
                if same and not parted and (ours.region & theirs.region).size:
                    raise UserError(
                        f"datasets.{test.name}: it shares voxels with {other.name} (split: {other.split}), "
                        "so its scores would flatter. Give each a `region` of its own."
                    )


def _hold_back(dataset: PlannedDataset) -> tuple[PlannedDataset, PlannedDataset, str]:
    (item,) = dataset.items
    region = item.region
    axis = region.shape.index(max(region.shape))
    cut = region.stop[axis] - round(HELD_BACK * region.shape[axis])
    if cut == region.stop[axis]:
        raise UserError(f"datasets.{dataset.name}: it is too small to split. Add a `split: validation` dataset.")
    kept = replace(region, stop=(*region.stop[:axis], cut, *region.stop[axis + 1 :]))
    held = replace(region, start=(*region.start[:axis], cut, *region.start[axis + 1 :]))
    validation = PlannedDataset(f"{dataset.name}_validation", "validation", [replace(item, region=held)])
    note = (
        f"No dataset is for validation, so the last fifth of {dataset.name} "
        f"({item.geometry.axes[axis]} from {cut} to {region.stop[axis]}) is held back as {validation.name}."
    )
    return replace(dataset, items=[replace(item, region=kept)]), validation, note
