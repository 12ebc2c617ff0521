"""From a run's settings to a trainer that is ready for its first step."""

import inspect
import logging
from dataclasses import dataclass, replace
from typing import Any

import torch

from voxmill.errors import UserError, about
from voxmill.models.cautions import cautions
from voxmill.models.footprint import Footprint
from voxmill.models.network import evaluating
from voxmill.models.resnet import ResNet
from voxmill.sampling.drawing import RandomPatches
from voxmill.stages.network import activation, build_loss, build_network
from voxmill.stages.own_code import import_code
from voxmill.stages.patches import open_patches, validation_batches
from voxmill.stages.trial import try_network
from voxmill.stages.work import Work
from voxmill.training.loop import Trainer, seed_generators
from voxmill.training.objective import PRECISIONS, Objective, Pass, as_tensors
from voxmill.training.optimizers import build_optimizer, torch_optimizer
from voxmill.training.schedules import Schedule
from voxmill.training.snapshots import Snapshots
from voxmill.training.team import Team
from voxmill.training.transfer import freeze, read_weights, some, take_weights, without_wrappers
from voxmill.training.updates import Updates
from voxmill.training.validation import Validation

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assembly:
    trainer: Trainer
    source: RandomPatches
    workers: int
    validation: Validation
    snapshots: Snapshots
    footprint: Footprint
    cautions: list[str]


def assemble(work: Work, device: torch.device, team: Team, resumed: bool) -> Assembly:
    """A run that is `resumed` is about to load its own checkpoint, and so takes no other weights."""
    settings, training, geometry = work.settings, work.settings.training, work.run.geometry
    imports, code, activate = work.run.code.imports, work.folder.code, activation(settings.model, settings.task)
    seed_generators(device, training.seed)
    torch.manual_seed(training.seed)
    channels = len(work.configuration["normalisation"]["mean"]), len(settings.task.channel_names(geometry))
    network = build_network(settings.model, imports.get("model"), code, geometry, *channels, device)
    loss = build_loss(settings.loss, imports.get("loss"), code, settings.task, geometry, device)
    with about("loss.inputs"):
        network.watch(loss.names)
    for setting in ("snapshot_activations", "snapshot_gradients"):
        with about(f"training.{setting}"):
            network.watch(getattr(training, setting))

    workers = (0 if device.type == "cpu" else work.threads - 1) if training.workers is None else training.workers
    source = open_patches(work, team.part_of(training.batch_size), max(workers, 1))
    tensors = as_tensors(source[1].split(training.accumulate)[0], device)
    footprint, scales = try_network(work, network, tensors)
    source = replace(source, patches=replace(source.patches, shape=footprint.covered, margin=footprint.margin))
    objective = Objective(network, loss, activate, footprint.scale, device, PRECISIONS[training.precision])
    with evaluating(objective):
        objective(Pass(source[1].split(training.accumulate)[0]))
    doubts = list(cautions(network, loss, tensors, settings.model.activated))

    if work.run.pretrained and not resumed:
        _take_pretrained(work, network.model)
    with about("training.freeze"):
        freeze(network.model, training.freeze or ())
    start = _take_initial_weights(work, objective) if training.init_from and not resumed else 0
    schedule = Schedule(**training.schedule.model_dump(), warmup=training.warmup, start=start, end=training.iterations)
    scaler = torch.amp.GradScaler(device.type, enabled=training.precision == "fp16")
    with about("training.optimizer"):
        updates = Updates(_build_optimizer(work, objective), schedule, scaler, training.clip)
    trainer = Trainer(objective, updates, team, training.seed, training.accumulate)

    held_back = validation_batches(work, source.patches, footprint) if team.rank == 0 else []
    validation = Validation(trainer, held_back, training.validate_every, training.patience)
    watched = training.snapshot_activations, training.snapshot_gradients
    snapshots = Snapshots(
        work.folder.snapshots, activate, training.snapshot_every, *watched, scales | {"output": (1,) * geometry.ndim}
    )
    return Assembly(trainer, source, workers, validation, snapshots, footprint, doubts)


def _build_optimizer(work: Work, objective: Objective) -> torch.optim.Optimizer:
    settings, path = work.settings.training.optimizer, work.run.code.imports.get("optimizer")
    make = import_code(path, work.folder.code) if path else torch_optimizer(settings.kind)
    takes_rate = any(p.name == "lr" or p.kind is p.VAR_KEYWORD for p in inspect.signature(make).parameters.values())
    # A rate that the config asks for is passed in any case, so that it fails rather than goes unused.
    offered: dict[str, Any] = {"lr": settings.lr} if takes_rate or "lr" in settings.keyed() else {}
    offered |= {} if settings.weight_decay is None else {"weight_decay": settings.weight_decay}
    return build_optimizer(make, objective.model, objective.loss, offered | settings.args)


def _take_pretrained(work: Work, model: torch.nn.Module) -> None:
    weights, given = work.run.pretrained, work.settings.model.pretrained
    assert weights and isinstance(model, ResNet)
    with about("model.pretrained"):
        offered, *_ = read_weights(weights.checked_file())
        with about(given):
            model.encoder.take_pretrained(without_wrappers(offered))
    log.info("the encoder starts from %s", given)


def _take_initial_weights(work: Work, objective: Objective) -> int:
    """Returns the iteration to count on from."""
    training, initial = work.settings.training, work.run.initial
    assert training.init_from and initial
    with about("training.init_from"):
        of_model, of_loss, iteration = read_weights(initial.checked_file())
        taken, left_out = take_weights(objective.model, of_model)
        if not taken:
            raise UserError(f"no weights in {initial.file} fit the model. They are {'; '.join(left_out)}.")
        log.info(
            "took %d of the model's %d tensors from %s", len(taken), len(objective.model.state_dict()), initial.file
        )
        for cause in left_out:
            log.warning("not loaded, since %s", cause)
        frozen = [name for name, parameter in objective.model.named_parameters() if not parameter.requires_grad]
        taken |= {name for name in frozen if work.run.pretrained and name.startswith("encoder.")}
        if training.freeze and (untaught := [name for name in frozen if name not in taken]):
            raise UserError(f"{some(untaught)} would be frozen without weights. Check the model, or training.freeze.")
        for cause in take_weights(objective.loss, of_loss)[1]:
            log.warning("not loaded into the loss, since %s", cause)
        if not training.init_from.keep_count:
            return 0
        if iteration is None:
            raise UserError(f"{initial.file} does not say which iteration it is from. Remove `keep_count`.")
        if iteration >= work.run.until:
            raise UserError(
                f"with `keep_count` the run starts at {iteration}. Give more training.iterations than that."
            )
        return iteration
