"""Inspecting a dataset of events: from its files and their headers to checked items."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from voxmill.errors import UserError, error_prefix
from voxmill.events import toy as detector
from voxmill.events.config import EventDataset, Toy
from voxmill.events.discovery import list_inputs
from voxmill.events.expressions import can_compute, require_columns
from voxmill.events.hdf5 import EVENTS_LOOKED_AT, Table, are_padded_lists, arrays_of, find
from voxmill.events.input_settings import choose_reading, hit_reading, image_reading
from voxmill.events.plan import PlannedEvents
from voxmill.events.reader import Cut, EventFile, EventItem
from voxmill.events.readings import ImageReading, Reading
from voxmill.io.formats.hdf5 import files_holding
from voxmill.pipeline.folders import Paths
from voxmill.pipeline.hashing import HashCache, digest
from voxmill.tasks.events import USUAL_ENERGY, USUAL_IDS, EventInput, Events

# Raise this when the same settings generate other events.
TOY_VERSION = 1
# Raise this when a toy's file holds more of the same events. It is then written again, and no run changes.
TOY_FILE_VERSION = 2


class EventHeader(NamedTuple):
    """The description of one input in one file."""

    reading: Reading
    rows: int
    chunk: int
    """The rows that are decompressed at once."""
    row_bytes: int
    columns: list[str] | None
    """The columns of the file's table, if it has one."""


class InspectedEvents(NamedTuple):
    """A planned dataset, how each of its inputs is read, and notes for the user."""

    dataset: PlannedEvents
    readings: dict[str, Reading]
    notes: list[str]


def inspect_events(name: str, section: EventDataset, task: Events, paths: Paths, hashes: HashCache) -> InspectedEvents:
    """Find a dataset's files, read their headers, and check that they fit one another and the task."""
    if section.toy:
        with error_prefix(key=f"datasets.{name}.toy"):
            inspected = [_toy(section.toy, section.where, task, paths)]
    else:
        with error_prefix(key=f"datasets.{name}.files"):
            listed = list_inputs(section, list(task.inputs))
            item_files = []
            for item_paths in zip(*listed.values()):
                item_files.append({input_: _identified(path, task, hashes) for input_, path in zip(listed, item_paths)})
            inspected = [(files, _read_headers(files, task)) for files in item_files]
            for files, headers in inspected:
                _require(files, headers, task.table, [] if section.split == "predict" else _required(task))
            _check_alike(inspected)

    cut = Cut(task.table, section.where) if section.where and not section.toy else None
    items = []
    wanted = [*task.learned_columns, *(task.ids or USUAL_IDS), task.against or USUAL_ENERGY]
    for files, headers in inspected:
        (rows,) = {header.rows for header in headers.values()}
        start, stop = section.region.of(rows) if section.region else (0, rows)
        chunk = max(header.chunk for header in headers.values())
        row_bytes = sum(header.row_bytes for header in headers.values())
        items.append(EventItem(files, start, stop, chunk, row_bytes, cut))
        if not start < stop <= rows:
            raise UserError(
                f"rows {start} to {stop} are no part of {items[-1].name}, which has {rows:,}. "
                "It counts in each file: end it with `end`, or give `share`.",
                key=f"datasets.{name}.region",
            )
        if cut:
            with error_prefix(key=f"datasets.{name}.where"):
                _require(files, headers, task.table, [cut.condition])
                items[-1] = items[-1].counted(hashes)
    if not any(item.rows for item in items):
        raise UserError(f'no event meets "{section.where}". Loosen it.', key=f"datasets.{name}.where")
    offered = [{column for column in wanted if _input_with(headers, column)} for _, headers in inspected]
    lacking = {column: item.name for item, present in zip(items, offered) for column in wanted if column not in present}
    partly = [column for column in lacking if any(column in present for present in offered)]
    notes = []
    for file in dict.fromkeys(lacking[column] for column in partly):
        left_out = ", ".join(column for column in partly if lacking[column] == file)
        notes.append(f"{file} has no {left_out}, so the table of predictions leaves that out.")
    columns = [column for column in dict.fromkeys(wanted) if column not in lacking]
    dataset = PlannedEvents(
        name, section.split, [item for item in items if item.rows], columns, section.toy, section.where
    )
    _, first_headers = inspected[0]
    readings = {input_: longest(headers[input_].reading for _, headers in inspected) for input_ in first_headers}
    return InspectedEvents(dataset, readings, notes)


