"""What a job asks a cluster for. The figures are generous guesses; `--set-resources` overrides them."""

from typing import NamedTuple

from voxmill.planning.derivation import THICK_SIDE
from voxmill.planning.limits import decoded_at_once
from voxmill.planning.plan import PlannedRun

DECODING_BYTES_PER_VOXEL = 600
DECODED_VOXELS_PER_MINUTE = 1_000_000


class Resources(NamedTuple):
    threads: int
    mem_mb: int
    minutes: int


def estimate(stage: str, run: PlannedRun | None = None, dataset: str = "") -> Resources:
    if run and stage == "train":
        training = run.settings.training
        return Resources(training.threads * training.devices, 16_000 * training.devices, 24 * 60)
    if run and stage == "predict":
        return Resources(run.settings.training.threads, 16_000, 4 * 60)
    if run and stage == "segment":
        regions = [item.region for item in run.datasets[dataset].items]
        patch = run.settings.training.patch or [THICK_SIDE]
        clip = patch[0] if run.settings.task.finds_tracks(run.geometry) else None
        mem_mb = 2_000 + max(decoded_at_once(r.shape, clip) for r in regions) * DECODING_BYTES_PER_VOXEL // 2**20
        return Resources(1, mem_mb, 30 + sum(region.size for region in regions) // DECODED_VOXELS_PER_MINUTE)
    if stage in ("prepare", "statistics", "targets", "tune", "score"):
        return Resources(1, 8_000, 4 * 60)
    return Resources(1, 2_000, 30)
