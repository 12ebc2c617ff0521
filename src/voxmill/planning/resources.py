"""What a job asks a cluster for. The figures are generous guesses; `--set-resources` overrides them."""

from typing import NamedTuple

from voxmill.config.training import Training


class Resources(NamedTuple):
    threads: int
    mem_mb: int
    minutes: int


def estimate(stage: str, training: Training | None = None) -> Resources:
    if training and stage == "train":
        return Resources(training.threads * training.devices, 16_000 * training.devices, 24 * 60)
    if training and stage == "predict":
        return Resources(training.threads, 16_000, 4 * 60)
    if training and stage == "sums":
        return Resources(1, 1_000 + 2 * training.centring_mib, 4 * 60)
    if stage in ("prepare", "statistics", "targets", "tune", "tabulate", "score"):
        return Resources(1, 8_000, 4 * 60)
    return Resources(1, 2_000, 30)
