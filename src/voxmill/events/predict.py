"""A trained model for events, ready to be applied."""

import logging
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from voxmill.config.validation import as_data
from voxmill.errors import UserError
from voxmill.events.config import EventModelConfig
from voxmill.events.context import EventContext
from voxmill.events.hdf5 import Reading
from voxmill.events.reader import ROWS_AT_ONCE, EventItem, Reader
from voxmill.files import write_json
from voxmill.io import store
from voxmill.models.binding import BoundModel, evaluating
from voxmill.models.cnn import EventCNN
from voxmill.pipeline.context import FORMAT
from voxmill.pipeline.folders import RunFolder
from voxmill.sampling.event_batches import centre
from voxmill.tasks.events import Events
from voxmill.training import checkpoints, timing
from voxmill.training.build import build_user_model
from voxmill.training.devices import prediction_device, record_timing
from voxmill.training.saved_model import load_model, load_planned_model, saved_means

PIECE_BYTES = 2**29
STRANGE = 30
log = logging.getLogger(__name__)


class EventPredictor:
    """It needs nothing but a `model.pt` and, for the user's own model, the code beside it."""

    def __init__(self, file: Path, device: torch.device, saved: dict[str, Any] | None = None) -> None:
        saved = saved or load_model(file)
        self.task = Events.model_validate(saved["task"])
        self.device = device
        self.batch_size = saved["batch_size"]
        self.readings = {name: Reading(**reading) for name, reading in saved["inputs"].items()}
        self.means = {name: mean.astype(np.float32) for name, mean in saved_means(saved).items()}
        self.spreads: dict[str, float] = saved.get("sigma_factor", {})
        model = EventModelConfig(**saved["model"])
        code = RunFolder(file.parent).code
        self.network = build_event_model(model, saved["import"], code, self.task, self.readings, device)
        self.network.model.load_state_dict(saved["model_state_dict"])
        self.batches = 0
        self.waiting = 0.0

    def pieces(self, item: EventItem) -> Iterator[np.ndarray]:
        """Its prediction, in the pieces in which its table is read."""
        reader = Reader([item], self.readings, PIECE_BYTES, PIECE_BYTES + item.row_bytes)
        self.totals = dict.fromkeys(self.readings, 0.0)
        for rows in item.pieces(ROWS_AT_ONCE):
            numbers = np.arange(rows.start, rows.stop) - item.start
            batches = np.split(numbers, range(self.batch_size, len(numbers), self.batch_size))
            piece = np.concatenate([self._forward(reader, batch) for batch in batches])
            if not np.isfinite(piece).all():
                row = rows[np.isfinite(piece).all(axis=1).argmin()]
                raise UserError(f"the model's output for row {row} of {item.name} is not finite. Look at that event.")
            yield piece
        self._compare_with_training(item)

    def _compare_with_training(self, item: EventItem) -> None:
        for name, total in self.totals.items():
            file = item.files[name].path
            usual = float(np.abs(self.means.get(name, 0)).sum())
            if self.readings[name].bins and not total:
                raise UserError(f"no hit of {file} lies within the bins of {name}. Are its units those of training?")
            if (
                usual
                and self.means[name].min() >= 0
                and not 1 / STRANGE < (ratio := total / item.rows / usual) < STRANGE
            ):
                log.warning("%s is %.2g times as bright as the training events. Is it on another scale?", file, ratio)

    def predict(self, images: dict[str, np.ndarray]) -> np.ndarray:
        """Of one batch, as it was read."""
        tensors = {name: torch.from_numpy(own).to(self.device) for name, own in centre(images, self.means).items()}
        with evaluating(self.network.model):
            return self.task.activate(self.network(tensors)["output"].float()).cpu().numpy()

    def _forward(self, reader: Reader, numbers: np.ndarray) -> np.ndarray:
        started = time.perf_counter()
        images = reader.take(numbers)
        self.totals = {name: total + abs(float(images[name].sum())) for name, total in self.totals.items()}
        self.batches = self.batches + 1
        self.waiting = self.waiting + time.perf_counter() - started
        return self.predict(images)


# The network for events that settings describe.


def build_event_model(
    settings: EventModelConfig,
    path: str | None,
    code: Path,
    task: Events,
    readings: Mapping[str, Reading],
    device: torch.device,
) -> BoundModel:
    shapes = {name: reading.shape for name, reading in readings.items()}
    outputs = len(task.channel_names)
    if path is None:
        cnn = EventCNN(
            list(shapes.values()), outputs, settings.width, settings.depth, settings.features, settings.dropout
        )
        return BoundModel(cnn.to(device), {str(place): name for place, name in enumerate(shapes)}, (), None)

    offered: dict = {"shapes": shapes, "out_channels": outputs}
    offered["heads"] = {name: len(head.outputs) for name, head in task.heads.items()}
    sole = next(iter(shapes)) if len(shapes) == 1 else None
    offered |= {"in_channels": shapes[sole][0], "ndim": len(shapes[sole]) - 1} if sole else {}
    model = build_user_model(settings, path, code, offered, device).to(device)
    return BoundModel(model, settings.inputs, settings.outputs, settings.output, sole, list(task.heads))


# A run's best weights, applied to one dataset of events.


def predict(context: EventContext) -> list[Path]:
    dataset = context.dataset
    first = 0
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


# Calibrate the uncertainties on the validation events.


def tune(context: EventContext) -> list[Path]:
    task = context.settings.task
    folder = context.folder
    datasets = context.run.of_splits("validation")
    prediction = np.concatenate([context.prediction(dataset)[...] for dataset in datasets])
    spreads = task.spreads(prediction, context.stored("truth", *datasets))
    for name, spread in spreads.items():
        log.info("validation data scale the uncertainty of %s by %.3g", name, spread)
    chosen = {"sigma_factor": spreads}
    settings = {"task": as_data(context.settings)["task"]}
    write_json(folder.decoder_file, {"format": FORMAT, "ranking": task.ranking, "chosen": chosen})
    checkpoints.save(folder.model_file, checkpoints.load(folder.model_file) | chosen | settings)
    folder.write_config(folder.config() | settings)
    return [folder.decoder_file]
