"""A run's best weights, applied to one dataset of events."""

import time
from pathlib import Path

import numpy as np

from voxmill.events.files import ROWS_AT_ONCE
from voxmill.stages.events.predictor import EventPredictor
from voxmill.stages.events.work import EventContext
from voxmill.stages.predicting import prediction_device, record_timing
from voxmill.stages.saved import load_planned_model
from voxmill.training import timing
from voxmill.volumes import store


def predict(context: EventContext) -> list[Path]:
    dataset, first = context.dataset, 0
    with prediction_device(context) as device:
        file = context.folder.model_file
        predictor = EventPredictor(file, device, load_planned_model(file, context.run))
        started = time.perf_counter()
        names = predictor.task.channel_names
        shape, chunks = ((rows, len(names)) for rows in (dataset.rows, min(dataset.rows, ROWS_AT_ONCE)))
        array = store.create_array(
            context.phases.draft,
            "prediction",
            shape=shape,
            dtype=np.float32,
            chunks=chunks,
            attributes={"channels": names},
        )
        for piece in (piece for item in dataset.items for piece in predictor.pieces(item)):
            array[first : (first := first + len(piece))] = piece
    found = timing.timing(time.perf_counter() - started, predictor.batches, dataset.rows, "events", predictor.waiting)
    record_timing(context, found | timing.peak_memory(device))
    context.deliver({context.phases.draft: context.folder.predictions(dataset.name)})
    return [context.folder.predictions(dataset.name)]