def longest(readings: Iterable[Reading]) -> Reading:
    """Return the reading whose events have the most hits. The readings of one input differ in nothing else."""
    return max(readings, key=lambda reading: reading.shape)


def identical_inputs(inspection: InspectedEvents) -> Iterator[tuple[str, str]]:
    """Yield each pair of inputs that would be the same."""
    files = inspection.dataset.items[0].files
    readings = inspection.readings
    for first, second in itertools.combinations(readings, 2):
        if (files[first].identity, readings[first]) == (files[second].identity, readings[second]):
            yield first, second


def padded_inputs(item: EventItem, readings: dict[str, Reading]) -> list[str]:
    """Return the inputs that are padded lists of hits, by the first events of an item's files."""
    padded = []
    for name, reading in readings.items():
        if (
            isinstance(reading, ImageReading)
            and not reading.bins
            and sum(side > 1 for side in reading.stored_shape) == 2
        ):
            with item.files[name].blamed(), item.files[name].open() as opened:
                events = reading.open(opened).read(item.kept[: bisect_left(item.kept, item.kept[0] + EVENTS_LOOKED_AT)])
                if are_padded_lists(events):
                    padded.append(name)
    return padded


def _identified(path: Path, task: Events, hashes: HashCache) -> EventFile:
    """Return a file with its identity, which includes the files that its virtual datasets and links lead to.

    Those must exist, since HDF5 reads zeros for one that is missing.
    """
    status = path.stat()
    if not status.st_size:
        raise UserError(f"{path} is empty. Write it again, or leave it out.")
    file = EventFile(path, hashes.of_one_among_many(path), (status.st_size, status.st_mtime_ns))
    images = {settings.array or "x" for settings in task.inputs.values()} | {"x"}
    with file.blamed(), file.open() as opened:
        names = [task.table, *images, *(f"{name}_indices" for name in images)]
        arrays = (array for name in names for array in arrays_of(opened.get(name)))
        others = {other for array in arrays for other in files_holding(array)} - {path}
        if missing := [other for other in others if not other.exists()]:
            raise UserError(f"{missing[0]}, which holds a part of it, does not exist. Put that file back.")
    linked = sorted(map(hashes.of_one_among_many, others))
    return replace(file, identity=digest(file.identity, linked)) if linked else file


def _read_headers(files: dict[str, EventFile], task: Events) -> dict[str, EventHeader]:
    """Return the header of each input of one item, after checking that all have the same number of events."""
    headers = {}
    for name, file in files.items():
        with file.blamed(), file.open() as opened:
            reading = choose_reading(name, task.inputs.get(name, EventInput()), opened)
            stored = reading.open(opened)
            if not stored.rows:
                raise UserError("it is empty: it has no events. Leave it out.")
            table = Table(opened[task.table]) if task.table in opened else None
            if table and table.rows != stored.rows:
                raise UserError(
                    f"{reading.array} has {stored.rows:,} events, and {table.name} has {table.rows:,} rows. "
                    "Write the file again, or name the right table in task.table."
                )
            columns = table.columns if table else None
            headers[name] = EventHeader(reading, stored.rows, stored.chunk, stored.row_bytes, columns)
    (first, first_header), *others = headers.items()
    for name, header in others:
        if header.rows != first_header.rows:
            raise UserError(
                f"{files[first].path} ({first}) has {first_header.rows:,} rows, and {files[name].path} ({name}) has "
                f"{header.rows:,}. List files of the same events for all inputs, in the same order."
            )
    return headers


