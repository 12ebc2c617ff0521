"""From a loss to new weights: the optimizer, its learning rate schedule, each update, and the weights' average."""

import copy
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from voxmill.errors import UserError, suggest, wrap_user_errors
from voxmill.training.soap import Soap

# The average spans about the last 1/AVERAGING of the run, however long that has become.
AVERAGING = 9


def named_optimizer(name: str) -> type[Optimizer]:
    """Return SOAP or the optimizer of that name in `torch.optim`, in upper or lower case."""
    known = {
        key: candidate
        for key, candidate in vars(torch.optim).items()
        if _is_class(candidate) and candidate is not Optimizer
    }
    known["SOAP"] = Soap
    try:
        return {key.lower(): candidate for key, candidate in known.items()}[name.lower()]
    except KeyError:
        raise UserError(f'there is no optimizer "{name}". {suggest(name, known)}') from None


def build_optimizer(make: Callable, model: nn.Module, loss: nn.Module, arguments: dict[str, Any]) -> Optimizer:
    """Return an optimizer for the parameters of the model and the loss, from a class or a factory.

    A class gets the parameters that learn, and a factory gets the model. The loss's parameters are added if the
    optimizer leaves them out.
    """
    learning = [parameter for parameter in [*model.parameters(), *loss.parameters()] if parameter.requires_grad]
    if not learning:
        raise UserError("the model has no parameter left to train. Check training.freeze.")
    if make is torch.optim.AdamW and not arguments.keys() & {"foreach", "differentiable"}:
        arguments = {"fused": True} | arguments
    if "loss" in inspect.signature(make).parameters:
        arguments = {"loss": loss} | arguments
    with wrap_user_errors("making it"):
        optimizer = make(learning if _is_class(make) else model, **arguments)
    if not isinstance(optimizer, Optimizer):
        raise UserError(f"it returns a {type(optimizer).__name__}. Return a torch.optim.Optimizer.")
    covered = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    if others := [parameter for parameter in loss.parameters() if parameter not in covered]:
        optimizer.add_param_group({"params": others})
    return optimizer


def _is_class(candidate: Any) -> bool:
    """Return whether something is a class of optimizer."""
    return isinstance(candidate, type) and issubclass(candidate, Optimizer)


@dataclass(frozen=True)
class LRSchedule:
    """The share of the full learning rate, as a function of the iteration, which counts from 1.

    The run takes the iterations after `start` up to `end`, and warms up over the first `warmup` of them.

    >>> def shares(*settings, **named): return [round(LRSchedule(*settings, **named)(n), 2) for n in range(1, 7)]
    >>> shares("constant", warmup=2)
    [0.5, 1.0, 1.0, 1.0, 1.0, 1.0]
    >>> shares("step", factor=0.1, at=[2, 5]), shares("step", factor=0.5, every=2)
    ([1.0, 1.0, 0.1, 0.1, 0.1, 0.01], [1.0, 1.0, 0.5, 0.5, 0.25, 0.25])
    >>> shares("exponential", factor=0.25, every=2)
    [1.0, 0.5, 0.25, 0.12, 0.06, 0.03]
    >>> shares("cosine", warmup=2, end=6)
    [0.5, 1.0, 0.9, 0.65, 0.35, 0.1]
    """

    kind: str
    warmup: int = 0
    factor: float = 1.0
    every: int | None = None
    at: Sequence[int] | None = None
    start: int = 0
    end: int = 0

    def __call__(self, iteration: int) -> float:
        """Return the share of the full learning rate at that iteration."""
        return min(1, (iteration - self.start) / max(self.warmup, 1)) * self._decay(iteration)

    def _decay(self, iteration: int) -> float:
        if self.kind == "cosine":
            # It would reach 0 just after the last iteration.
            peak = self.start + self.warmup
            return (1 + math.cos(math.pi * max(iteration - peak, 0) / max(self.end + 1 - peak, 1))) / 2
        if self.every:
            periods = (iteration - 1) / self.every
            return self.factor ** (periods if self.kind == "exponential" else math.floor(periods))
        return self.factor ** sum(iteration > milestone for milestone in self.at or ())


