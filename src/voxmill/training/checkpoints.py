"""Checkpoints, which are written atomically and loaded without running any code from them."""

import io
import logging
import pickle
import time
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch

from voxmill.errors import UserError, check_format
from voxmill.files import atomic_write
from voxmill.pipeline.model_files import FORMAT
from voxmill.training.callback import Callback, Step

log = logging.getLogger(__name__)


class DamagedCheckpoint(UserError):
    """A checkpoint's file cannot be parsed, or fails its checksums."""


class Stateful(Protocol):
    """A part of training whose state goes into checkpoints."""

    def state_dict(self) -> dict[str, Any]:
        """Return this part's entries for a checkpoint."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore this part from a whole checkpoint."""


def save(path: Path, state: dict[str, Any]) -> None:
    """Write a checkpoint atomically."""
    # torch's own writer would hide the cause, such as a full disk, in a RuntimeError.
    content = _serialised(state)
    with atomic_write(path) as partial:
        partial.write_bytes(content)


def load(path: Path) -> dict[str, Any]:
    """Read a checkpoint onto the CPU.

    A damaged file raises `DamagedCheckpoint`. A disk that fails raises `OSError`, which says nothing about the file.
    """
    state = _parsed(path.read_bytes(), str(path))
    if not isinstance(state, dict) or "format" not in state:
        raise UserError(f"{path} was not written by voxmill. Other weights go in training.init_from.")
    check_format(state["format"], FORMAT, path)
    return state


def passes_checksums(content: bytes) -> bool:
    """Tell whether the content of a checkpoint passes its checksums, which torch writes but does not read."""
    return zipfile.ZipFile(io.BytesIO(content)).testzip() is None


def _serialised(state: dict[str, Any]) -> bytes:
    content = io.BytesIO()
    torch.save({"format": FORMAT} | state, content)
    return content.getvalue()


def _parsed(content: bytes, name: str) -> dict[str, Any]:
    try:
        if not passes_checksums(content):
            raise zipfile.BadZipFile
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{name} cannot be loaded without running code from it. "
            "Keep only tensors and Python's plain values in the state of your model, loss and optimizer."
        ) from error
    except MemoryError:
        raise
    except Exception as error:
        raise DamagedCheckpoint(f"{name} is damaged. Delete it, and it is made again.") from error


def latest_valid(newest_first: Iterable[Path]) -> Path | None:
    """Return the first checkpoint that loads. A damaged one is set aside, so that no plan counts on it."""
    for path in newest_first:
        try:
            load(path)
            return path
        except DamagedCheckpoint:
            log.warning("%s is damaged, and is set aside as %s.", path, path.rename(f"{path}.damaged").name)
    return None


class Checkpointer(Callback):
    """The callback that writes checkpoints and deletes outdated ones.

    Regular checkpoints come `every` so many iterations and at the end. An interim one comes after `seconds` without
    any, and lasts until the next of either kind. Each lists those of both kinds, so that only what the run itself
    wrote is ever deleted.
    """

    def __init__(
        self, folder: Path, parts: Sequence[Stateful], every: int, seconds: float, keep_last: int | None
    ) -> None:
        self.folder = folder
        self.parts = parts
        self.every = every
        self.seconds = seconds
        self.keep_last = keep_last
        self.regular: list[int] = []
        self.interim: list[int] = []
        self.saved_at = time.monotonic()

    def needs_weights(self, step: Step) -> bool:
        """Tell whether a regular or an interim checkpoint is due."""
        return step.due(self.every) or time.monotonic() - self.saved_at >= self.seconds

    def on_step_end(self, step: Step) -> None:
        """Write a checkpoint if one is due."""
        if step.first:
            # A state that cannot be loaded again should fail now, and not after days.
            _parsed(_serialised(self._state()), "this run's checkpoints")
        if step.due(self.every):
            self._save(step.iteration, regular=True)
        elif not step.next_step_queued and time.monotonic() - self.saved_at >= self.seconds:
            self._save(step.iteration, regular=False)

    def ensure_saved(self, iteration: int, last: bool = False) -> None:
        """See to it that the present iteration has a checkpoint."""
        regular = last or iteration % self.every == 0
        if iteration not in (self.regular if regular else self.regular + self.interim):
            self._save(iteration, regular)
        self._prune(iteration)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore all parts, and the lists of checkpoints, from a checkpoint."""
        self.regular = state["checkpoints"]["regular"]
        self.interim = state["checkpoints"]["interim"]
        for part in self.parts:
            part.load_state_dict(state)

    def _state(self) -> dict[str, Any]:
        return {name: value for part in self.parts for name, value in part.state_dict().items()}

    def _save(self, iteration: int, regular: bool) -> None:
        listed = {
            kind: [number for number in numbers if number != iteration and self._path(number).exists()]
            for kind, numbers in (("regular", self.regular), ("interim", self.interim))
        }
        listed["regular" if regular else "interim"].append(iteration)
        save(self._path(iteration), self._state() | {"checkpoints": listed})
        self.regular = listed["regular"]
        self.interim = listed["interim"]
        self.saved_at = time.monotonic()
        log.debug("Wrote the checkpoint of iteration %d.", iteration)
        self._prune(iteration)

    def _prune(self, newest: int) -> None:
        outlived = self.regular[: -self.keep_last] if self.keep_last else []
        for iteration in {*outlived, *self.interim} - {newest}:
            self._path(iteration).unlink(missing_ok=True)

    def _path(self, iteration: int) -> Path:
        return self.folder / f"{iteration}.pt"
