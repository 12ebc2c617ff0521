"""Markers: the only outputs that Snakemake knows of, because it deletes outputs when a job starts or fails.

A shared result is done when it lies whole at its path. The other results of a run have fixed paths. Their marker,
which is named by key, says which version lies there, and lists their files.
"""

from collections.abc import Iterable
from pathlib import Path

from voxmill.files import read_json, remove, write_json
from voxmill.pipeline.delivery import Delivery
from voxmill.pipeline.folders import Paths
from voxmill.pipeline.halving import decided_needs
from voxmill.pipeline.jobs import BUNDLES, Job
from voxmill.pipeline.plan import Plan


def find_done(jobs: dict[str, Job], paths: Paths) -> list[str]:
    """Return the ids of the jobs whose results are there and up to date, in their order."""
    done: dict[str, None] = {}
    for job in jobs.values():
        if job.shared:
            is_done = delivery_of(job, paths).is_whole([job.shared])
        elif is_marked(job, paths) and (not job.after or job.after in done):
            # Once a run makes one result anew, it also makes anew all that it made of that.
            is_done = all(need in done or jobs[need].may_be_gone for need in decided_needs(job, jobs, paths))
        else:
            is_done = False
        if is_done:
            done[job.id] = None
    return list(done)


def find_shards_done(jobs: dict[str, Job], done: set[str], paths: Paths) -> list[str]:
    """Return the ids of the shards that an earlier call finished, and whose blocks are still of use."""
    shards_done: dict[str, None] = {}

    def is_met(need: Job) -> bool:
        return need.id in done or need.id in shards_done or bool(need.shared and not need.shard)

    for job in jobs.values():
        if job.shard and is_marked(job, paths) and all(is_met(jobs[need]) for need in job.needs):
            shards_done[job.id] = None
    return list(shards_done)


def is_marked(job: Job, paths: Paths) -> bool:
    """Tell whether a job has a marker, and the results that it lists are whole."""
    try:
        results = [paths.root / result for result in read_json(paths.marker(job.id))]
    except (FileNotFoundError, ValueError):
        return False
    if job.shard:
        return all(result.exists() for result in results)
    return delivery_of(job, paths).is_whole(results)


def delivery_of(job: Job, paths: Paths) -> Delivery:
    """Return the inventory of the files that a job delivers."""
    if job.shared:
        return Delivery(job.shared.parent, job.shared.name)
    if job.stage == "report":
        return paths.model_delivery
    return paths.run(job.run).delivery(job.stage, job.dataset)


def reconcile(plan: Plan) -> None:
    """Let Snakemake see what the plan found: results that were deleted, or made by another experiment."""
    paths = plan.paths
    done = set(plan.done)
    for bundles in paths.state.glob(f"*/{BUNDLES}"):
        remove(bundles)
    for job in plan.jobs.values():
        marker = paths.marker(job.id)
        if job.id not in done:
            marker.unlink(missing_ok=True)
        elif not job.shard:
            # The markers of its shards lie in a folder of its name.
            for rule in (job.stage, "scales"):
                remove(paths.marker(f"{rule}/{job.name}").with_suffix(""))
            if job.shared and not marker.exists():
                mark(job, paths, [job.shared])


def mark(job: Job, paths: Paths, results: Iterable[Path]) -> None:
    """Record that a job is done, and has written those results."""
    write_json(paths.marker(job.id), [result.relative_to(paths.root).as_posix() for result in results])


def unmark_versions(job: Job, paths: Paths) -> None:
    """Remove the markers of all versions of a job's result, before the job replaces that.

    Otherwise a setting that is changed back would find its old marker.
    """
    for marker in paths.marker(job.id).parent.glob("*.json"):
        marker.unlink(missing_ok=True)
