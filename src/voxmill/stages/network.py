"""The network and the loss that settings describe."""

import inspect
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from voxmill.config.network import Loss, Model
from voxmill.errors import UserError, about, blaming
from voxmill.models.binding import Binding
from voxmill.models.exported import load_exported
from voxmill.models.levels import Levels
from voxmill.models.network import Network
from voxmill.models.resnet import ResNet
from voxmill.models.unet import UNet
from voxmill.stages.own_code import import_code
from voxmill.tasks import Task
from voxmill.volumes.geometry import Geometry


def build_network(
    settings: Model, path: str | None, code: Path, geometry: Geometry, inputs: int, outputs: int, device: torch.device
) -> Network:
    """`path` is where the user's own model is found, in the folder `code`."""
    if settings.is_resnet:
        assert settings.depth
        shape = geometry.ndim, settings.width, settings.depth, settings.per_section
        model: nn.Module = ResNet(settings.kind, inputs, outputs, *shape)
    elif path is None:
        assert settings.pooling is not None
        levels = Levels.of(geometry.spacing, settings.pooling, settings.per_section)
        model = UNet(inputs, outputs, settings.width, levels)
    elif settings.is_saved:
        with about("model.kind"), blaming(f"reading {settings.kind} with torch.export.load"):
            model = load_exported(code / path, device)
    else:
        with about("model.kind"):
            make = import_code(path, code)
            offered = {"in_channels": inputs, "out_channels": outputs, "ndim": geometry.ndim}
            with blaming(f"calling {settings.kind} with model.args"):
                required = [name for name, p in inspect.signature(make).parameters.items() if p.default is p.empty]
                model = make(**{name: offered[name] for name in required if name in offered} | settings.args)
            if not isinstance(model, nn.Module):
                raise UserError(f"{settings.kind} gives a {type(model).__name__}. It must give a torch.nn.Module.")
    return Network(model.to(device), settings.inputs, settings.outputs, settings.output)


def build_loss(
    settings: Loss, path: str | None, code: Path, task: Task, geometry: Geometry, device: torch.device
) -> Binding:
    if path is None:
        return Binding("loss", task.loss(geometry).to(device), settings.inputs)
    with about("loss.kind"):
        found = import_code(path, code)
        if isinstance(found, type):
            with blaming(f"calling {settings.kind} with loss.args"):
                found, constants = found(**settings.args), {}
        else:
            constants = {name: {"constant": value} for name, value in settings.args.items()}
        if not callable(found):
            raise UserError(f"{settings.kind} cannot be called. Name a torch.nn.Module or a function.")
    return Binding("loss", found.to(device) if isinstance(found, nn.Module) else found, constants | settings.inputs)


def activation(settings: Model, task: Task) -> Callable[[Tensor], Tensor]:
    return (lambda output: output) if settings.activated else task.activate
