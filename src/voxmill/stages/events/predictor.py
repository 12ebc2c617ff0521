"""A trained model for events, ready to be applied."""

import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from voxmill.config.events import EventModelConfig
from voxmill.errors import UserError
from voxmill.events.files import ROWS_AT_ONCE, EventItem
from voxmill.events.inputs import Reading
from voxmill.events.reader import Reader
from voxmill.models.network import evaluating
from voxmill.runs import RunFolder
from voxmill.sampling.rows import centre
from voxmill.stages.events.network import build_event_model
from voxmill.stages.saved import load_model, saved_means
from voxmill.tasks.events import Events

PIECE_BYTES, STRANGE = 2**29, 30
log = logging.getLogger(__name__)


class EventPredictor:
    """It needs nothing but a `model.pt` and, for the user's own model, the code beside it."""

    def __init__(self, file: Path, device: torch.device, saved: dict[str, Any] | None = None) -> None:
        saved = saved or load_model(file)
        self.task, self.device, self.batch_size = Events.model_validate(saved["task"]), device, saved["batch_size"]
        self.readings = {name: Reading(**reading) for name, reading in saved["inputs"].items()}
        self.means = {name: mean.astype(np.float32) for name, mean in saved_means(saved).items()}
        self.spreads: dict[str, float] = saved.get("sigma_factor", {})
        model, code = EventModelConfig(**saved["model"]), RunFolder(file.parent).code
        self.network = build_event_model(model, saved["import"], code, self.task, self.readings, device)
        self.network.model.load_state_dict(saved["model_state_dict"])
        self.batches, self.waiting = 0, 0.0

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
            file, usual = item.files[name].path, float(np.abs(self.means.get(name, 0)).sum())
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
        self.batches, self.waiting = self.batches + 1, self.waiting + time.perf_counter() - started
        return self.predict(images)
