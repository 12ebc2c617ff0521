"""Inference with a saved model on events that are held in Python."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from voxmill.errors import UserError, error_prefix, format_shape
from voxmill.events.expressions import as_condition, can_compute, compute, require_columns
from voxmill.events.hdf5 import VALID
from voxmill.events.predict import EventPredictor, compare_hits
from voxmill.events.readings import HitReading, hit_readings
from voxmill.sampling.centring import Sum
from voxmill.sampling.event_batches import Inputs
from voxmill.sampling.hit_lists import HitLists
from voxmill.training.saved_model import SavedModel, name_arrays


class EventModel:
    """A trained model for detector events, as `voxmill.load` gives it."""

    def __init__(self, model: SavedModel, device: torch.device) -> None:
        self.predictor = EventPredictor(model, device)

    def predict(self, data: Any) -> dict[str, np.ndarray]:
        """Return the columns of the table of predictions, for the events of one input or a dict with those of each.

        Images are an array of shape (events, channels, *space). Hits are a list with an entry for each event: a table
        with named columns, or an array of shape (hits, columns) with the columns in the model's order.
        """
        predictor = self.predictor
        given = self._by_input(data)
        events = len(next(iter(given.values())))
        for name, reading in predictor.readings.items():
            if isinstance(reading, HitReading):
                if not events or len(given[name]) != events:
                    raise UserError(f"{name} has {len(given[name])} events. Give some, and as many for each input.")
            elif not events or given[name].shape != (events, *reading.shape):
                raise UserError(
                    f"{name} is {format_shape(given[name].shape)}. "
                    f"Give events×{format_shape(reading.shape)}, channels first."
                )
        predictions = []
        moments = defaultdict(list)
        for first in range(0, events, predictor.batch_size):
            batch = self._batch(given, range(events)[first:][: predictor.batch_size])
            predictions.append(predictor.predict(batch))
            for name, hits in batch.items():
                if isinstance(hits, HitLists):
                    moments[name].append(hits.moments())
        for name, reading in hit_readings(predictor.readings).items():
            compare_hits(name, events, reading, Sum.merge(moments[name]), predictor.normalise.means[name])
        return predictor.task.tabulated(np.concatenate(predictions), {}, predictor.spreads)

    def _by_input(self, data: Any) -> dict[str, Any]:
        names = list(self.predictor.readings)
        lists = self.predictor.normalise.layouts.keys()
        if not lists:
            return name_arrays(data, names)
        given = dict(data) if isinstance(data, Mapping) else {names[0]: data}
        if given.keys() != set(names) or not all(isinstance(given[name], list | tuple | np.ndarray) for name in lists):
            raise UserError(
                f"The model takes {' and '.join(names)}. Give a list with the hits of each event, "
                "or a dict with the events of each input."
            )
        images = [name for name in names if name not in lists]
        return given | name_arrays({name: given[name] for name in images}, images)

    def _batch(self, given: Mapping[str, Any], rows: range) -> Inputs:
        batch: Inputs = {}
        for name, reading in self.predictor.readings.items():
            if isinstance(reading, HitReading):
                with error_prefix(name):
                    batch[name] = HitLists.join([_hits_of(given[name][row], reading, row) for row in rows])
            else:
                batch[name] = given[name][rows.start : rows.stop].astype(np.float32)
        return batch


def _hits_of(event: Any, reading: HitReading, row: int) -> HitLists:
    """Return the hits of one event, from a table with named columns or from a plain array."""
    names = list(event.keys()) if hasattr(event, "keys") else getattr(getattr(event, "dtype", None), "names", None)
    columns = _named_columns(event, names, reading) if names else _plain_columns(event, reading, row)
    count = len(columns[reading.columns[0]])
    return reading.lists(np.zeros(count, int), columns, range(row, row + 1))


def _named_columns(event: Any, names: Sequence[str], reading: HitReading) -> dict[str, np.ndarray]:
    """Return the model's columns of a table, without the hits that it would leave out of a file."""
    stored = {str(name): np.asarray(event[name]) for name in names}
    shapes = {values.shape for values in stored.values()}
    if len(shapes) > 1 or len(shapes.pop()) != 1:
        raise UserError("an event is no table of hits. Give a list with a table for each event.")
    for column in [*reading.columns, *filter(None, [reading.where])]:
        require_columns(column, stored, "an event's table")
    if VALID in stored:
        stored = {name: values[stored[VALID] != 0] for name, values in stored.items()}
    is_kept = as_condition(compute(reading.where, stored)) if reading.where else slice(None)
    return {column: compute(column, stored)[is_kept] for column in reading.columns}


def _plain_columns(event: Any, reading: HitReading, row: int) -> dict[str, np.ndarray]:
    """Return the model's columns of an array that has just those, without the hits that fail the input's cut."""
    wanted = f"Give a list with an array for each event, of hits×{len(reading.columns)}: {', '.join(reading.columns)}."
    try:
        values = np.array(np.asarray(event).tolist(), np.float64)
    except (TypeError, ValueError):
        raise UserError(f"event {row} is no array of numbers. {wanted}") from None
    if not values.size:
        values = np.zeros((0, len(reading.columns)))
    if values.shape[1:] != (len(reading.columns),):
        raise UserError(f"event {row} has the shape {list(values.shape)}. {wanted}")
    columns = dict(zip(reading.columns, values.T))
    if reading.where:
        if not can_compute(reading.where, columns):
            raise UserError(f'the model takes the hits where "{reading.where}". Give tables that have those columns.')
        is_kept = as_condition(compute(reading.where, columns))
        return {name: column[is_kept] for name, column in columns.items()}
    if len(values) and len(reading.columns) > 2 and (values[-1] == values[-1, 0]).all():
        raise UserError(
            f"event {row} ends in a hit whose columns are all {values[-1, 0]}, as padding does. "
            "Give each event's hits without padding, or as a table with named columns."
        )
    return columns
