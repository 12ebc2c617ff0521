"""The settings that make a training step on images smaller, for the message when a GPU's memory runs out."""

import math
from dataclasses import dataclass

from voxmill.config.validation import with_derived, with_values
from voxmill.errors import UserError
from voxmill.images.autoconfig import PatchConstraints, derive_model_settings, derive_settings
from voxmill.images.config import ImageExperiment
from voxmill.images.plan import ImageRun
from voxmill.pipeline.out_of_memory import fitting_accumulation, memory_to_aim_for
from voxmill.volumes.box import round_up


def suggest_smaller_step(
    run: ImageRun, settings: ImageExperiment, available_mib: float, activation_bytes: int
) -> dict[str, object]:
    """Return settings under `training` with which a step is expected to fit, or none if there are no such.

    Args:
        run: The run, whose settings are as the config gives them.
        settings: Its settings with the derived ones filled in.
        available_mib: The memory that the GPU has for this process.
        activation_bytes: The size of one activation on that GPU.
    """
    estimator = _StepEstimator(run, activation_bytes)
    aim_mib = memory_to_aim_for(estimator.step_mib(settings), available_mib)
    if not run.settings.training.patch:
        return _smaller_budget(estimator, settings, aim_mib)
    sample_mib = estimator.step_mib(settings) / settings.training.samples_at_once
    if sample_mib <= aim_mib:
        return fitting_accumulation(settings.training, sample_mib, aim_mib)
    return _smaller_patch(estimator.constraints(settings), settings, aim_mib)


@dataclass(frozen=True)
class _StepEstimator:
    run: ImageRun
    activation_bytes: int

    def constraints(self, settings: ImageExperiment) -> PatchConstraints:
        return derive_model_settings(settings, self.run.geometry, (), self.run.channels, self.activation_bytes)[0]

    def step_mib(self, settings: ImageExperiment) -> float:
        training = settings.training
        voxels = training.samples_at_once * math.prod(training.patch or ())
        return voxels * self.constraints(settings).bytes_per_voxel / 2**20


def _smaller_budget(estimator: _StepEstimator, settings: ImageExperiment, aim_mib: float) -> dict[str, object]:
    """Return a round budget whose derived width, patch and batch need no more than that."""
    given = estimator.run.settings
    as_given = {"model.width": given.model.width, "training.batch_size": given.training.batch_size}
    items = [item for _, item in estimator.run.items("train")]
    budget = _round_down(min(aim_mib, settings.training.budget_mib / 2))
    while budget:
        candidate = with_values(settings, as_given | {"training.patch": None, "training.budget_mib": budget})
        try:
            derived = derive_settings(candidate, items)
        except UserError:
            break
        candidate = with_derived(candidate, {name: derivation.value for name, derivation in derived.items()})
        if estimator.step_mib(candidate) <= aim_mib:
            return {"budget_mib": budget}
        budget = _round_down(budget * 0.75)
    return {}


def _smaller_patch(constraints: PatchConstraints, settings: ImageExperiment, aim_mib: float) -> dict[str, object]:
    """Return a patch that fits on its own, with as many passes as the batch then needs. Its longest sides shrink."""
    patch = list(settings.training.patch or ())
    # A lone sample needs more than one voxel at the network's lowest level, for its batch norms.
    least = round_up([step + 1 for step in constraints.step], constraints.step)
    while (sample_mib := math.prod(patch) * constraints.bytes_per_voxel / 2**20) > aim_mib:
        axes = [axis for axis, step in enumerate(constraints.step) if patch[axis] - step >= least[axis]]
        if not axes:
            return {}
        longest = max(axes, key=lambda axis: patch[axis])
        patch[longest] -= constraints.step[longest]
    return {"patch": patch} | fitting_accumulation(settings.training, sample_mib, aim_mib)


def _round_down(mib: float) -> int:
    """Round down to a whole number with at most two significant digits.

    >>> _round_down(2560.5), _round_down(37.5), _round_down(0.7)
    (2500, 37, 0)
    """
    unit = 10 ** max(len(str(int(mib))) - 2, 0)
    return int(mib) // unit * unit
