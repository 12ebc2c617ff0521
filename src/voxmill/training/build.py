"""From a run's settings to a trainer that is ready for its first step."""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from voxmill.config.model import FROM_LABELS, LossConfig, ModelConfig
from voxmill.config.training import TrainingConfig
from voxmill.errors import UserError, error_prefix, suggest, wrap_user_errors
from voxmill.models.binding import Binding, BoundModel, evaluating
from voxmill.models.exported import load_exported
from voxmill.models.receptive_field import Scale
from voxmill.models.sanity_checks import check_train_mode
from voxmill.pipeline.context import JobContext
from voxmill.pipeline.user_code import import_code
from voxmill.sampling.batch import Batch, BatchSource
from voxmill.training.devices import autocast_dtype, to_device
from voxmill.training.distributed import ProcessGroup
from voxmill.training.objective import MicroBatch, Objective
from voxmill.training.optimization import LRSchedule, OptimizerStep, build_optimizer, named_optimizer
from voxmill.training.snapshots import SnapshotWriter
from voxmill.training.trainer import Trainer, seed_generators
from voxmill.training.transfer import format_names, freeze, load_matching_weights, read_weights
from voxmill.training.validation import ValidationLoss

log = logging.getLogger(__name__)


class TrainingSetup(Protocol):
    """What a kind of data brings to training. Its methods are called in this order."""

    unit: str
    """What timing counts."""
    network: BoundModel
    loss: nn.Module
    activate: Callable[[Tensor], Tensor]
    scales: Mapping[str, Scale]
    """The voxel lengths of those results that are images. Where `output` has none, it is no image."""

    def workers(self, wanted: int) -> int:
        return wanted

    def open(self, positions: range, readers: int) -> BatchSource:
        """Those samples of each batch, for that many processes to draw. It tries the network on some."""

    def cautions(self, loss: Binding, tensors: Mapping[str, Tensor]) -> Iterator[str]: ...

    def take_pretrained(self) -> str | None:
        """Returns the part of the model that has weights now."""

    def held_back(self) -> list[Batch]: ...

    def size(self, batch: Batch) -> int: ...

    def for_prediction(self) -> dict[str, Any]:
        """What `model.pt` needs besides weights and settings."""


@dataclass(frozen=True)
class TrainingComponents:
    trainer: Trainer
    source: BatchSource
    workers: int
    validation: ValidationLoss
    snapshots: SnapshotWriter
    setup: TrainingSetup
    sample_size: int
    cautions: list[str]


def build_components(
    context: JobContext, device: torch.device, group: ProcessGroup, resumed: bool
) -> TrainingComponents:
    """A run that is `resumed` is about to load its own checkpoint, and so takes no other weights."""
    settings = context.settings
    training = context.settings.training
    seed_generators(device, training.seed)
    torch.manual_seed(training.seed)
    setup: TrainingSetup = context.part("setup")(context, device)
    network = setup.network
    loss = build_loss(settings.loss, context.run.code.imports.get("loss"), context.folder.code, setup.loss, device)
    with error_prefix(key="loss.inputs"):
        network.watch(loss.names)
    for setting in ("snapshot_activations", "snapshot_gradients"):
        with error_prefix(key=f"training.{setting}"):
            network.watch(getattr(training, setting))

    spare_threads = 0 if device.type == "cpu" else context.threads - 1
    workers = setup.workers(spare_threads if training.workers is None else training.workers)
    source = setup.open(group.part_of(training.batch), max(workers, 1))
    first = source[1].split(training.accumulate)[0]
    scale = setup.scales.get("output", ())
    objective = Objective(network, loss, setup.activate, scale, device, autocast_dtype(training.precision, device))
    with evaluating(objective):
        objective(MicroBatch(first))
    doubts = [*setup.cautions(loss, to_device(first.arrays, device)), *check_train_mode(network.model)]

    pretrained = None if resumed else setup.take_pretrained()
    with error_prefix(key="training.freeze"):
        freeze(network.model, training.freeze or ())
    start = _take_initial_weights(context, objective, pretrained) if training.init_from and not resumed else 0
    schedule = LRSchedule(
        **training.schedule.model_dump(), warmup=training.warmup, start=start, end=training.iterations
    )
    scaler = torch.amp.GradScaler(device.type, enabled=training.precision == "fp16")
    with error_prefix(key="training.optimizer"):
        optimizer_step = OptimizerStep(_build_optimizer(context, objective), schedule, scaler, training.clip)
    trainer = Trainer(objective, optimizer_step, group, training.seed, training.accumulate)

    held_back = setup.held_back() if group.rank == 0 else []
    validation = ValidationLoss(trainer, held_back, training.validate_every, training.patience)
    watched = training.snapshot_activations, training.snapshot_gradients
    on_grid = {**setup.scales, "output": (1,) * len(scale)}
    snapshots = SnapshotWriter(context.folder.snapshots, setup.activate, training.snapshot_every, *watched, on_grid)
    sample_size = setup.size(first) // len(first.places)
    return TrainingComponents(trainer, source, workers, validation, snapshots, setup, sample_size, doubts)


