"""Datasets of events: that they agree, that they are apart, and what is held back for validation."""

import itertools
from collections import defaultdict
from dataclasses import replace

from voxmill.errors import UserError, error_prefix
from voxmill.events.inputs import Reading
from voxmill.planning.events.headers import InspectedEvents, check_same_shape, identical_inputs
from voxmill.planning.events.plan import PlannedEvents

HELD_BACK = 1 / 5
# Truths and predictions are held in memory, unlike the images.
MOST_ROWS = 10**8


def plan_event_datasets(found: list[InspectedEvents]) -> tuple[dict[str, PlannedEvents], dict[str, Reading], list[str]]:
    """With the inputs, and notes on what the config left open."""
    if not (training := [one for one in found if one.dataset.split == "train"]):
        raise UserError("datasets: none is for training. Give one `split: train`.")
    for one in found:
        with error_prefix(f"datasets.{one.dataset.name}"):
            _check_like(one, training[0])
            for first, second in identical_inputs(one):
                raise UserError(f"{first} and {second} are the same images. Give each its own files, or `array`.")
    datasets = {one.dataset.name: one.dataset for one in found}
    notes = [note for one in found if one.dataset.split != "train" for note in one.notes]
    _check_apart(list(datasets.values()))
    if (rows := sum(dataset.rows for dataset in datasets.values() if dataset.split != "predict")) > MOST_ROWS:
        raise UserError(f"datasets: they have {rows:,} events with truths, and the limit is {MOST_ROWS:,}. Give fewer.")

    if not any(dataset.split == "validation" for dataset in datasets.values()):
        for dataset, *_ in training:
            if (name := f"{dataset.name}_validation") in datasets:
                raise UserError(f"datasets.{name}: the held-back part needs this name. Rename the dataset.")
            datasets[dataset.name], datasets[name] = _hold_back(dataset, name)
            notes.append(
                f"No dataset is for validation, so the last fifth of each file of {dataset.name} "
                f"({datasets[name].rows:,} of {dataset.rows:,} events) is held back as {name}."
            )
    return datasets, training[0].readings, notes


def _check_like(ours: InspectedEvents, first: InspectedEvents) -> None:
    if ours.readings.keys() != first.readings.keys():
        raise UserError(
            f"its inputs are {', '.join(ours.readings)}, and those of {first.dataset.name} are "
            f"{', '.join(first.readings)}. Give all datasets the same."
        )
    for name in ours.readings:
        check_same_shape(*((one.dataset.items[0].files[name], one.readings[name]) for one in (first, ours)))


def _check_apart(datasets: list[PlannedEvents]) -> None:
    """A copy of a file is that file."""
    users = defaultdict(list)
    for dataset in datasets:
        for item in dataset.items if dataset.split != "predict" else ():
            for identity, file in {file.identity: file for file in item.files.values()}.items():
                users[identity].append((dataset, item, file))
    pairs = (pair for sharing in users.values() for pair in itertools.combinations(sharing, 2))
    for (one, ours, file), (other, theirs, twin) in pairs:
        shared = range(max(ours.start, theirs.start), min(ours.stop, theirs.stop))
        if shared and (one is other or not one.split == other.split == "test"):
            copy = f", as {file.path}, which is a copy of it" * (file.path.resolve() != twin.path.resolve())
            where = "in it twice" if one is other else f"also in {one.name} (split: {one.split})"
            way_out = "List it once." if one is other else "Take it out of one, or give each a `region` of its own."
            if one.toy:
                way_out = "Give each toy a `seed` of its own."
            rows = f"rows {shared.start} to {shared.stop} of {twin.path}"
            raise UserError(f"datasets.{other.name}: {rows} are {where}{copy}. {way_out}")


def _hold_back(dataset: PlannedEvents, name: str) -> tuple[PlannedEvents, PlannedEvents]:
    """From each file, since files are often of one class."""
    cuts = [(item, item.stop - round(HELD_BACK * item.rows)) for item in dataset.items]
    if not (held := [replace(item, start=cut) for item, cut in cuts if cut < item.stop]):
        raise UserError(f"datasets.{dataset.name}: it is too small to split. Add a `split: validation` dataset.")
    kept = [replace(item, stop=cut) for item, cut in cuts]
    return replace(dataset, items=kept), replace(dataset, name=name, split="validation", items=held)
