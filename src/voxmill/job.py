"""How a job starts: from a rule's script, or by hand with `python -m voxmill.job PLAN JOB [THREADS]`."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from voxmill.cpu_tuning import tune_for_cpu
from voxmill.modalities import load_plan
from voxmill.pipeline import relay
from voxmill.pipeline.cluster import allowed_threads
from voxmill.pipeline.folders import Paths
from voxmill.pipeline.runner import exit_on_error, run_planned_job
from voxmill.pipeline.stage import Stage
from voxmill.pipeline.watchdog import collect_garbage_rarely, ignore_closed_pipes, stop_with_parent

PLAN_VARIABLE = "VOXMILL_PLAN"


def run_snakemake_job(snakemake: Any, *stages: Stage) -> None:
    """Run the job that a rule's script was started for, with the one of those stages that is for its kind of data."""
    collect_garbage_rarely()
    ignore_closed_pipes()
    job_id = Paths.job_of_marker(Path(snakemake.output[0]), snakemake.wildcards.job)
    minutes = snakemake.resources.get("runtime")
    plan_file = Path(os.environ[PLAN_VARIABLE])
    relay.connect(Paths.of_stored_plan(plan_file).relay(job_id))
    run_job(plan_file, job_id, snakemake.threads, minutes, stages)


def run_job(
    plan_file: Path, job_id: str, threads: int = 1, minutes: float | None = None, stages: Sequence[Stage] = ()
) -> None:
    """Run one job of a stored plan, and end the process if it fails.

    Args:
        plan_file: The file that a call of Snakemake has stored its plan in.
        job_id: The id of a job or a bundle in that plan.
        threads: The most threads that it may use.
        minutes: The time that it has asked a cluster for.
        stages: The stages that it may be of. By default, those of the plan's kind of data.
    """
    threads = allowed_threads(threads)
    tune_for_cpu()
    # Zarr would take a thread for each core of the node. It reads this when it is imported.
    os.environ.setdefault("ZARR_THREADING__MAX_WORKERS", str(threads + 1))
    with exit_on_error(f"the log of {job_id}"), stop_with_parent():
        plan = load_plan(plan_file, job_id)
        name = plan.job(job_id).stage
        candidates = stages or plan.modality.stages
        stage = next(stage for stage in candidates if stage.name == name and stage in plan.modality.stages)
        run_planned_job(plan, job_id, stage, threads, minutes)


if __name__ == "__main__":
    collect_garbage_rarely()
    plan_file, job_id, *others = sys.argv[1:]
    if others[:1] == ["--rank-of"]:
        # torchrun starts each process of a train job in this way.
        from voxmill.training.job import run_rank

        run_rank(load_plan(Path(plan_file), job_id), job_id, *others[1:])
    else:
        run_job(Path(plan_file), job_id, threads=int(others[0]) if others else 1)