def _build_optimizer(context: JobContext, objective: Objective) -> torch.optim.Optimizer:
    settings = context.settings.training.optimizer
    path = context.run.code.imports.get("optimizer")
    make = import_code(path, context.folder.code) if path else named_optimizer(settings.kind)
    takes_rate = any(p.name == "lr" or p.kind is p.VAR_KEYWORD for p in inspect.signature(make).parameters.values())
    # A rate that the config asks for is passed in any case, so that it fails rather than goes unused.
    is_asked_for = "lr" in context.run.settings.training.optimizer.keyed()
    offered: dict[str, Any] = {"lr": settings.lr} if takes_rate or is_asked_for else {}
    offered |= {} if settings.weight_decay is None else {"weight_decay": settings.weight_decay}
    return build_optimizer(make, objective.model, objective.loss, offered | settings.args)


def _take_initial_weights(context: JobContext, objective: Objective, pretrained: str | None) -> int:
    """Returns the iteration to count on from."""
    training = context.settings.training
    initial = context.run.initial
    assert training.init_from and initial
    with error_prefix(key="training.init_from"):
        of_model, of_loss, iteration = read_weights(initial.checked_file())
        taken, left_out = load_matching_weights(objective.model, of_model)
        if not taken:
            raise UserError(f"no weights in {initial.file} fit the model. They are {'; '.join(left_out)}.")
        log.info(
            "took %d of the model's %d tensors from %s", len(taken), len(objective.model.state_dict()), initial.file
        )
        for cause in left_out:
            log.warning("not loaded, since %s", cause)
        frozen = [name for name, parameter in objective.model.named_parameters() if not parameter.requires_grad]
        taken |= {name for name in frozen if pretrained and name.startswith(f"{pretrained}.")}
        if training.freeze and (untaught := [name for name in frozen if name not in taken]):
            raise UserError(
                f"{format_names(untaught)} would be frozen without weights. Check the model, or training.freeze."
            )
        for cause in load_matching_weights(objective.loss, of_loss)[1]:
            log.warning("not loaded into the loss, since %s", cause)
        if not training.init_from.keep_count:
            return 0
        if iteration is None:
            raise UserError(f"{initial.file} does not say which iteration it is from. Remove `keep_count`.")
        if iteration >= context.until:
            raise UserError(
                f"with `keep_count` the run starts at {iteration}. Give more training.iterations than that."
            )
        return iteration


# The user's own model, the loss that settings describe, and the names that bind them.


def build_user_model(
    settings: ModelConfig, path: str, code: Path, offered: dict[str, Any], device: torch.device
) -> nn.Module:
    """`path` is where it is found, in the folder `code`. It gets those of the `offered` arguments that it needs."""
    if settings.is_saved:
        with error_prefix(key="model.kind"), wrap_user_errors(f"reading {settings.kind} with torch.export.load"):
            return load_exported(code / path, device)
    with error_prefix(key="model.kind"):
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
    with error_prefix(key="loss.kind"):
        found = import_code(path, code)
        if isinstance(found, type):
            with wrap_user_errors(f"calling {settings.kind} with loss.args"):
                found = found(**settings.args)
                constants = {}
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
                f'"{binding.sources[parameter]}" comes from labels, which a prediction must do without. '
                f"Give the parameter {parameter} a default.",
                key="model.inputs",
            )


def check_names(training: TrainingConfig, results: dict[str, Tensor], tensors: dict[str, Tensor]) -> None:
    for name in results.keys() & tensors.keys():
        raise UserError(f'its output "{name}" has the name of an array. Rename it in model.outputs.', key="model")
    for setting in ("snapshot_activations", "snapshot_gradients"):
        for name in getattr(training, setting):
            if name not in results:
                raise UserError(
                    f'the model gives no "{name}". A layer is named model.NAME, and must be '
                    f"called. {suggest(name, results)}",
                    key=f"training.{setting}",
                )
