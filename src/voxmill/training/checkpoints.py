"""Checkpoints: whole or absent, and loaded without running any code from them."""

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
from voxmill.files import replacing
from voxmill.training.step import Step

FORMAT = 1
log = logging.getLogger(__name__)


class Damaged(UserError):
    pass


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def save(path: Path, state: dict[str, Any]) -> None:
    # torch's own writer would hide the cause, such as a full disk, in a RuntimeError.
    content = io.BytesIO()
    torch.save({"format": FORMAT} | state, content)
    with replacing(path) as partial:
        partial.write_bytes(content.getbuffer())


def load(path: Path) -> dict[str, Any]:
    """A disk that fails raises `OSError`, which says nothing about the file; a damaged file raises `Damaged`."""
    content = path.read_bytes()
    try:
        # torch writes checksums, but does not read them.
        if zipfile.ZipFile(io.BytesIO(content)).testzip():
            raise zipfile.BadZipFile
        state = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is whole, but holds objects that torch does not load unasked. Keep only tensors and plain "
            "values in your optimizer's and model's state, or allow them with torch.serialization.add_safe_globals."
        ) from error
    except MemoryError:
        raise
    except Exception as error:
        raise Damaged(f"{path} is damaged. Delete it, and it is made again.") from error
    check_format(state["format"], FORMAT, path)
    return state


def newest_sound(newest_first: Iterable[Path]) -> Path | None:
    """A damaged one is set aside, so that no plan counts on it."""
    for path in newest_first:
        try:
            load(path)
            return path
        except Damaged:
            log.warning("%s is damaged, and is set aside as %s.", path, path.rename(f"{path}.damaged").name)
    return None


class Checkpoints:
    """Regular ones come `every` so many iterations and at the end. An interim one lasts until the next of any kind.

    Each lists those of both kinds, so that only what the run itself wrote is ever deleted.
    """

    def __init__(
        self, folder: Path, parts: Sequence[Stateful], every: int, seconds: float, keep_last: int | None
    ) -> None:
        self.folder, self.parts = folder, parts
        self.every, self.seconds, self.keep_last = every, seconds, keep_last
        self.is_regular: dict[int, bool] = {}
        self.saved_at = time.monotonic()

    def __call__(self, step: Step) -> None:
        if step.due(self.every) or time.monotonic() - self.saved_at >= self.seconds:
            self.save(step.iteration, step.due(self.every))

    def save(self, iteration: int, regular: bool = True) -> None:
        known = {n: kind for n, kind in self.is_regular.items() if self._path(n).exists()} | {iteration: regular}
        state = {name: value for part in self.parts for name, value in part.state_dict().items()}
        save(self._path(iteration), state | {"checkpoints": known})
        self.is_regular, self.saved_at = known, time.monotonic()
        log.debug("Wrote the checkpoint of iteration %d.", iteration)
        self.prune()

    def prune(self) -> None:
        kept = [n for n, regular in self.is_regular.items() if regular][-(self.keep_last or 0) :]
        for iteration in list(self.is_regular)[:-1]:
            if iteration not in kept:
                self._path(iteration).unlink(missing_ok=True)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.is_regular = state["checkpoints"]
        for part in self.parts:
            part.load_state_dict(state)

    def _path(self, iteration: int) -> Path:
        return self.folder / f"{iteration}.pt"
