"""What a scheduler allows the job that this process is in: its cores and its time."""

import logging
import os
import re
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass

SUBMITTED = "VOXMILL_SUBMITTED_AT"
"""Set in a cluster job that Snakemake submitted, to when that began."""
CORES_GIVEN = ("SLURM_CPUS_PER_TASK", "LSB_DJOB_NUMPROC")
# The share of a job's time that is left for its last step and checkpoint, and its bounds in seconds.
MARGIN, LEAST_MARGIN, MOST_MARGIN = 0.1, 15, 300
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
