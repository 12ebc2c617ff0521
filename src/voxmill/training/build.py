"""Building of a trainer from a run's settings: the model, the loss, the optimizer and the batches."""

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
from voxmill.metrics.scorer import Scores
from voxmill.models.binding import Binding, BoundModel, evaluating
from voxmill.models.exported import load_exported
from voxmill.models.receptive_field import Scale
from voxmill.models.sanity_checks import check_train_mode
from voxmill.pipeline.context import JobContext
from voxmill.pipeline.user_code import import_code
from voxmill.sampling.batch import Batch, BatchSource
from voxmill.training.distributed import ProcessGroup
from voxmill.training.expansion import batch_on_device
from voxmill.training.objective import MicroBatch, Objective
from voxmill.training.optimization import LRSchedule, OptimizerStep, build_optimizer, named_optimizer
from voxmill.training.precision import autocast_dtype
from voxmill.training.saved_model import SavedModel
from voxmill.training.snapshots import SnapshotWriter
from voxmill.training.trainer import Trainer, seed_generators
from voxmill.training.transfer import format_names, freeze, load_matching_weights, read_weights
from voxmill.training.validation import ValidationLoss

log = logging.getLogger(__name__)


class TrainingSetup(Protocol):
    """What a kind of data brings to training. Its methods are first called in this order."""

    unit: str
    """The unit that timing counts, such as "voxels"."""
    model: BoundModel
    loss: nn.Module
    """The task's loss, which the config may replace."""
    activate: Callable[[Tensor], Tensor]
    """Turns the model's output into a prediction."""
    scales: Mapping[str, Scale]
    """The voxel lengths of those results that are images. Where `output` has none, it is no image."""

    def workers(self, wanted: int) -> int:
        """Return how many data workers it can use, of at most that many."""
        return wanted

    def open_batches(self, positions: range, readers: int) -> BatchSource:
        """Return those samples of each batch, for that many processes to draw. This tries the model on some."""

    def cautions(self, loss: Binding, tensors: Mapping[str, Tensor]) -> Iterator[str]:
        """Yield a warning for each thing in the model or the loss that is allowed, but rarely meant."""

    def load_pretrained(self) -> str | None:
        """Load `model.pretrained`, and return the name of the part of the model that has weights now."""

    def validation_batches(self) -> list[Batch]:
        """Return the fixed batches that the validation loss is measured on."""

    def size(self, batch: Batch) -> int:
        """Return how many units a batch holds."""

    def model_details(self) -> dict[str, Any]:
        """Return what `model.pt` needs besides weights and settings."""

    def score(self, model: SavedModel) -> Scores:
        """Return the scores of a model that is still being trained, on a bounded part of the validation data."""


@dataclass(frozen=True)
class TrainingComponents:
    """All that a train job builds before its first step."""

    trainer: Trainer
    source: BatchSource
    workers: int
    validation: ValidationLoss
    snapshots: SnapshotWriter
    setup: TrainingSetup
    sample_size: int
    """The number of the setup's units in one sample."""
    cautions: list[str]


def build_components(
    context: JobContext, device: torch.device, group: ProcessGroup, resumed: bool
) -> TrainingComponents:
    """Build a run's trainer. One that is `resumed` is about to load its own checkpoint, and takes no other weights."""
    settings = context.settings
    training = settings.training
    seed_generators(device, training.seed)
    torch.manual_seed(training.seed)
    setup = context.plan.modality.training_setup(context, device)
    loss = build_loss(settings.loss, context.run.code.imports.get("loss"), context.folder.code, setup.loss, device)
    _watch_layers(setup.model, loss, training)

    spare_threads = 0 if device.type == "cpu" else context.threads - 1
    workers = setup.workers(spare_threads if training.workers is None else training.workers)
    source = setup.open_batches(group.part_of(training.batch), max(workers, 1))
    first_batch = source[1].split(training.accumulate)[0]

    scale = setup.scales.get("output", ())
    objective = Objective(setup.model, loss, setup.activate, scale, device, autocast_dtype(training.precision, device))
    with evaluating(objective):
        objective(MicroBatch(first_batch))
    cautions = [*setup.cautions(loss, batch_on_device(first_batch, device)), *check_train_mode(objective.model)]

    pretrained_part = None if resumed else setup.load_pretrained()
    with error_prefix(key="training.freeze"):
        freeze(objective.model, training.freeze or ())
    start = _load_initial_weights(context, objective, pretrained_part) if training.init_from and not resumed else 0
    optimizer_step = _build_optimizer_step(context, objective, start)
    trainer = Trainer(objective, optimizer_step, group, training.seed, training.accumulate)

    validation_batches = setup.validation_batches() if group.rank == 0 else []
    validation = ValidationLoss(trainer, validation_batches, training.validate_every, training.patience)
    snapshots = SnapshotWriter(
        context.folder.snapshots,
        setup.activate,
        training.snapshot_every,
        training.snapshot_activations,
        training.snapshot_gradients,
        # The objective brings the output onto the grid of the data.
        scales={**setup.scales, "output": (1,) * len(scale)},
    )
    sample_size = setup.size(first_batch) // len(first_batch.places)
    return TrainingComponents(trainer, source, workers, validation, snapshots, setup, sample_size, cautions)


def _watch_layers(model: BoundModel, loss: Binding, training: TrainingConfig) -> None:
    """Make the model keep the outputs of the layers that the loss or the snapshots ask for."""
    with error_prefix(key="loss.inputs"):
        model.watch(loss.names)
    with error_prefix(key="training.snapshot_activations"):
        model.watch(training.snapshot_activations)
    with error_prefix(key="training.snapshot_gradients"):
        model.watch(training.snapshot_gradients)


