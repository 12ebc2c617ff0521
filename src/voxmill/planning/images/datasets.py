"""Datasets as lists of items on one grid, their keeping apart, and what is held back for validation."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from voxmill.config.images.datasets import Dataset
from voxmill.config.images.experiment import ImageExperiment
from voxmill.errors import UserError, about, by
from voxmill.planning.images.grid import choose_grid, conform
from voxmill.planning.images.inputs import Inspection
from voxmill.planning.images.lineages import read_lineage
from voxmill.planning.images.plan import PlannedDataset, PlannedItem
from voxmill.planning.keys import digest
from voxmill.volumes.box import Box

HELD_BACK = 1 / 5


def plan_datasets(
    settings: ImageExperiment, inspect: Callable[[str, Dataset], Inspection]
) -> tuple[dict[str, PlannedDataset], list[str]]:
    """The datasets, and notes on what the config left open."""
    sections = settings.datasets
    if not any(section.split == "train" for section in sections.values()):
        raise UserError("datasets: none is for training. Give one `split: train`.")
    found = {name: inspect(name, section) for name, section in sections.items()}
    training = {name: found[name].items for name in sections if sections[name].split == "train"}
    grid = choose_grid(training, settings.voxel_size, settings.unit)

    datasets, notes = {}, []
    for name, (items, assumed) in found.items():
        planned = [conform(name, sections[name], item, grid) for item in items]
        if settings.task.finds_tracks(grid.geometry):
            with about(f"datasets.{name}.lineage"):
                lineages = [read_lineage(item.lineage) if item.lineage else {} for item in items]
            planned = [replace(item, lineage=lineage) for item, lineage in zip(planned, lineages)]
        datasets[name] = PlannedDataset(name, sections[name].split, planned, sections[name].weight)
        notes += assumed
        if any(item.is_resampled for item in planned):
            notes.append(f"{name}: it is resampled to {grid}, and its results are on that grid.")
    if len({item.geometry.unit for items in training.values() for item in items}) > 1 and not settings.unit:
        notes.append(f"The training data have several units. Lengths in the config are in {grid.geometry.unit}.")
    _check_apart(datasets)

    if not any(dataset.split == "validation" for dataset in datasets.values()):
        for dataset in [dataset for dataset in datasets.values() if dataset.split == "train"]:
            kept, held, part = _hold_back(dataset)
            validation = PlannedDataset(f"{dataset.name}_validation", "validation", held)
            if validation.name in datasets:
                raise UserError(f"datasets.{validation.name}: the held-back part needs this name. Rename the dataset.")
            datasets |= {dataset.name: replace(dataset, items=kept), validation.name: validation}
            notes.append(
                f"No dataset is for validation, so the last fifth of {dataset.name} ({part}) "
                f"is held back as {validation.name}."
            )
    return {name: _stored_together(dataset) for name, dataset in datasets.items()}, notes


def _check_apart(datasets: dict[str, PlannedDataset]) -> None:
    """Test data choose nothing, so they are neither trained nor validated on."""
    users = defaultdict(list)
    for dataset in datasets.values():
        for item in dataset.items if dataset.split != "predict" else ():
            for source, box in _sources(item):
                users[source].append((dataset, item, box))
    pairs = (pair for sharing in users.values() for pair in itertools.permutations(sharing, 2))
    for (test, ours, our_box), (other, theirs, their_box) in pairs:
        # Two masks may well part one volume between them, which no header shows.
        parted = len({item.inputs["mask"].key for item in (ours, theirs) if "mask" in item.inputs}) == 2
        shared = our_box & their_box
        if test.split == "test" and other.split != "test" and shared.size and not parted:
            way_out = "Take it out of one." if ours.name else "Give each a `region`, or sections, of its own."
            raise UserError(
                f"datasets.{test.name}: it shares voxels with {other.name} (split: {other.split}), so its scores "
                f"would flatter: {by(shared.shape)} of {ours.inputs['raw']}. {way_out}"
            )


def _sources(item: PlannedItem) -> Iterator[tuple[object, Box]]:
    """Each name that its raw goes by, with the part that is used: its content, its image, and its sections."""
    raw, region = item.inputs["raw"], item.region
    yield raw.identity, region
    if raw.scale_of:
        yield raw.scale_of.resolve(), region
    if raw.origin and (raw.origin.stacked or len(region.shape) == 2):
        first, last = (round(place * raw.resampling.ratio[0]) for place in (region.start[0], region.stop[0]))
        for file in raw.origin.files[first:last] if raw.origin.stacked else raw.origin.files:
            yield (file.resolve(), raw.origin.array), Box(region.start[-2:], region.stop[-2:])


def _hold_back(dataset: PlannedDataset) -> tuple[list[PlannedItem], list[PlannedItem], str]:
    if len(items := dataset.items) > 1:
        count = max(round(HELD_BACK * len(items)), 1)
        return items[:-count], items[-count:], f"{count} of {len(items)}, from {items[-count].name} on"
    (item,) = items
    region, axes = item.region, item.geometry.axes
    axis = 0 if "t" in axes else region.shape.index(max(region.shape))
    cut = region.stop[axis] - round(HELD_BACK * region.shape[axis])
    if cut == region.stop[axis]:
        raise UserError(f"datasets.{dataset.name}: it is too small to split. Add a `split: validation` dataset.")

    def within(side: Box) -> list[PlannedItem]:
        return [replace(item, region=region & side, context=side)]

    start, stop = item.context.start, item.context.stop
    before, after = (
        Box(start, (*stop[:axis], cut, *stop[axis + 1 :])),
        Box((*start[:axis], cut, *start[axis + 1 :]), stop),
    )
    return within(before), within(after), f"{axes[axis]} from {cut} to {region.stop[axis]}"


def _stored_together(dataset: PlannedDataset) -> PlannedDataset:
    """A collection is prepared by one job for each role, into one store."""
    if not dataset.items[0].name:
        return dataset
    roles = dataset.items[0].inputs
    stores = {role: digest({item.name: item.inputs[role].key for item in dataset.items}) for role in roles}
    items = [
        replace(item, inputs={role: replace(found, collection=stores[role]) for role, found in item.inputs.items()})
        for item in dataset.items
    ]
    return replace(dataset, items=items)
