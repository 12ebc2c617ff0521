"""Inference on events: building a model from its settings, applying a saved one, and calibrating its uncertainties."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from voxmill.errors import UserError
from voxmill.events.config import EventModelConfig
from voxmill.events.context import open_prediction
from voxmill.events.padding import check_padding
from voxmill.events.plan import PlannedEvents
from voxmill.events.reader import ROWS_AT_ONCE, EventItem, Reader, warn_of_thinning
from voxmill.events.readings import HitReading, Reading, hit_layouts, hit_readings, stored_reading
from voxmill.files import write_json
from voxmill.io import store
from voxmill.models.binding import BoundModel, evaluating
from voxmill.pipeline.context import FORMAT
from voxmill.pipeline.folders import ResultsFolder
from voxmill.sampling.centring import Sum
from voxmill.sampling.event_batches import Inputs, Normalisation
from voxmill.sampling.hit_lists import HitLists, spread_of
from voxmill.tasks.events import Events
from voxmill.training import timing
from voxmill.training.build import build_user_model
from voxmill.training.copies import AsyncHostCopy, to_device
from voxmill.training.saved_model import SavedModel

PIECE_BYTES = 2**29
# A file gets a warning if it is more than this many times brighter or darker than the training events.
MOST_RATIO = 30
# So do hits with a column whose spread is off by this factor, or whose mean is off by this many standard deviations.
MOST_SPREAD_RATIO = 5
MOST_SHIFT = 3
# Fewer events than this say too little about the spread of their hits.
LEAST_EVENTS_COMPARED = 10

log = logging.getLogger(__name__)


def build_event_model(
    settings: EventModelConfig,
    import_path: str | None,
    code: Path,
    task: Events,
    readings: Mapping[str, Reading],
    device: torch.device,
) -> BoundModel:
    """Build a built-in network, or the user's own that `import_path` names within the folder `code`."""
    outputs = len(task.channel_names)
    if import_path is None:
        network = settings.families[settings.kind].build(settings, list(readings.values()), outputs)
        arrays = [array for name, reading in readings.items() for array in reading.arrays(name)]
        return BoundModel(network.to(device), {str(place): name for place, name in enumerate(arrays)}, (), None)
    heads = {name: len(head.outputs) for name, head in task.heads.items()}
    columns = {name: list(reading.columns) for name, reading in hit_readings(readings).items()}
    shapes = {name: (len(columns[name]),) if name in columns else reading.shape for name, reading in readings.items()}
    offered: dict[str, Any] = {"shapes": shapes, "columns": columns, "out_channels": outputs, "heads": heads}
    sole_input = next(iter(shapes)) if len(shapes) == 1 else None
    if sole_input:
        offered |= {"in_channels": shapes[sole_input][0], "ndim": len(shapes[sole_input]) - 1}
    network = build_user_model(settings, import_path, code, offered, device).to(device)
    return BoundModel(network, settings.inputs, settings.outputs, settings.output, sole_input, list(task.heads))


class _Tally:
    """What the events of one file add up to, by input."""

    def __init__(self) -> None:
        self.brightness: dict[str, float] = defaultdict(float)
        self.moments: dict[str, Sum] = {}
        self.thinned = Counter[str]()

    def add(self, inputs: Inputs) -> None:
        """Add a batch of events."""
        for name, events in inputs.items():
            if isinstance(events, HitLists):
                self.moments[name] = Sum.merge(filter(None, [self.moments.get(name), events.moments()]))
                self.thinned[name] += events.thinned_events
            else:
                self.brightness[name] += abs(float(events.sum()))


