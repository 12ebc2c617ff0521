"""Inference with a saved model on new files of events, by `voxmill predict`."""

import argparse
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from voxmill.errors import UserError, mention, suggest
from voxmill.events.config import ALL_INPUTS, EventDataset
from voxmill.events.headers import identical_inputs, inspect_events
from voxmill.events.plan import PlannedEvents
from voxmill.events.predict import EventPredictor
from voxmill.events.readings import HitReading, Reading
from voxmill.events.table import HDF5_TABLE, is_written_table, table_pieces, write_table
from voxmill.io.formats.hdf5 import check_replaceable
from voxmill.pipeline.folders import Paths
from voxmill.pipeline.hashing import HashCache
from voxmill.pipeline.outputs import check_output
from voxmill.tasks.events import EventInput
from voxmill.training.saved_model import SavedModel

ENDINGS = (".csv", ".h5", ".hdf5", ".hdf")
log = logging.getLogger(__name__)


def predict_files(model: SavedModel, device: torch.device, arguments: argparse.Namespace) -> list[Path]:
    """Do `voxmill predict`, and return what was written. INPUT is for each input that has no files of its own."""
    for name in (
        "axes",
        "voxel_size",
        "unit",
        "mirrors",
        "zarr_format",
        "block",
        "precision",
        "scale",
        "decoder",
        "rounded",
    ):
        if getattr(arguments, name):
            raise UserError(f"{mention(name)} is for images, and this model is for events. Leave it out.")
    output: Path = arguments.output
    if output.suffix.lower() not in ENDINGS:
        raise UserError(f"{output}: its ending says no format for a table of events. Use .csv or .h5.")
    predictor = EventPredictor(model, device)
    by_input = dict(arguments.array)
    if unknown := sorted(by_input.keys() - predictor.readings.keys()):
        raise UserError(f'the model takes no "{unknown[0]}". {suggest(unknown[0], predictor.readings)}', key="arrays")
    patterns = {ALL_INPUTS: arguments.input} | by_input
    dataset = _plan(predictor, {name: [pattern] for name, pattern in patterns.items()})
    input_files = {file.path for item in dataset.items for file in item.files.values()}
    check_output(output, patterns.values(), input_files, arguments.overwrite)
    if output.suffix.lower() != ".csv":
        check_replaceable(output, [HDF5_TABLE], is_written_table)

    def pieces() -> Iterator[np.ndarray]:
        with tqdm(total=dataset.rows, unit=" events", unit_scale=dataset.rows > 10_000, disable=None) as bar:
            for item in dataset.items:
                for piece in predictor.pieces(item):
                    bar.update(len(piece))
                    yield piece

    write_table(output, table_pieces(predictor.task, dataset, pieces(), predictor.spreads))
    return [output]


def _plan(predictor: EventPredictor, files: dict[str, list[str]]) -> PlannedEvents:
    """Return those files as a dataset, once it is clear that they hold what the model was trained on."""
    inputs = {
        name: _settings_of(reading, predictor.task.inputs.get(name)) for name, reading in predictor.readings.items()
    }
    task = predictor.task.model_copy(update={"inputs": inputs})
    section = EventDataset(split="predict", files=files)
    inspected = inspect_events("INPUT", section, task, Paths(Path(), ""), HashCache(None))
    for name, expected in predictor.readings.items():
        if inspected.readings[name] != expected:
            raise UserError(
                f"the events in {inspected.dataset.items[0].files[name].path} are "
                f"{inspected.readings[name].in_words()}, and the model takes "
                f"{expected.in_words()} for {name}. Give that input's files with --array {name} FILES."
            )
    if twins := next(identical_inputs(inspected), None):
        raise UserError(
            f"{' and '.join(twins)} would be the same images. Give one its own, with --array {twins[1]} FILES."
        )
    for note in inspected.notes:
        log.warning("%s", note)
    return inspected.dataset


def _settings_of(reading: Reading, given: EventInput | None) -> EventInput:
    """Return an input's settings with what training chose, so that further columns in a new file change nothing."""
    chosen: dict[str, Any] = {"array": reading.array}
    if isinstance(reading, HitReading):
        chosen["columns"] = list(reading.columns)
    return (given or EventInput()).model_copy(update=chosen)
