"""A running average of a model's weights and statistics, which does what a decaying rate would."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

# The average spans about the last 1/AVERAGING of the run, however long that has become.
AVERAGING = 9


class WeightEMA:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.values = copy_state(model.state_dict())
        self.parameters = dict(model.named_parameters(remove_duplicate=False)).keys()

    @torch.no_grad()
    def update(self, steps: int) -> None:
        share = AVERAGING / (steps - 1 + AVERAGING)
        for name, current in self.model.state_dict().items():
            average = self.values.get(name)
            if not (isinstance(current, Tensor) and current.is_floating_point()) or not _alike(average, current):
                self.values |= copy_state({name: current})
            elif name in self.parameters:
                average.lerp_(current, share)
            else:
                # Buffers such as attention masks may hold infinities.
                self.values[name] = torch.where(current.isfinite(), average.lerp(current, share), current)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Lend the model the average. Not every model can be copied, but every one can load weights."""
        own = copy_state(self.model.state_dict())
        try:
            self.model.load_state_dict(self.values)
            yield
        finally:
            self.model.load_state_dict(own)

    def load(self, values: dict[str, Any]) -> None:
        """After the model has loaded its own."""
        own = self.model.state_dict()
        self.values = {n: v.to(own[n].device) if isinstance(v, Tensor) else v for n, v in values.items()}


def copy_state(state: dict[str, Any], device: str | None = None) -> dict[str, Any]:
    return {n: v.to(device, copy=True) if isinstance(v, Tensor) else copy.deepcopy(v) for n, v in state.items()}


def _alike(average: Any, current: Tensor) -> TypeGuard[Tensor]:
    return isinstance(average, Tensor) and average.shape == current.shape
