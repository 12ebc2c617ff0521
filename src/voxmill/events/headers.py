"""A dataset's files and their headers, to checked items."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from voxmill.errors import UserError, error_prefix, format_shape, suggest
from voxmill.events import toy as detector
from voxmill.events.config import EventDataset, Toy
from voxmill.events.discovery import list_inputs
from voxmill.events.hdf5 import EVENTS_LOOKED_AT, Channels, Reading, Table, are_padded_lists, arrays_of, find
from voxmill.events.plan import PlannedEvents
from voxmill.events.reader import EventFile, EventItem
from voxmill.io.hdf5 import files_holding
from voxmill.pipeline.folders import Paths
from voxmill.pipeline.hashing import HashCache, digest, key
from voxmill.tasks.events import USUAL_ENERGY, USUAL_IDS, EventInput, Events
from voxmill.volumes.box import Point
from voxmill.volumes.layout import MOST_COLOURS


class EventHeader(NamedTuple):
    """Of one input in one file."""

    reading: Reading
    rows: int
    chunk: int
    row_bytes: int
    columns: list[str] | None
    """Of the file's table, if it has one."""


class InspectedEvents(NamedTuple):
    dataset: PlannedEvents
    readings: dict[str, Reading]
    notes: list[str]


def inspect_events(name: str, section: EventDataset, task: Events, paths: Paths, hashes: HashCache) -> InspectedEvents:
    if section.toy:
        with error_prefix(key=f"datasets.{name}.toy"):
            found = [_toy(section.toy, task, paths)]
    else:
        with error_prefix(key=f"datasets.{name}.files"):
            listed = list_inputs(section, list(task.inputs))
            files = [
                {n: _identified(path, task, hashes) for n, path in zip(listed, own)} for own in zip(*listed.values())
            ]
            found = [(own, _read_headers(own, task, labelled=section.split != "predict")) for own in files]
            _check_alike(found)

    items = []
    wanted = [*task.learned_columns, *(task.ids or USUAL_IDS), task.against or USUAL_ENERGY]
    for own, headers in found:
        (rows,) = {header.rows for header in headers.values()}
        start, stop = section.region.of(rows) if section.region else (0, rows)
        chunk = max(h.chunk for h in headers.values())
        row_bytes = sum(h.row_bytes for h in headers.values())
        items.append(EventItem(own, start, stop, chunk, row_bytes))
        if not start < stop <= rows:
            raise UserError(
                f"rows {start} to {stop} are no part of {items[-1].name}, which has {rows:,}. "
                "It counts in each file: end it with `end`, or give `share`.",
                key=f"datasets.{name}.region",
            )
    offered = [{column for header in headers.values() for column in header.columns or ()} for _, headers in found]
    lacking = {column: item.name for item, own in zip(items, offered) for column in wanted if column not in own}
    partly = [column for column in lacking if any(column in own for own in offered)]
    notes = [f"{lacking[column]} has no {column}, so the table of predictions leaves that out." for column in partly]
    columns = [column for column in dict.fromkeys(wanted) if column not in lacking]
    dataset = PlannedEvents(name, section.split, items, columns, section.toy)
    return InspectedEvents(dataset, {input_: header.reading for input_, header in found[0][1].items()}, notes)


def identical_inputs(inspection: InspectedEvents) -> Iterator[tuple[str, str]]:
    """Inputs that would be the same images."""
    files = inspection.dataset.items[0].files
    readings = inspection.readings
    for one, other in itertools.combinations(readings, 2):
        if (files[one].identity, readings[one]) == (files[other].identity, readings[other]):
            yield one, other


def padded_inputs(item: EventItem, readings: dict[str, Reading]) -> list[str]:
    """Return the inputs that are padded lists of hits, by the first events of an item's files."""
    padded = []
    for name, reading in readings.items():
        if not reading.bins and sum(side > 1 for side in reading.stored_shape) == 2:
            with item.files[name].blamed(), item.files[name].open() as opened:
                if are_padded_lists(
                    reading.open(opened).read(item.start, min(item.start + EVENTS_LOOKED_AT, item.stop))
                ):
                    padded.append(name)
    return padded


def _identified(path: Path, task: Events, hashes: HashCache) -> EventFile:
    """With the files that its virtual datasets and links lead to. HDF5 reads zeros for one that is missing."""
    status = path.stat()
    if not status.st_size:
        raise UserError(f"{path} is empty. Write it again, or leave it out.")
    file = EventFile(path, hashes.of_one_among_many(path), (status.st_size, status.st_mtime_ns))
    images = {own.array or "x" for own in task.inputs.values()} | {"x"}
    with file.blamed(), file.open() as opened:
        arrays = (arrays_of(opened.get(name)) for name in (task.table, *images, *(f"{n}_indices" for n in images)))
        others = {other for own in arrays for array in own for other in files_holding(array)} - {path}
        for other in (other for other in others if not other.exists()):
            raise UserError(f"{other}, which holds a part of it, does not exist. Put that file back.")
    linked = sorted(map(hashes.of_one_among_many, others))
    return replace(file, identity=digest(file.identity, linked)) if linked else file