class EventPredictor:
    """A saved model, ready to be applied.

    Its details are `inputs`, which says how each is read, `batch_size`, and once it is calibrated, `sigma_factor`.
    """

    def __init__(self, saved: SavedModel, device: torch.device) -> None:
        self.task = Events.model_validate(saved.task)
        self.device = device
        self.batch_size: int = saved.details["batch_size"]
        self.readings = {name: stored_reading(reading) for name, reading in saved.details["inputs"].items()}
        self.spreads: dict[str, float] = saved.details.get("sigma_factor", {})
        self.normalise = Normalisation(saved.means, hit_layouts(self.readings))
        self.may_see_padding = saved.import_path is not None
        settings = EventModelConfig(**saved.model)
        self.model = build_event_model(settings, saved.import_path, saved.code, self.task, self.readings, device)
        self.model.model.load_state_dict(saved.weights)
        self.batches = 0
        self.seconds_reading = 0.0

    def predict(self, inputs: Inputs) -> np.ndarray:
        """Return the prediction for one batch of events, as they were read."""
        return self._queue(inputs).wait().numpy()

    def pieces(self, item: EventItem) -> Iterator[np.ndarray]:
        """Yield the prediction for an item's events, in the pieces in which its table is read."""
        reader = Reader([item], self.readings, PIECE_BYTES, PIECE_BYTES + item.row_bytes)
        tally = _Tally()
        first = 0
        for rows in item.pieces(ROWS_AT_ONCE):
            numbers = first + np.arange(len(rows))
            first += len(rows)
            batches = np.split(numbers, range(self.batch_size, len(numbers), self.batch_size))
            predictions: list[AsyncHostCopy] = []
            for batch in batches:
                predictions.append(self._queue(self._read(reader, batch, tally)))
                if len(predictions) > 1:
                    # A GPU works on this batch while the next is read, and the host gets no further ahead than that.
                    predictions[-2].wait()
            piece = np.concatenate([prediction.wait().numpy() for prediction in predictions])
            if not np.isfinite(piece).all():
                row = rows[np.isfinite(piece).all(axis=1).argmin()]
                raise UserError(f"the model's output for row {row} of {item.name} is not finite. Look at that event.")
            yield piece
        self._compare_with_training(item, tally)

    def _queue(self, inputs: Inputs) -> AsyncHostCopy:
        """Give the device one batch, and return its prediction without waiting for it."""
        tensors = to_device(self.normalise(inputs), self.device)
        if self.may_see_padding:
            # Untrained weights, as in the trial before training, can hide it.
            check_padding(self.model, tensors, self.normalise.layouts)
            self.may_see_padding = False
        with evaluating(self.model.model):
            return AsyncHostCopy(self.task.activate(self.model(tensors)["output"].float()))

    def _read(self, reader: Reader, numbers: np.ndarray, tally: _Tally) -> Inputs:
        """Read a batch, and add it to the tally."""
        started = time.perf_counter()
        inputs = reader.take(numbers)
        tally.add(inputs)
        self.batches += 1
        self.seconds_reading += time.perf_counter() - started
        return inputs

    def _compare_with_training(self, item: EventItem, tally: _Tally) -> None:
        for name, reading in self.readings.items():
            file = item.files[name].path
            mean = self.normalise.means.get(name, np.zeros(1))
            if isinstance(reading, HitReading):
                warn_of_thinning(name, reading, item, tally.thinned[name])
                compare_hits(str(file), item.rows, reading, tally.moments[name], mean)
            elif reading.bins and not tally.brightness[name]:
                raise UserError(f"no hit of {file} lies within the bins of {name}. Are its units those of training?")
            elif mean.any() and mean.min() >= 0:
                ratio = tally.brightness[name] / item.rows / float(mean.sum())
                if not 1 / MOST_RATIO < ratio < MOST_RATIO:
                    log.warning(
                        "%s is %.2g times as bright as the training events. Is it on another scale?", file, ratio
                    )


def compare_hits(source: str, events: int, reading: HitReading, moments: Sum, of_training: np.ndarray) -> None:
    """Warn of each column of some events' hits that seems to have another unit or origin than it had in training."""
    if events < LEAST_EVENTS_COMPARED or not moments.samples:
        return
    shifts, _ = np.abs(moments.mean - of_training)
    for column, spread, usual, shift in zip(reading.columns, spread_of(moments.mean), spread_of(of_training), shifts):
        is_alike = usual / MOST_SPREAD_RATIO < spread < usual * MOST_SPREAD_RATIO and shift < usual * MOST_SHIFT
        if usual and not is_alike:
            log.warning(
                "%s has hits whose %s is unlike that in training. Has it another unit or origin?", source, column
            )


def predict_dataset(
    model: SavedModel, dataset: PlannedEvents, output: ResultsFolder, draft: Path, device: torch.device
) -> None:
    """Write a model's prediction at `draft`, which is to become `output.predictions(name)`, and its timing."""
    predictor = EventPredictor(model, device)
    started = time.perf_counter()
    names = predictor.task.channel_names
    array = store.create_array(
        draft,
        "prediction",
        shape=(dataset.rows, len(names)),
        dtype=np.float32,
        chunks=(min(dataset.rows, ROWS_AT_ONCE), len(names)),
        attributes={"channels": names},
    )
    first = 0
    for item in dataset.items:
        for piece in predictor.pieces(item):
            array[first : first + len(piece)] = piece
            first += len(piece)
    seconds = time.perf_counter() - started
    figures = timing.timing(seconds, predictor.batches, dataset.rows, "events", predictor.seconds_reading)
    timing.record_prediction_timing(output, dataset.name, figures | timing.peak_memory(device))


def calibrate(
    model: SavedModel, task: Events, datasets: list[PlannedEvents], truth: np.ndarray, output: ResultsFolder
) -> SavedModel:
    """Scale the uncertainties so that they fit the errors of the predictions in `output` for those datasets.

    The factors are written to `output`. The model is returned with them, and with that task.
    """
    prediction = np.concatenate([open_prediction(output, dataset)[...] for dataset in datasets])
    spreads = task.spreads(prediction, truth)
    for name, spread in spreads.items():
        log.info("validation data scale the uncertainty of %s by %.3g", name, spread)
    chosen = {"sigma_factor": spreads}
    write_json(output.decoder_file, {"format": FORMAT, "ranking": task.ranking, "chosen": chosen})
    return replace(model, task=task.model_dump(mode="json"), details=model.details | chosen)
