"""An optimizer for the model and the loss, from a class or a factory."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from voxmill.errors import UserError, suggest, wrap_user_errors
from voxmill.training.soap import Soap


def named_optimizer(name: str) -> type[Optimizer]:
    known = {n: found for n, found in vars(torch.optim).items() if _is_class(found) and found is not Optimizer}
    known["SOAP"] = Soap
    try:
        return {n.lower(): found for n, found in known.items()}[name.lower()]
    except KeyError:
        raise UserError(f'there is no optimizer "{name}". {suggest(name, known)}') from None


def build_optimizer(make: Callable, model: nn.Module, loss: nn.Module, arguments: dict[str, Any]) -> Optimizer:
    """A class gets the model's parameters, and a factory the model. The loss's own are added if they are left out."""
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


def _is_class(found: Any) -> bool:
    return isinstance(found, type) and issubclass(found, Optimizer)