def _read_headers(files: dict[str, EventFile], task: Events, labelled: bool) -> dict[str, EventHeader]:
    headers = {}
    for name, file in files.items():
        with file.blamed(), file.open() as opened:
            settings = task.inputs.get(name, EventInput())
            bins = tuple((column, own.as_edges()) for column, own in settings.bins.items())
            reading = Reading(
                settings.array or "x", tuple(map(len, settings.bins.values())), "none", bins, settings.weight
            )
            stored = reading.open(opened)
            if not stored.rows:
                raise UserError("it is empty: it has no events. Leave it out.")
            reading = replace(reading, stored_shape=stored.shape, channels=_channels(name, settings, stored.shape))
            table = Table(opened[task.table]) if task.table in opened else None
            if table and table.rows != stored.rows:
                raise UserError(
                    f"{reading.array} has {stored.rows:,} events, and {table.name} has {table.rows:,} rows. "
                    "Write the file again, or name the right table in task.table."
                )
            columns = table.columns if table else None
            headers[name] = EventHeader(reading, stored.rows, stored.chunk, stored.row_bytes, columns)
    (first, ours), *others = headers.items()
    for name, theirs in others:
        if theirs.rows != ours.rows:
            raise UserError(
                f"{files[first].path} ({first}) has {ours.rows:,} rows, and {files[name].path} ({name}) has "
                f"{theirs.rows:,}. List files of the same events for all inputs, in the same order."
            )
    offered = {column for header in headers.values() for column in header.columns or ()}
    if labelled and (lacking := [column for column in _required(task) if column not in offered]):
        file = files[next((name for name, header in headers.items() if header.columns), first)]
        with file.blamed(), file.open() as opened:
            Table(find(opened, task.table, "task.table")).require(lacking)
    return headers


def _required(task: Events) -> list[str]:
    return [*task.learned_columns, *(task.ids or ()), *filter(None, [task.against])]


def _channels(name: str, settings: EventInput, shape: Point) -> Channels:
    """Either reading of a short axis gives the network all values, so a guess does no harm."""
    guess: Channels = "none"
    if len(shape) == 4 or (len(shape) > 1 and not settings.bins and min(shape[0], shape[-1]) <= MOST_COLOURS):
        guess = "first" if shape[0] <= MOST_COLOURS < shape[-1] and not settings.bins else "last"
    channels = settings.channels or guess
    if not 1 <= (axes := len(shape) - (channels != "none")) <= 3:
        raise UserError(
            f"`{channels}` leaves {axes} axes of space in an image of {format_shape(shape)}, and "
            "there can be 1 to 3. Remove it.",
            key=f"task.inputs.{name}.channels",
        )
    return channels


def _check_alike(found: list[tuple[dict[str, EventFile], dict[str, EventHeader]]]) -> None:
    (first, ours), *others = found
    for files, theirs in others:
        for name in files:
            check_same_shape((first[name], ours[name].reading), (files[name], theirs[name].reading))


def check_same_shape(ours: tuple[EventFile, Reading], theirs: tuple[EventFile, Reading]) -> None:
    if ours[1] != theirs[1]:
        raise UserError(
            f"the images in {theirs[0].path} are {format_shape(theirs[1].stored_shape)}, and those in {ours[0].path} are "
            f"{format_shape(ours[1].stored_shape)}. One network sees them all: leave out the one, or bin them alike."
        )


def _toy(toy: Toy, task: Events, paths: Paths) -> tuple[dict[str, EventFile], dict[str, EventHeader]]:
    identity = key("toy", toy.model_dump())
    headers = {}
    for name, settings in sorted((task.inputs or dict.fromkeys(detector.SHAPES, EventInput())).items()):
        if (array := settings.array or name) not in detector.SHAPES or settings.bins:
            raise UserError(f"its inputs are the images {' and '.join(detector.SHAPES)}. Name those in task.inputs.")
        reading = Reading(array, shape := detector.SHAPES[array], _channels(name, settings, shape))
        headers[name] = EventHeader(reading, toy.events, detector.CHUNK, 2 * math.prod(shape), list(detector.COLUMNS))
    for column in _required(task):
        if column not in detector.COLUMNS or task.table != "y":
            raise UserError(f'its table is y, and has no column "{column}". {suggest(column, detector.COLUMNS)}')
    return dict.fromkeys(headers, EventFile(paths.toy(identity), identity)), headers
