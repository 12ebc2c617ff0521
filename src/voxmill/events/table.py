"""The table of a dataset's predictions, with calibrated uncertainties, beside the events' ids and truths."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import h5py
import numpy as np

from voxmill.errors import UserError
from voxmill.events.context import open_prediction, read_spreads
from voxmill.events.plan import PlannedEvents
from voxmill.events.reader import ROWS_AT_ONCE
from voxmill.files import path_as_cell, write_csv
from voxmill.io.formats.hdf5 import writing_hdf5
from voxmill.pipeline.folders import ResultsFolder
from voxmill.tasks.events import Events, Spreads

Piece = dict[str, np.ndarray]
HDF5_TABLE = "predictions"


def table_pieces(
    task: Events, dataset: PlannedEvents, predictions: Iterable[np.ndarray], spreads: Spreads
) -> Iterator[Piece]:
    """Yield the table piece by piece. `predictions` must come in the pieces in which the files' tables are read."""
    read = (
        (item, *stored)
        for item in dataset.items
        for stored in item.columns(task.table, dataset.columns, task.matching_columns)
    )
    for (item, rows, columns), prediction in zip(read, predictions, strict=True):
        piece = {"file": np.full(len(rows), path_as_cell(item.name), object), "row": np.array(rows)}
        piece |= task.tabulated(prediction, columns, spreads)
        ids = {f"y_{name}" if name in piece else name: columns[name] for name in task.copied_columns(dataset.columns)}
        yield {"file": piece["file"], "row": piece["row"]} | ids | piece


def write_table(path: Path, pieces: Iterator[Piece]) -> None:
    """Write the pieces of a table as CSV or HDF5, by the ending of the path."""
    first = next(pieces)
    pieces = itertools.chain([first], pieces)
    if path.suffix.lower() == ".csv":
        write_csv(path, list(first), (row for piece in pieces for row in zip(*map(_cells, piece.values()))))
        return
    with writing_hdf5(path, replaced=[HDF5_TABLE]) as file:
        kinds = np.dtype([(name, _stored_kind(values)) for name, values in first.items()])
        table = file.create_dataset(HDF5_TABLE, (0,), kinds, maxshape=(None,), compression=1)
        for piece in pieces:
            rows = np.empty(len(piece["row"]), kinds)
            for name, values in piece.items():
                rows[name] = values
                if kinds[name].kind in "iu" and (rows[name] != values).any():
                    raise UserError(
                        f"{name} holds whole numbers in the first file, but not in all. Write the table as CSV."
                    )
            table.resize(len(table) + len(rows), axis=0)
            table[-len(rows) :] = rows


def is_written_table(table: h5py.Dataset) -> bool:
    """Tell whether a table in HDF5 starts with the columns that voxmill gives its own."""
    return (table.dtype.names or ())[:2] == ("file", "row")


def _cells(values: np.ndarray) -> Iterable:
    """Return a column's values for CSV. Float32 stays NumPy's, which prints no more digits than the type has."""
    return values if values.dtype == np.float32 else values.tolist()


def _stored_kind(values: np.ndarray) -> np.dtype:
    """Return a column's type in HDF5, wide enough for a later file that has more bits than the first."""
    return h5py.string_dtype() if values.dtype.kind in "UO" else np.dtype(values.dtype.kind.replace("b", "u") + "8")


def tabulate_dataset(
    task: Events, dataset: PlannedEvents, output: ResultsFolder, draft: Path, suffixes: Sequence[str]
) -> dict[Path, Path]:
    """Write a dataset's prediction in `output` as a table at `draft`, with each of those suffixes.

    Returns:
        For each draft that was written, its place in `output`.
    """
    places = {}
    for suffix in suffixes:
        pieces = table_pieces(task, dataset, _stored_pieces(output, dataset), read_spreads(output))
        write_table(draft.with_suffix(suffix), pieces)
        places[draft.with_suffix(suffix)] = output.predictions(dataset.name).with_suffix(suffix)
    return places


def _stored_pieces(output: ResultsFolder, dataset: PlannedEvents) -> Iterator[np.ndarray]:
    prediction = open_prediction(output, dataset)
    first = 0
    for item in dataset.items:
        for rows in item.pieces(ROWS_AT_ONCE):
            yield prediction[first : first + len(rows)]
            first += len(rows)
