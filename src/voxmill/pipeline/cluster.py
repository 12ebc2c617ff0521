"""What a workflow on several nodes needs of their file system, and of Slurm's plugin for Snakemake."""

import logging
import os
import re
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from voxmill.errors import UserError
from voxmill.files import is_held

# With these options of Lustre and NFS, a lock holds only within the node that took it.
LOCAL_LOCKS = {"localflock", "nolock", "nolocks", "local_lock=flock", "local_lock=all"}
IN_MEMORY = ("tmpfs", "ramfs")
NOT_SHARED = (
    "voxmill's jobs need a file system that all nodes share, for the project, the data and the results. "
    "Remove --shared-fs-usage and --default-storage-provider, and use an executor such as slurm or lsf."
)


def check_file_system(results: Path, held_lock: Path) -> None:
    """Refuse results that other nodes cannot see, or whose locks they would not heed."""
    way_out = "Set `results` to a folder on a file system that all nodes share, and that is mounted with flock."
    mounts = [mount for mount in psutil.disk_partitions(all=True) if results.resolve().is_relative_to(mount.mountpoint)]
    # Of mounts at one place, the last hides the others.
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    if mount and mount.fstype in IN_MEMORY:
        raise UserError(f"{results} is in this node's memory ({mount.fstype}). {way_out}", key="results")
    if mount and (options := LOCAL_LOCKS.intersection(mount.opts.split(","))):
        raise UserError(
            f"{mount.mountpoint} is mounted with {min(options)}, so jobs on different nodes could overwrite "
            f"one another's results. {way_out}",
            key="results",
        )
    if not is_held(held_lock):
        raise UserError(f"locks in {results} keep nobody out. {way_out}", key="results")


def retry_preempted_jobs(plugin: Any) -> None:
    """Make Slurm's plugin take a preempted job for a failed one, unless Slurm has queued it again.

    The plugin waits for any preempted job to come back, and under `PreemptMode=CANCEL` none does.
    """
    query = plugin.query_job_status

    async def query_job_status(*arguments: Any, **named: Any) -> tuple[dict[str, str] | None, float | None]:
        states, seconds = await query(*arguments, **named)
        preempted = {job for job, state in (states or {}).items() if state == "PREEMPTED"}
        if preempted and (queued := queued_jobs()) is not None:
            states |= dict.fromkeys(preempted - queued, "FAILED")
        return states, seconds

    plugin.query_job_status = query_job_status


# What a scheduler allows the job that this process is in: its cores and its time.


SUBMITTED = "VOXMILL_SUBMITTED_AT"
"""Set in a cluster job that Snakemake submitted, to when that began."""
CORES_GIVEN = ("SLURM_CPUS_PER_TASK", "LSB_DJOB_NUMPROC")
# The share of a job's time that is left for its last step and checkpoint, and its bounds in seconds.
MARGIN = 0.1
LEAST_MARGIN = 15
MOST_MARGIN = 300
log = logging.getLogger(__name__)


def allowed_threads(wanted: int) -> int:
    given = [int(os.environ[name]) for name in CORES_GIVEN if os.environ.get(name, "").isdecimal()]
    given += [len(os.sched_getaffinity(0))] if hasattr(os, "sched_getaffinity") else []
    return max(min([wanted, *given]), 1)


def parse_duration(duration: str) -> int | None:
    """As squeue prints it.

    >>> parse_duration("1-02:03:04"), parse_duration("0:59"), parse_duration("UNLIMITED")
    (93784, 59, None)
    """
    if not (found := re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", duration)):
        return None
    return sum(int(part) * unit for part, unit in zip(found.groups("0"), (86400, 3600, 60, 1)))


@dataclass(frozen=True)
class Deadline:
    """When to stop, ahead of the time limit: a scheduler's warning may never reach a script under Snakemake."""

    time: float

    @staticmethod
    def find(minutes_asked: float | None) -> "Deadline | None":
        """Slurm knows best. Elsewhere, it is what the job asked for."""
        left: float | None = None
        if job := os.environ.get("SLURM_JOB_ID"):
            said = _slurm("squeue", "--noheader", "--format=%L", f"--jobs={job}")
            if said is not None and (left := parse_duration(said.strip())) is None:
                return None
        if left is None and minutes_asked and SUBMITTED in os.environ:
            left = float(os.environ[SUBMITTED]) + 60 * minutes_asked - time.time()
        return (
            None if left is None else Deadline(time.time() + left - min(max(MARGIN * left, LEAST_MARGIN), MOST_MARGIN))
        )

    @property
    def has_passed(self) -> bool:
        return time.time() >= self.time


def requeue() -> bool:
    """Ask Slurm to run this job again, which costs none of Snakemake's retries. Never for the user's own allocation."""
    job = os.environ.get("SLURM_JOB_ID")
    return bool(job and SUBMITTED in os.environ and _slurm("scontrol", "requeue", job) is not None)


def queued_jobs() -> set[str] | None:
    """Return the ids of this user's jobs that wait or run, or `None` if Slurm does not answer."""
    said = _slurm("squeue", "--noheader", "--all", "--array", "--format=%i", f"--user={os.getuid()}")
    return None if said is None else set(said.split())


def _slurm(*command: str) -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
    log.debug("%s failed.", " ".join(command))
    return None
