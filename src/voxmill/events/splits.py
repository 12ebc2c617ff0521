"""The datasets of a run on events as a whole: that they agree and share no events, and which are held back."""

import itertools
from collections import defaultdict
from dataclasses import replace
from functools import partial

from voxmill.errors import UserError, error_prefix
from voxmill.events.headers import (
    InspectedEvents,
    check_same_shape,
    identical_inputs,
    longest,
)
from voxmill.events.plan import PlannedEvents
from voxmill.events.reader import Cut, EventItem
from voxmill.events.readings import Reading
from voxmill.pipeline.hashing import HashCache
from voxmill.pipeline.planned_run import (
    HELD_BACK,
    check_training_data,
    hold_back_validation,
)

# Truths and predictions are held in memory, unlike the images.
MOST_ROWS = 10**8


def plan_event_datasets(
    inspected: list[InspectedEvents], hashes: HashCache
) -> tuple[dict[str, PlannedEvents], dict[str, Reading], list[str]]:
    """Return the datasets by name, how each input is read, and notes on what the config left open."""
    check_training_data(events.dataset.split for events in inspected)
    first = next(events for events in inspected if events.dataset.split == "train")
    for events in inspected:
        with error_prefix(key=f"datasets.{events.dataset.name}"):
            _check_like(events, first)
            if twins := next(identical_inputs(events), None):
                raise UserError(f"{' and '.join(twins)} are the same images. Give each its own files, or `array`.")
    datasets = {events.dataset.name: events.dataset for events in inspected}
    notes = [note for events in inspected if events.dataset.split != "train" for note in events.notes]
    _check_apart(list(datasets.values()), hashes)
    rows = sum(dataset.rows for dataset in datasets.values() if dataset.split != "predict")
    if rows > MOST_ROWS:
        raise UserError(
            f"they have {rows:,} events with truths, and the limit is {MOST_ROWS:,}. Give fewer.", "datasets"
        )
    datasets, split_notes = hold_back_validation(datasets, partial(_hold_back, hashes))
    of_training = [events.readings for events in inspected if events.dataset.split == "train"]
    return (
        datasets,
        {name: longest(readings[name] for readings in of_training) for name in first.readings},
        notes + split_notes,
    )


def _check_like(events: InspectedEvents, first: InspectedEvents) -> None:
    """Refuse a dataset whose inputs differ in name or shape from those of the first training dataset."""
    if events.readings.keys() != first.readings.keys():
        raise UserError(
            f"its inputs are {', '.join(events.readings)}, and those of {first.dataset.name} are "
            f"{', '.join(first.readings)}. Give all datasets the same. Files without a name serve the inputs that "
            "task.inputs names, so you may name a list file's there."
        )
    for name in events.readings:
        check_same_shape(
            *((inspected.dataset.items[0].files[name], inspected.readings[name]) for inspected in (first, events))
        )


def _check_apart(datasets: list[PlannedEvents], hashes: HashCache) -> None:
    """Refuse rows that are used twice, except by two test datasets. A copy of a file counts as that file."""
    users = defaultdict(list)
    for dataset in datasets:
        if dataset.split == "predict":
            continue
        for item in dataset.items:
            for identity, file in {file.identity: file for file in item.files.values()}.items():
                users[identity].append((dataset, item, file))
    pairs = (pair for sharing in users.values() for pair in itertools.combinations(sharing, 2))
    for (dataset, item, file), (other, other_item, twin) in pairs:
        shared = range(max(item.start, other_item.start), min(item.stop, other_item.stop))
        may_share = dataset is not other and dataset.split == other.split == "test"
        if shared and not may_share and _any_passes_both(item, other_item, shared, hashes):
            is_copy = file.path.resolve() != twin.path.resolve()
            copy = f", as {file.path}, which is a copy of it" if is_copy else ""
            where = "in it twice" if dataset is other else f"also in {dataset.name} (split: {dataset.split})"
            way_out = "List it once." if dataset is other else "Take it out of one, or give each a `region` of its own."
            if dataset is not other and (item.cut or other_item.cut):
                way_out = "Give each a `where` that excludes the other's events, or a `region` of its own."
            if dataset.toy:
                way_out = "Give each toy a `seed` of its own."
            rows = f"rows {shared.start} to {shared.stop} of {twin.path}"
            raise UserError(f"{rows} are {where}{copy}. {way_out}", key=f"datasets.{other.name}")


def _any_passes_both(item: EventItem, other: EventItem, rows: range, hashes: HashCache) -> bool:
    """Tell whether an event in those rows passes the cuts of two items that share a file."""
    cuts = [cut for cut in (item.cut, other.cut) if cut]
    if not cuts:
        return True
    # A condition may end in a comment.
    both = Cut(cuts[0].table, " and ".join(f"({cut.condition}\n)" for cut in cuts))
    return replace(item, start=rows.start, stop=rows.stop, cut=both).counted(hashes).rows > 0


def _hold_back(hashes: HashCache, dataset: PlannedEvents, name: str) -> tuple[PlannedEvents, PlannedEvents, str] | None:
    """Split off the last rows of each file, since files are often of one class. They are the same with any cut."""
    kept = []
    held_back = []
    for item in dataset.items:
        border = item.stop - round(HELD_BACK * (item.stop - item.start))
        kept.append(replace(item, stop=border).counted(hashes))
        if border < item.stop:
            held_back.append(replace(item, start=border).counted(hashes))
    training = replace(dataset, items=[item for item in kept if item.rows])
    validation = replace(dataset, name=name, split="validation", items=[item for item in held_back if item.rows])
    if not training.items or not validation.items:
        return None
    count = f"{validation.rows:,} of {dataset.rows:,} events"
    return training, validation, f"the last fifth of each file of {dataset.name} ({count})"
