"""From a loss to new weights: loss scaling, clipping, the schedule and the optimizer."""

import inspect
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxmill.errors import UserError, wrap_user_errors
from voxmill.training.schedules import LRSchedule


class OptimizerStep:
    """The schedule scales the rate that each group of parameters began with."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, schedule: LRSchedule, scaler: torch.amp.GradScaler, clip: float | None
    ) -> None:
        self.optimizer, self.schedule, self.scaler, self.clip = optimizer, schedule, scaler, clip
        self.parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.rates = [float(group["lr"]) for group in optimizer.param_groups]
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty
        if self.needs_closure and scaler.is_enabled():
            raise UserError("it evaluates the loss several times a step, which fp16's scaler cannot follow. Use bf16.")
        for group in optimizer.param_groups:
            # A checkpoint with NumPy's numbers would not load.
            group |= {name: value.item() for name, value in group.items() if isinstance(value, np.generic)}

    @property
    def may_skip(self) -> bool:
        """An overflow is routine to a scaler, which skips the step and halves its scale. But not without end."""
        return self.scaler.get_scale() > 1

    def norm_of_weights(self) -> Tensor:
        return torch.nn.utils.get_total_norm(self.parameters)

    def backward(self, loss: Tensor) -> None:
        with wrap_user_errors("the backward pass"):
            self.scaler.scale(loss).backward()

    def unscale_and_clip(self) -> Tensor:
        """Unscale and clip them, and return the norm that they had."""
        self.scaler.unscale_(self.optimizer)
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm([g.coalesce().values() if g.is_sparse else g for g in gradients])
        if self.clip:
            torch.nn.utils.clip_grads_with_norm_(self.parameters, self.clip, norm)
        return norm

    def apply(self, iteration: int, evaluate: Callable[[], float]) -> dict[str, float]:
        """An optimizer like L-BFGS calls `evaluate` for the loss and gradients at other weights."""
        for group, rate in zip(self.optimizer.param_groups, self.rates):
            group["lr"] = rate * self.schedule(iteration)
        with wrap_user_errors("the optimizer"):
            self.scaler.step(self.optimizer, *[evaluate] * self.needs_closure)
        self.scaler.update()
        scale = {"loss_scale": self.scaler.get_scale()} if self.scaler.is_enabled() else {}
        return {"learning_rate": self.optimizer.param_groups[0]["lr"]} | scale

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer_state_dict": self.optimizer.state_dict(),
            "scaler_state_dict": self.scaler.state_dict(),
            "schedule": asdict(self.schedule),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer_state_dict"])
        self.scaler.load_state_dict(state["scaler_state_dict"])
        self.schedule = LRSchedule(**state["schedule"])
