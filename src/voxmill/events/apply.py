"""A trained model applied to new files of events, outside any experiment."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from voxmill.errors import UserError, format_shape, suggest
from voxmill.events.config import ALL_INPUTS, EventDataset
from voxmill.events.headers import identical_inputs, inspect_events
from voxmill.events.plan import PlannedEvents
from voxmill.events.predict import EventPredictor
from voxmill.events.table import HDF5_TABLE, is_written_table, table_pieces, write_table
from voxmill.io.hdf5 import check_replaceable
from voxmill.io.outputs import check_output
from voxmill.pipeline.folders import Paths
from voxmill.pipeline.hashing import HashCache
from voxmill.tasks.events import EventInput

ENDINGS = (".csv", ".h5", ".hdf5", ".hdf")
log = logging.getLogger(__name__)


def apply(predictor: EventPredictor, files: str, by_input: dict[str, str], output: Path, overwrite: bool) -> list[Path]:
    """`files` are for each input that has none of its own."""
    if output.suffix.lower() not in ENDINGS:
        raise UserError(f"{output}: its ending says no format for a table of events. Use .csv or .h5.")
    for name in by_input.keys() - predictor.readings.keys():
        raise UserError(f'--array: the model takes no "{name}". {suggest(name, predictor.readings)}')
    dataset = _plan(predictor, {name: [path] for name, path in ({ALL_INPUTS: files} | by_input).items()})
    inputs = {file.path for item in dataset.items for file in item.files.values()}
    check_output(output, [files, *by_input.values()], inputs, overwrite)
    if output.suffix.lower() != ".csv":
        check_replaceable(output, [HDF5_TABLE], is_written_table)

    def pieces() -> Iterator[np.ndarray]:
        with tqdm(total=dataset.rows, unit=" events", unit_scale=dataset.rows > 10_000) as bar:
            for piece in (piece for item in dataset.items for piece in predictor.pieces(item)):
                bar.update(len(piece))
                yield piece

    write_table(output, table_pieces(predictor.task, dataset, pieces(), predictor.spreads))
    return [output]


def _plan(predictor: EventPredictor, files: dict[str, list[str]]) -> PlannedEvents:
    readings = predictor.readings
    task = predictor.task
    inputs = {
        name: task.inputs.get(name, EventInput()).model_copy(update={"array": r.array}) for name, r in readings.items()
    }
    try:
        section = EventDataset(split="predict", files=files)
        inspection = inspect_events(
            "", section, task.model_copy(update={"inputs": inputs}), Paths(Path(), ""), HashCache(None)
        )
    except UserError as error:
        raise UserError(_in_flags(str(error))) from None
    dataset, found, notes = inspection
    for name, reading in readings.items():
        if found[name] != reading:
            raise UserError(
                f"the images in {dataset.items[0].files[name].path} are {format_shape(found[name].stored_shape)}, and the model "
                f"takes {format_shape(reading.stored_shape)} for {name}. Give that input's files with --array {name} FILES."
            )
    for one, other in identical_inputs(inspection):
        raise UserError(f"{one} and {other} would be the same images. Give one its own, with --array {other} FILES.")
    for note in notes:
        log.warning("%s", note)
    return dataset


def _in_flags(message: str) -> str:
    message = message.removeprefix("datasets..files: ").replace(" of task.inputs", "")
    return re.sub(r" (Name the right one in task|Say how to bin).*", " Give files like those of training.", message)
