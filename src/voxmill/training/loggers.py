"""The callbacks that log training: to `history.csv`, to the terminal, and to TensorBoard."""

import logging
import os
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np

from voxmill.files import write_text
from voxmill.pipeline.history import CLOCK_COLUMN
from voxmill.pipeline.relay import ProgressMeter
from voxmill.training.callback import Callback, Step
from voxmill.training.snapshots import Sample
from voxmill.training.trainer import Trainer
from voxmill.volumes.box import Box

SECONDS_BETWEEN_LINES = 15
LOSSES_AVERAGED = 20
log = logging.getLogger(__name__)
PICTURED = ("raw", "target", "weight", "prediction", "gradients")


class HistoryLogger(Callback):
    """The callback that writes `history.csv`, with one row for each iteration."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.columns: list[str] = []
        self.iteration = 0

    def rewind(self, iteration: int) -> None:
        """Drop the rows after an iteration, since the steps after its checkpoint are taken again."""
        header, *rows = (self.path.read_text(encoding="utf-8") if self.path.exists() else "").split("\n")
        rows = [row for row in rows[:-1] if row.partition(",")[0].isdecimal() and _number(row) <= iteration]
        self.columns = header.split(",") if rows else []
        self.iteration = _number(rows[-1]) if rows else 0
        write_text(self.path, "".join(f"{line}\n" for line in [header, *rows] if rows))

    def on_step_end(self, step: Step) -> None:
        """Append the step's row."""
        cells = {"iteration": str(step.iteration)} | {name: f"{value:.7g}" for name, value in step.scalars.items()}
        cells[CLOCK_COLUMN] = f"{time.time():.3f}"
        self._widen(
            [name for name in cells | {"validation_loss": "", "validation_time": ""} if name not in self.columns]
        )
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(",".join(cells.get(column, "") for column in self.columns) + "\n")
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from error
        self.iteration = step.iteration

    def state_dict(self) -> dict[str, Any]:
        """Flush the file to disk, and return the last iteration that it holds."""
        # No checkpoint may reach the disk ahead of its rows.
        with self.path.open("a") as file:
            os.fsync(file.fileno())
        return {"history_until": self.iteration}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Rewind the file to a checkpoint."""
        self.rewind(state["history_until"])

    def _widen(self, new: list[str]) -> None:
        """Add columns to the file, since a loss may return some of its terms only now and then."""
        if new:
            rows = [row + "," * len(new) for row in self.path.read_text(encoding="utf-8").splitlines()[1:]]
            write_text(self.path, "".join(f"{line}\n" for line in [",".join(self.columns + new), *rows]))
            self.columns += new


def _number(row: str) -> int:
    return int(row.partition(",")[0])


class ProgressLogger(Callback):
    """The callback that tells the terminal how far training is, and logs a line of progress now and then.

    It draws no bar itself, because runs share a terminal, and cluster jobs have none.
    """

    def __init__(self, until: int, ranking: str = "") -> None:
        self.until = until
        self.score_column = f"validation_{ranking}"
        self.meter = ProgressMeter(until)
        self.started = self.reported = time.monotonic()
        self.steps = 0
        self.losses: deque[float] = deque(maxlen=LOSSES_AVERAGED)
        self.validation = ""
        self.score = ""

    def on_step_end(self, step: Step) -> None:
        """Note the step's loss, and log a line if one is due."""
        self.steps += 1
        self.losses.append(step.scalars["loss"])
        if "validation_loss" in step.scalars:
            self.validation = f", validation {step.scalars['validation_loss']:.4f}"
        if self.score_column in step.scalars:
            self.score = f", {self.score_column.removeprefix('validation_')} {step.scalars[self.score_column]:.3f}"
        losses = f"loss {statistics.fmean(self.losses):.4f}{self.validation}{self.score}"
        self.meter.update(step.iteration, f"iteration {step.iteration} of {self.until}, {losses}")
        now = time.monotonic()
        if step.last or now - self.reported >= SECONDS_BETWEEN_LINES:
            rate = self.steps / (now - self.started)
            line = f"iteration {step.iteration} of {self.until}, {losses}, {rate:.1f} a second"
            if not step.last:
                line += f", {timedelta(seconds=round((self.until - step.iteration) / rate))} left"
            log.info("%s", line, extra={"repeats_progress": not step.last})
            self.reported = now


class TensorBoardLogger(Callback):
    """The callback that writes TensorBoard's event files.

    Each kind of summary has an interval, or 0 for none. TensorBoard drops the iterations that a resumed run repeats.
    """

    def __init__(
        self,
        folder: Path,
        trainer: Trainer,
        samples: Callable[[Step], Iterator[Sample]],
        scalars_every: int,
        images_every: int,
        histograms_every: int,
    ) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(str(folder), purge_step=trainer.iteration + 1, flush_secs=10)
        self.model = trainer.objective.model
        self.samples = samples
        self.scalars_every = scalars_every
        self.images_every = images_every
        self.histograms_every = histograms_every

    def needs_weights(self, step: Step) -> bool:
        """Tell whether histograms of the weights are due."""
        return step.due(self.histograms_every)

    def on_step_end(self, step: Step) -> None:
        """Write the scalars, images and histograms that are due."""
        for name, value in step.scalars.items():
            if step.due(self.scalars_every) or (self.scalars_every and name == "validation_loss"):
                self.writer.add_scalar(name, value, step.iteration)
        if step.due(self.images_every):
            arrays = next(self.samples(step)).arrays
            if "gt" in arrays:
                for name in PICTURED:
                    image = _middle_section(arrays[name], arrays["gt"].shape)
                    if name not in ("target", "prediction"):
                        image = (image - image.min()) / (np.ptp(image) or 1)
                    self.writer.add_image(name, np.nan_to_num(image).clip(0, 1), step.iteration, dataformats="HW")
        if step.due(self.histograms_every):
            for name, parameter in self.model.named_parameters():
                for kind, values in (("weights", parameter), ("gradients", parameter.grad)):
                    if values is not None and values.isfinite().all():
                        self.writer.add_histogram(f"{kind}/{name}", values.detach().float(), step.iteration)

    def close(self) -> None:
        """Flush and close the event file."""
        self.writer.close()


def _middle_section(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Return the middle section of an array's first channel, cropped to the last two sides of `shape`."""
    section = Box.of(array.shape[-len(shape) :]).middle_section(shape[-2:])
    return array[section.index].reshape(-1, *shape[-2:])[0]
