"""What jobs will cost in all: their hours of cores and GPUs, and the disk that their results take."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from voxmill.pipeline.jobs import Job

UNITS = {"TB": 1e12, "GB": 1e9, "MB": 1e6}


def describe_cost(jobs: Sequence[Job], results: Path, has_gpus: bool) -> str:
    """Return the estimates of those jobs as a sentence, with the room that is left for the results."""
    core_hours = gpu_hours = disk_bytes = 0.0
    for job in jobs:
        share = 1 / job.shard.parts if job.shard else 1
        hours = share * sum(estimate.minutes for estimate in job.estimates) / 60
        core_hours += hours * job.threads
        gpu_hours += hours * job.gpus
        disk_bytes += share * sum(estimate.disk_bytes for estimate in job.estimates)
    free_bytes = shutil.disk_usage(next(path for path in [results, *results.parents] if path.exists())).free
    gpus = f", {_rough(gpu_hours)} GPU-hours" if gpu_hours and has_gpus else ""
    room = f"and {_in_units(free_bytes)} are free"
    if free_bytes < disk_bytes:
        room = f"but only {_in_units(free_bytes)} are free. Set `results` to a folder with more room"
    return f"Estimate: {_rough(core_hours)} core-hours{gpus} and {_in_units(disk_bytes)} of disk, {room}."


def _in_units(size: float) -> str:
    """Return a number of bytes in words.

    >>> _in_units(5.23e12), _in_units(40_000)
    ('5.2 TB', '0.04 MB')
    """
    unit = next((unit for unit, factor in UNITS.items() if size >= factor), "MB")
    return f"{_rough(size / UNITS[unit])} {unit}"


def _rough(number: float) -> str:
    return f"{float(f'{number:.2g}'):,.10g}"
