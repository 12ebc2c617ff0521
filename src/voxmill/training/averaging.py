"""A running average of a model's weights and statistics, which does what a decaying rate would."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

# The average spans about the last 1/AVERAGING of the run, however long that has become.
AVERAGING = 9


class Average:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.values = copied(model.state_dict())

    @torch.no_grad()
    def update(self, steps: int) -> None:
        share = AVERAGING / (steps - 1 + AVERAGING)
        for name, current in self.model.state_dict().items():
            if isinstance(current, Tensor) and current.is_floating_point():
                self.values[name].lerp_(current, share)
            else:
                self.values |= copied({name: current})

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Lend the model the average. Not every model can be copied, but every one can load weights."""
        own = copied(self.model.state_dict())
        try:
            self.model.load_state_dict(self.values)
            yield
        finally:
            self.model.load_state_dict(own)

    def load(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            self.values[name] = value.to(self.values[name].device) if isinstance(value, Tensor) else value


def copied(state: dict[str, Any], device: str | None = None) -> dict[str, Any]:
    return {name: value.to(device, copy=True) if isinstance(value, Tensor) else value for name, value in state.items()}
