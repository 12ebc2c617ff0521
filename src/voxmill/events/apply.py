"""Inference with a saved model on new events: on files by `voxmill predict`, and on arrays in Python."""

import argparse
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from voxmill.errors import UserError, format_shape, mention, suggest
from voxmill.events.config import ALL_INPUTS, EventDataset
from voxmill.events.headers import identical_inputs, inspect_events
from voxmill.events.plan import PlannedEvents
from voxmill.events.predict import EventPredictor
from voxmill.events.table import HDF5_TABLE, is_written_table, table_pieces, write_table
from voxmill.io.formats.hdf5 import check_replaceable
from voxmill.pipeline.folders import Paths
from voxmill.pipeline.hashing import HashCache
from voxmill.pipeline.outputs import check_output
from voxmill.tasks.events import EventInput
from voxmill.training.saved_model import SavedModel, name_arrays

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
        name: predictor.task.inputs.get(name, EventInput()).model_copy(update={"array": reading.array})
        for name, reading in predictor.readings.items()
    }
    task = predictor.task.model_copy(update={"inputs": inputs})
    section = EventDataset(split="predict", files=files)
    inspected = inspect_events("INPUT", section, task, Paths(Path(), ""), HashCache(None))
    for name, expected in predictor.readings.items():
        if inspected.readings[name] != expected:
            raise UserError(
                f"the images in {inspected.dataset.items[0].files[name].path} are "
                f"{format_shape(inspected.readings[name].stored_shape)}, and the model takes "
                f"{format_shape(expected.stored_shape)} for {name}. Give that input's files with --array {name} FILES."
            )
    if twins := next(identical_inputs(inspected), None):
        raise UserError(
            f"{' and '.join(twins)} would be the same images. Give one its own, with --array {twins[1]} FILES."
        )
    for note in inspected.notes:
        log.warning("%s", note)
    return inspected.dataset


class EventModel:
    """A trained model for detector events, as `voxmill.load` gives it."""

    def __init__(self, model: SavedModel, device: torch.device) -> None:
        self.predictor = EventPredictor(model, device)

    def predict(self, data: np.ndarray | Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the columns of the table of predictions, for an array of images or a dict with one for each input."""
        predictor = self.predictor
        images = name_arrays(data, list(predictor.readings))
        events = len(next(iter(images.values())))
        for name, reading in predictor.readings.items():
            if not events or images[name].shape != (events, *reading.shape):
                raise UserError(
                    f"{name} is {format_shape(images[name].shape)}. "
                    f"Give events×{format_shape(reading.shape)}, channels first."
                )
        predictions = []
        for first in range(0, events, predictor.batch_size):
            rows = slice(first, first + predictor.batch_size)
            predictions.append(predictor.predict({name: images[name][rows].astype(np.float32) for name in images}))
        return predictor.task.tabulated(np.concatenate(predictions), {}, predictor.spreads)