def _build_optimizer_step(context: JobContext, objective: Objective, start: int) -> OptimizerStep:
    training = context.settings.training
    schedule = LRSchedule(
        **training.schedule.model_dump(), warmup=training.warmup, start=start, end=training.iterations
    )
    scaler = torch.amp.GradScaler(objective.device.type, enabled=training.precision == "fp16")
    with error_prefix(key="training.optimizer"):
        return OptimizerStep(_build_optimizer(context, objective), schedule, scaler, training.clip)


def _build_optimizer(context: JobContext, objective: Objective) -> torch.optim.Optimizer:
    settings = context.settings.training.optimizer
    path = context.run.code.imports.get("optimizer")
    make = import_code(path, context.folder.code) if path else named_optimizer(settings.kind)
    parameters = inspect.signature(make).parameters.values()
    takes_rate = any(parameter.name == "lr" or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    arguments: dict[str, Any] = {}
    # A rate that the config asks for is passed in any case, so that it fails rather than goes unused.
    if takes_rate or "lr" in context.run.settings.training.optimizer.keyed():
        arguments["lr"] = settings.lr
    if settings.weight_decay is not None:
        arguments["weight_decay"] = settings.weight_decay
    return build_optimizer(make, objective.model, objective.loss, arguments | settings.args)


def _load_initial_weights(context: JobContext, objective: Objective, pretrained_part: str | None) -> int:
    """Load the weights of `training.init_from`, and return the iteration to count on from."""
    training = context.settings.training
    initial = context.run.initial
    assert training.init_from and initial
    with error_prefix(key="training.init_from"):
        model_weights, loss_weights, iteration = read_weights(initial.checked_file())
        taken, left_out = load_matching_weights(objective.model, model_weights)
        if not taken:
            raise UserError(f"no weights in {initial.file} fit the model. They are {'; '.join(left_out)}.")
        log.info(
            "took %d of the model's %d tensors from %s", len(taken), len(objective.model.state_dict()), initial.file
        )
        for cause in left_out:
            log.warning("not loaded, since %s", cause)
        frozen = [name for name, parameter in objective.model.named_parameters() if not parameter.requires_grad]
        taken |= {name for name in frozen if pretrained_part and name.startswith(f"{pretrained_part}.")}
        if training.freeze and (without_weights := [name for name in frozen if name not in taken]):
            raise UserError(
                f"{format_names(without_weights)} would be frozen without weights. Check the model, or training.freeze."
            )
        for cause in load_matching_weights(objective.loss, loss_weights)[1]:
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


def build_user_model(
    settings: ModelConfig, path: str, code: Path, offered: dict[str, Any], device: torch.device
) -> nn.Module:
    """Build the user's own model, which `path` names within the folder `code`.

    It gets those of the `offered` arguments that it has no default for.
    """
    if settings.is_saved:
        with error_prefix(key="model.kind"), wrap_user_errors(f"reading {settings.kind} with torch.export.load"):
            return load_exported(code / path, device)
    with error_prefix(key="model.kind"):
        make = import_code(path, code)
        with wrap_user_errors(f"calling {settings.kind} with model.args"):
            required = [
                name
                for name, parameter in inspect.signature(make).parameters.items()
                if parameter.default is parameter.empty
            ]
            model = make(**{name: offered[name] for name in required if name in offered} | settings.args)
        if not isinstance(model, nn.Module):
            raise UserError(f"{settings.kind} gives a {type(model).__name__}. It must give a torch.nn.Module.")
    return model


def build_loss(
    settings: LossConfig, path: str | None, code: Path, task_loss: nn.Module, device: torch.device
) -> Binding:
    """Return the loss that the settings name, or else the task's, with its parameters bound to names."""
    if path is None:
        return Binding("loss", task_loss.to(device), settings.inputs)
    with error_prefix(key="loss.kind"):
        loss = import_code(path, code)
        if isinstance(loss, type):
            with wrap_user_errors(f"calling {settings.kind} with loss.args"):
                loss = loss(**settings.args)
                constants = {}
        else:
            constants = {name: {"constant": value} for name, value in settings.args.items()}
        if not callable(loss):
            raise UserError(f"{settings.kind} cannot be called. Name a torch.nn.Module or a function.")
    return Binding("loss", loss.to(device) if isinstance(loss, nn.Module) else loss, constants | settings.inputs)


def check_inputs(binding: Binding, tensors: dict[str, Tensor]) -> None:
    """Refuse a model that needs a tensor which the batch lacks, or one that comes from labels."""
    binding.check(tensors)
    for parameter in binding.required:
        if binding.sources[parameter] in FROM_LABELS:
            raise UserError(
                f'"{binding.sources[parameter]}" comes from labels, which a prediction must do without. '
                f"Give the parameter {parameter} a default.",
                key="model.inputs",
            )


def check_names(training: TrainingConfig, results: dict[str, Tensor], tensors: dict[str, Tensor]) -> None:
    """Refuse results of the model that are named like arrays, and snapshots of results that it does not give."""
    if clashes := results.keys() & tensors.keys():
        raise UserError(f'its output "{min(clashes)}" has the name of an array. Rename it in model.outputs.', "model")
    wanted = {"snapshot_activations": training.snapshot_activations, "snapshot_gradients": training.snapshot_gradients}
    for setting, names in wanted.items():
        for name in names:
            if name not in results:
                raise UserError(
                    f'the model gives no "{name}". A layer is named model.NAME, and must be called. '
                    f"{suggest(name, results)}",
                    key=f"training.{setting}",
                )
