"""What a workflow on several nodes needs of their file system, and of Slurm's plugin for Snakemake."""

from pathlib import Path
from typing import Any

import psutil

from voxmill.allowance import queued_jobs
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
        raise UserError(f"results: {results} is in this node's memory ({mount.fstype}). {way_out}")
    if mount and (options := LOCAL_LOCKS.intersection(mount.opts.split(","))):
        raise UserError(
            f"results: {mount.mountpoint} is mounted with {min(options)}, so jobs on different nodes could overwrite "
            f"one another's results. {way_out}"
        )
    if not is_held(held_lock):
        raise UserError(f"results: locks in {results} keep nobody out. {way_out}")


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
