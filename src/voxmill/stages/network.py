"""The user's own model, the loss that settings describe, and the names that bind them."""

import inspect
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from voxmill.config.network import FROM_LABELS, LossConfig, ModelConfig
from voxmill.config.training import TrainingConfig
from voxmill.errors import UserError, error_prefix, suggest, wrap_user_errors
from voxmill.models.binding import Binding
from voxmill.models.exported import load_exported
from voxmill.stages.own_code import import_code


def build_user_model(
    settings: ModelConfig, path: str, code: Path, offered: dict[str, Any], device: torch.device
) -> nn.Module:
    """`path` is where it is found, in the folder `code`. It gets those of the `offered` arguments that it needs."""
    if settings.is_saved:
        with error_prefix("model.kind"), wrap_user_errors(f"reading {settings.kind} with torch.export.load"):
            return load_exported(code / path, device)
    with error_prefix("model.kind"):
        make = import_code(path, code)
        with wrap_user_errors(f"calling {settings.kind} with model.args"):
            required = [name for name, p in inspect.signature(make).parameters.items() if p.default is p.empty]
            model = make(**{name: offered[name] for name in required if name in offered} | settings.args)
        if not isinstance(model, nn.Module):
            raise UserError(f"{settings.kind} gives a {type(model).__name__}. It must give a torch.nn.Module.")
    return model


def build_loss(settings: LossConfig, path: str | None, code: Path, of_task: nn.Module, device: torch.device) -> Binding:
    if path is None:
        return Binding("loss", of_task.to(device), settings.inputs)
    with error_prefix("loss.kind"):
        found = import_code(path, code)
        if isinstance(found, type):
            with wrap_user_errors(f"calling {settings.kind} with loss.args"):
                found, constants = found(**settings.args), {}
        else:
            constants = {name: {"constant": value} for name, value in settings.args.items()}
        if not callable(found):
            raise UserError(f"{settings.kind} cannot be called. Name a torch.nn.Module or a function.")
    return Binding("loss", found.to(device) if isinstance(found, nn.Module) else found, constants | settings.inputs)


def check_inputs(binding: Binding, tensors: dict[str, Tensor]) -> None:
    binding.check(tensors)
    for parameter in binding.required:
        if binding.sources[parameter] in FROM_LABELS:
            raise UserError(
                f'model.inputs: "{binding.sources[parameter]}" comes from labels, which a prediction must do without. '
                f"Give the parameter {parameter} a default."
            )


def check_names(training: TrainingConfig, results: dict[str, Tensor], tensors: dict[str, Tensor]) -> None:
    for name in results.keys() & tensors.keys():
        raise UserError(f'model: its output "{name}" has the name of an array. Rename it in model.outputs.')
    for setting in ("snapshot_activations", "snapshot_gradients"):
        for name in getattr(training, setting):
            if name not in results:
                raise UserError(
                    f'training.{setting}: the model gives no "{name}". A layer is named model.NAME, and must be '
                    f"called. {suggest(name, results)}"
                )
