"""Checkpoints: whole or absent, and loaded without running any code from them."""

import io
import logging
import pickle
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch

from voxmill.errors import UserError, check_format
from voxmill.files import replacing
from voxmill.training.loop import Step

FORMAT = 1
log = logging.getLogger(__name__)


class Damaged(UserError):
    pass


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def save(path: Path, state: dict[str, Any]) -> None:
    with replacing(path) as partial:
        torch.save({"format": FORMAT} | state, partial)


def load(path: Path) -> dict[str, Any]:
    """A disk that fails raises `OSError`, which says nothing about the file; a damaged file raises `Damaged`."""
    content = io.BytesIO(path.read_bytes())
    try:
        state = torch.load(content, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, OSError, ValueError, pickle.UnpicklingError):
        raise Damaged(f"{path} is damaged. Delete it, and it is made again.") from None
    check_format(state["format"], FORMAT, path)
    return state


class Checkpoints:
    def __init__(self, folder: Path, parts: Sequence[Stateful], every: int) -> None:
        self.folder, self.parts, self.every = folder, parts, every

    def __call__(self, step: Step) -> None:
        if step.due(self.every):
            state = {name: value for part in self.parts for name, value in part.state_dict().items()}
            save(self.folder / f"{step.iteration}.pt", state)

    def resume(self, newest_first: Iterable[Path]) -> None:
        """Load the first that is whole. A damaged one is set aside, so that no plan counts on it."""
        for path in newest_first:
            try:
                state = load(path)
            except Damaged:
                log.warning("%s is damaged, and is set aside as %s.", path, path.rename(f"{path}.damaged").name)
                continue
            for part in self.parts:
                part.load_state_dict(state)
            return
