"""From a run's settings to a trainer that is ready for its first step."""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from voxmill.errors import UserError, error_prefix
from voxmill.models.binding import Binding
from voxmill.models.cautions import check_train_mode
from voxmill.models.footprint import Scale
from voxmill.models.network import BoundModel, evaluating
from voxmill.sampling.batch import Batch, BatchSource
from voxmill.stages.network import build_loss
from voxmill.stages.own_code import import_code
from voxmill.stages.work import JobContext
from voxmill.training.loop import Trainer, seed_generators
from voxmill.training.objective import MicroBatch, Objective
from voxmill.training.optimizers import build_optimizer, named_optimizer
from voxmill.training.precision import autocast_dtype
from voxmill.training.schedules import LRSchedule
from voxmill.training.snapshots import SnapshotWriter
from voxmill.training.team import ProcessGroup
from voxmill.training.transfer import format_names, freeze, load_matching_weights, read_weights
from voxmill.training.transit import to_device
from voxmill.training.updates import OptimizerStep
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
    settings, training = context.settings, context.settings.training
    seed_generators(device, training.seed)
    torch.manual_seed(training.seed)
    setup: TrainingSetup = context.part("setup")(context, device)
    network = setup.network
    loss = build_loss(settings.loss, context.run.code.imports.get("loss"), context.folder.code, setup.loss, device)
    with error_prefix("loss.inputs"):
        network.watch(loss.names)
    for setting in ("snapshot_activations", "snapshot_gradients"):
        with error_prefix(f"training.{setting}"):
            network.watch(getattr(training, setting))

    spare_threads = 0 if device.type == "cpu" else context.threads - 1
    workers = setup.workers(spare_threads if training.workers is None else training.workers)
    source = setup.open(group.part_of(training.batch), max(workers, 1))
    first, scale = source[1].split(training.accumulate)[0], setup.scales.get("output", ())
    objective = Objective(network, loss, setup.activate, scale, device, autocast_dtype(training.precision, device))
    with evaluating(objective):
        objective(MicroBatch(first))
    doubts = [*setup.cautions(loss, to_device(first.arrays, device)), *check_train_mode(network.model)]

    pretrained = None if resumed else setup.take_pretrained()
    with error_prefix("training.freeze"):
        freeze(network.model, training.freeze or ())
    start = _take_initial_weights(context, objective, pretrained) if training.init_from and not resumed else 0
    schedule = LRSchedule(
        **training.schedule.model_dump(), warmup=training.warmup, start=start, end=training.iterations
    )
    scaler = torch.amp.GradScaler(device.type, enabled=training.precision == "fp16")
    with error_prefix("training.optimizer"):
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
    settings, path = context.settings.training.optimizer, context.run.code.imports.get("optimizer")
    make = import_code(path, context.folder.code) if path else named_optimizer(settings.kind)
    takes_rate = any(p.name == "lr" or p.kind is p.VAR_KEYWORD for p in inspect.signature(make).parameters.values())
    # A rate that the config asks for is passed in any case, so that it fails rather than goes unused.
    is_asked_for = "lr" in context.run.settings.training.optimizer.keyed()
    offered: dict[str, Any] = {"lr": settings.lr} if takes_rate or is_asked_for else {}
    offered |= {} if settings.weight_decay is None else {"weight_decay": settings.weight_decay}
    return build_optimizer(make, objective.model, objective.loss, offered | settings.args)


def _take_initial_weights(context: JobContext, objective: Objective, pretrained: str | None) -> int:
    """Returns the iteration to count on from."""
    training, initial = context.settings.training, context.run.initial
    assert training.init_from and initial
    with error_prefix("training.init_from"):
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