def _input_with(headers: dict[str, EventHeader], column: str) -> str | None:
    """Return the first input whose file's table has a column, or all that an expression needs."""
    return next((name for name, header in headers.items() if can_compute(column, header.columns or ())), None)


def _require(files: dict[str, EventFile], headers: dict[str, EventHeader], table: str, columns: list[str]) -> None:
    """Refuse an item unless the table of one of its files gives each of those columns and expressions."""
    with_table = next((name for name, header in headers.items() if header.columns), next(iter(headers)))
    for column in columns:
        name = _input_with(headers, column) or with_table
        if column not in (headers[name].columns or ()):
            with files[name].blamed(), files[name].open() as opened:
                Table(find(opened, table, "task.table")).require([column])


def _required(task: Events) -> list[str]:
    """Return the columns that labelled events must have."""
    return [*task.learned_columns, *(task.ids or ()), *filter(None, [task.against])]


def _check_alike(inspected: list[tuple[dict[str, EventFile], dict[str, EventHeader]]]) -> None:
    """Refuse items whose images differ in shape from those of the first."""
    (first_files, first_headers), *others = inspected
    for files, headers in others:
        for name in files:
            check_same_shape((first_files[name], first_headers[name].reading), (files[name], headers[name].reading))


def check_same_shape(first: tuple[EventFile, Reading], other: tuple[EventFile, Reading]) -> None:
    """Refuse two files of one input that are not read alike."""
    first_file, first_reading = first
    other_file, other_reading = other
    if first_reading == other_reading:
        return
    if isinstance(first_reading, ImageReading) and isinstance(other_reading, ImageReading):
        raise UserError(
            f"the images in {other_file.path} are {other_reading.in_words()}, "
            f"and those in {first_file.path} are {first_reading.in_words()}. "
            "One network sees them all: leave out the one, or bin them alike."
        )
    raise UserError(
        f"the events in {other_file.path} are {other_reading.in_words()}, and those in {first_file.path} are "
        f"{first_reading.in_words()}. Leave out the one, or name `columns` that all have in task.inputs."
    )


def _toy(
    toy: Toy, where: str | None, task: Events, paths: Paths
) -> tuple[dict[str, EventFile], dict[str, EventHeader]]:
    """Return the files and headers that a toy dataset will have once it is generated."""
    identity = digest("toy", TOY_VERSION, toy.model_dump(), *([where] if where else []))
    headers = {}
    for name, settings in sorted((task.inputs or dict.fromkeys(detector.SHAPES, EventInput())).items()):
        array = settings.array or name
        if array == detector.HITS:
            for column in [*(settings.columns or ()), *settings.bins, *filter(None, [settings.weight, settings.where])]:
                require_columns(column, detector.HIT_COLUMNS, "its hits")
        elif array not in detector.SHAPES or settings.bins or settings.where or settings.list_settings:
            raise UserError(
                f"its inputs are the images {' and '.join(detector.SHAPES)}, and the list {detector.HITS}. "
                "Name those in task.inputs."
            )
        reading: Reading
        if array == detector.HITS and not settings.bins:
            reading = hit_reading(name, settings, array, detector.HIT_COLUMNS, detector.USUAL_HITS)
        else:
            reading = image_reading(name, settings, array, detector.SHAPES.get(array))
        # Stored images are counts of 16 bits, and hits are held in 64.
        row_bytes = math.prod(reading.shape) * (8 if array == detector.HITS else 2)
        headers[name] = EventHeader(reading, toy.events, detector.CHUNK, row_bytes, list(detector.COLUMNS))
    if task.table != "y":
        raise UserError("its table is y. Remove task.table.")
    for column in [*_required(task), *([where] if where else [])]:
        require_columns(column, detector.COLUMNS, "its table")
    return dict.fromkeys(headers, EventFile(paths.toy(digest(identity, TOY_FILE_VERSION)), identity)), headers
