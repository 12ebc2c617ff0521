"""Running on a cluster: what the file system must offer, what a scheduler allows a job, and calls to Slurm.

A job's allowance is its cores and its time. Slurm's plugin for Snakemake is mended here to retry preempted jobs.
"""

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
SUBMITTED = "VOXMILL_SUBMITTED_AT"
"""The variable that holds when a cluster job was submitted. Only jobs that Snakemake submitted have it."""
# The variables in which Slurm and LSF give a job's number of cores.
CORES_GIVEN = ("SLURM_CPUS_PER_TASK", "LSB_DJOB_NUMPROC")
# The share of a job's time that is left for its last step and checkpoint, and its bounds in seconds.
MARGIN = 0.1
LEAST_MARGIN = 15
MOST_MARGIN = 300
log = logging.getLogger(__name__)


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


def allowed_threads(wanted: int) -> int:
    """Return the number of threads to use: as many as wanted, within what the scheduler and the CPU affinity allow."""
    limits = [int(os.environ[name]) for name in CORES_GIVEN if os.environ.get(name, "").isdecimal()]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    return max(min([wanted, *limits]), 1)


def parse_duration(duration: str) -> int | None:
    """Return the seconds in a duration as squeue prints it, or `None` if the text is no duration.

    >>> parse_duration("1-02:03:04"), parse_duration("0:59"), parse_duration("UNLIMITED")
    (93784, 59, None)
    """
    match = re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", duration)
    if not match:
        return None
    return sum(int(part) * unit for part, unit in zip(match.groups("0"), (86400, 3600, 60, 1)))


@dataclass(frozen=True)
class Deadline:
    """The time at which a job should stop, ahead of its time limit.

    A scheduler's own warning may never reach a script under Snakemake.
    """

    time: float

    @staticmethod
    def find(minutes_asked: float | None) -> "Deadline | None":
        """Return this job's deadline, or `None` if it has no time limit.

        Slurm is asked for the time that is left. Without its answer, the limit is the minutes that the job asked for.
        """
        left: float | None = None
        if job := os.environ.get("SLURM_JOB_ID"):
            answer = _slurm("squeue", "--noheader", "--format=%L", f"--jobs={job}")
            if answer is not None:
                left = parse_duration(answer.strip())
                if left is None:
                    return None
        if left is None and minutes_asked and SUBMITTED in os.environ:
            left = float(os.environ[SUBMITTED]) + 60 * minutes_asked - time.time()
        if left is None:
            return None
        margin = min(max(MARGIN * left, LEAST_MARGIN), MOST_MARGIN)
        return Deadline(time.time() + left - margin)

    @property
    def has_passed(self) -> bool:
        """Whether it is time to stop."""
        return time.time() >= self.time


def requeue() -> bool:
    """Ask Slurm to run this job again, and return whether it agreed.

    That costs none of Snakemake's retries. An allocation of the user's own is never requeued.
    """
    job = os.environ.get("SLURM_JOB_ID")
    return bool(job and SUBMITTED in os.environ and _slurm("scontrol", "requeue", job) is not None)


def queued_jobs() -> set[str] | None:
    """Return the ids of this user's jobs that wait or run, or `None` if Slurm does not answer."""
    answer = _slurm("squeue", "--noheader", "--all", "--array", "--format=%i", f"--user={os.getuid()}")
    return None if answer is None else set(answer.split())


def _slurm(*command: str) -> str | None:
    """Run one of Slurm's commands, and return its output, or `None` if it fails."""
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
    log.debug("%s failed.", " ".join(command))
    return None
