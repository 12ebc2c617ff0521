"""Markers: the only outputs that Snakemake knows of, because it deletes outputs when a job starts or fails.

A shared result is done when it lies whole at its path. The other results of a run have fixed paths, so their
marker, which is named by key, says which version lies there; it also lists them.
"""

from collections.abc import Iterable
from pathlib import Path

from voxmill.files import read_json, remove, write_json
from voxmill.pipeline.delivery import Delivery
from voxmill.pipeline.folders import Paths
from voxmill.pipeline.halving import decided_needs
from voxmill.pipeline.jobs import Job
from voxmill.pipeline.plan import Plan


def find_done(jobs: dict[str, Job], paths: Paths) -> list[str]:
    done: dict[str, None] = {}
    for job in jobs.values():
        if job.shared:
            whole = delivery_of(job, paths).is_whole([job.shared])
        elif whole := is_marked(job, paths) and (not job.after or job.after in done):
            # What a run makes anew, all that it derived from that is made anew too.
            whole = all(need in done or jobs[need].shared for need in decided_needs(job, jobs, paths))
        if whole:
            done[job.id] = None
    return list(done)


def find_shares_done(jobs: dict[str, Job], done: set[str], paths: Paths) -> list[str]:
    found: dict[str, None] = {}
    for job in (job for job in jobs.values() if job.share):
        met = (need in done or need in found or (jobs[need].shared and not jobs[need].share) for need in job.needs)
        if is_marked(job, paths) and all(met):
            found[job.id] = None
    return list(found)


def is_marked(job: Job, paths: Paths) -> bool:
    """Tell whether a job has a marker, and the results that it lists are whole."""
    try:
        results = [paths.root / result for result in read_json(paths.marker(job.id))]
    except (FileNotFoundError, ValueError):
        return False
    if job.share:
        return all(result.exists() for result in results)
    return delivery_of(job, paths).is_whole(results)


def delivery_of(job: Job, paths: Paths) -> Delivery:
    if job.shared:
        return Delivery(job.shared.parent, job.shared.name)
    if job.stage == "report":
        return paths.model_delivery
    return paths.run(job.run).delivery(job.stage, job.dataset)


def reconcile(plan: Plan) -> None:
    """Let Snakemake see what the plan found: results that were deleted, or made by another experiment."""
    done = set(plan.done)
    for job in plan.jobs.values():
        marker = plan.paths.marker(job.id)
        if job.id not in done:
            marker.unlink(missing_ok=True)
        elif not job.share:
            for rule in (job.stage, "scales"):
                remove(plan.paths.marker(f"{rule}/{job.name}").with_suffix(""))
            if job.shared and not marker.exists():
                mark(job, plan.paths, [job.shared])


def mark(job: Job, paths: Paths, results: Iterable[Path]) -> None:
    write_json(paths.marker(job.id), [result.relative_to(paths.root).as_posix() for result in results])


def unmark_versions(job: Job, paths: Paths) -> None:
    """Before a job replaces a result: else a setting that is changed back would find its old marker."""
    for marker in paths.marker(job.id).parent.glob("*.json"):
        marker.unlink(missing_ok=True)