class OptimizerStep:
    """The update of the weights in each step: loss scaling, gradient clipping, the schedule and the optimizer.

    The schedule scales the learning rate that each group of parameters began with.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, schedule: LRSchedule, scaler: torch.amp.GradScaler, clip: float | None
    ) -> None:
        self.optimizer = optimizer
        self.schedule = schedule
        self.scaler = scaler
        self.clip = clip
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
        """Whether a step whose gradients overflow may be skipped.

        An overflow is routine to a scaler, which skips the step and halves its scale. That ends once the scale is 1.
        """
        return self.scaler.get_scale() > 1

    def norm_of_weights(self) -> Tensor:
        """Return the L2 norm of all parameters that are optimized."""
        return torch.nn.utils.get_total_norm(self.parameters)

    def backward(self, loss: Tensor) -> None:
        """Add the gradients of the loss, scaled for fp16 if need be, to those of the parameters."""
        with wrap_user_errors("the backward pass"):
            self.scaler.scale(loss).backward()

    def unscale_and_clip(self) -> Tensor:
        """Unscale and clip the gradients, and return the norm that they had before clipping."""
        self.scaler.unscale_(self.optimizer)
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
        norm = torch.nn.utils.get_total_norm(dense)
        if self.clip:
            torch.nn.utils.clip_grads_with_norm_(self.parameters, self.clip, norm)
        return norm

    def apply(self, iteration: int, evaluate: Callable[[], float]) -> dict[str, float]:
        """Update the weights at that iteration's learning rate, and return the values for the history.

        An optimizer like L-BFGS calls `evaluate` for the loss and the gradients at other weights.
        """
        for group, rate in zip(self.optimizer.param_groups, self.rates):
            group["lr"] = rate * self.schedule(iteration)
        with wrap_user_errors("the optimizer"):
            if self.needs_closure:
                self.scaler.step(self.optimizer, evaluate)
            else:
                self.scaler.step(self.optimizer)
        self.scaler.update()
        scale = {"loss_scale": self.scaler.get_scale()} if self.scaler.is_enabled() else {}
        return {"learning_rate": self.optimizer.param_groups[0]["lr"]} | scale

    def state_dict(self) -> dict[str, Any]:
        """Return the states of the optimizer, the scaler and the schedule, for a checkpoint."""
        return {
            "optimizer_state_dict": self.optimizer.state_dict(),
            "scaler_state_dict": self.scaler.state_dict(),
            "schedule": asdict(self.schedule),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the optimizer, the scaler and the schedule from a checkpoint."""
        self.optimizer.load_state_dict(state["optimizer_state_dict"])
        self.scaler.load_state_dict(state["scaler_state_dict"])
        self.schedule = LRSchedule(**state["schedule"])


class WeightEMA:
    """A running average of a model's weights and statistics, which does what a decaying learning rate would."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.values = copy_state(model.state_dict())
        self.parameters = dict(model.named_parameters(remove_duplicate=False)).keys()

    @torch.no_grad()
    def update(self, steps: int) -> None:
        """Move the average towards the model's present state, after that many training steps."""
        share = AVERAGING / (steps - 1 + AVERAGING)
        state = self.model.state_dict(keep_vars=True)
        # Each list is updated by a few operators in all, since a GPU is slow to launch one for each tensor.
        weights = []
        statistics = []
        copied = {}
        for name, current in state.items():
            if not (_is_dense(current) and current.is_floating_point() and _alike(self.values.get(name), current)):
                copied[name] = current
            elif name in self.parameters:
                weights.append(name)
            else:
                statistics.append(name)
        for names in _by_type_and_device(state, weights):
            torch._foreach_lerp_([self.values[name] for name in names], [state[name] for name in names], share)
        for names in _by_type_and_device(state, statistics):
            _lerp_where_finite([self.values[name] for name in names], [state[name] for name in names], share)
        self.values |= copy_state(copied)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Give the model the averaged weights during the block, and its own again afterwards.

        Not every model can be copied, but every one can load weights.
        """
        original = copy_state(self.model.state_dict())
        try:
            self.model.load_state_dict(self.values)
            yield
        finally:
            self.model.load_state_dict(original)

    def load(self, values: dict[str, Any]) -> None:
        """Restore the average from a checkpoint. Call this after the model has loaded its own weights."""
        current = self.model.state_dict()
        self.values = {
            name: value.to(current[name].device) if isinstance(value, Tensor) else value
            for name, value in values.items()
        }


@torch.no_grad()
def copy_state(state: dict[str, Any], device: str | None = None) -> dict[str, Any]:
    """Return a deep copy of a state dict, with its tensors on `device` if one is given.

    Tensors of one type that stay on their device are copied by one operator.
    """
    copies = {}
    to_fill = []
    for name, value in state.items():
        if device is None and _is_dense(value):
            copies[name] = torch.empty_like(value)
            to_fill.append(name)
        else:
            copies[name] = value.to(device, copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
    for names in _by_type_and_device(state, to_fill):
        torch._foreach_copy_([copies[name] for name in names], [state[name] for name in names])
    return copies


def _lerp_where_finite(averages: list[Tensor], buffers: list[Tensor], share: float) -> None:
    """Move the averages towards the buffers, and take infinities, as in attention masks, as they are."""
    average = torch.cat([tensor.flatten() for tensor in averages])
    current = torch.cat([tensor.flatten() for tensor in buffers])
    moved = torch.where(current.isfinite(), average.lerp_(current, share), current)
    parts = moved.split([tensor.numel() for tensor in averages])
    torch._foreach_copy_(averages, [part.view_as(tensor) for part, tensor in zip(parts, averages)])


def _by_type_and_device(state: dict[str, Any], names: list[str]) -> Iterable[list[str]]:
    """Split the names of tensors into the lists that one foreach operator can take."""
    lists = defaultdict(list)
    for name in names:
        lists[state[name].dtype, state[name].device].append(name)
    return lists.values()


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized


def _alike(average: Any, current: Tensor) -> bool:
    return isinstance(average, Tensor) and average.shape == current.shape and average.dtype == current.dtype
