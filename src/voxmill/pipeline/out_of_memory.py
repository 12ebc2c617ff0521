"""How much smaller a training step must become once a GPU's memory has run out, whatever the kind of data."""

from voxmill.config.training import TrainingConfig

# The rest of a GPU's memory is left for weights, cuDNN's workspaces and gaps between tensors.
SHARE_FOR_A_STEP = 0.6


def memory_to_aim_for(step_mib: float, available_mib: float) -> float:
    """Return the MiB that a step should take. It is halved at least, since its estimate may be what was wrong."""
    return min(step_mib / 2, SHARE_FOR_A_STEP * available_mib)


def fitting_accumulation(training: TrainingConfig, sample_mib: float, aim_mib: float) -> dict[str, object]:
    """Return the settings for the same batch in the fewest passes that fit, or none if not even one sample does."""
    samples = training.batch // training.devices
    for passes in range(1, samples + 1):
        if samples % passes == 0 and samples // passes * sample_mib <= aim_mib:
            return {"batch_size": training.batch, "accumulate": passes}
    return {}
