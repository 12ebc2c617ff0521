"""Long jobs, shared out among several that can go to different nodes."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from voxmill.config.schema import Jobs
from voxmill.planning.jobs import Job, JobShard
from voxmill.planning.resources import ResourceEstimate

MOST_EDGES = 1000


def shard_jobs(jobs: dict[str, Job], done: Collection[str], settings: Jobs) -> dict[str, Job]:
    return {part.id: part for job in jobs.values() for part in ([job] if job.id in done else _shards_of(job, settings))}


def _shards_of(job: Job, settings: Jobs) -> Iterator[Job]:
    """Each step follows the one before. The job itself comes last, with the steps that need only one."""
    counts, needs = [load.jobs(settings) for load in job.loads], job.needs
    ahead = max((number for number, count in enumerate(counts, start=1) if count > 1), default=0)
    for number, (load, count) in enumerate(zip(job.loads[:ahead], counts)):
        if number and len(needs) * count > MOST_EDGES and min(len(needs), count) > 1:
            # Snakemake would take minutes over a million edges, so one job stands between. It finds its step done.
            before = ResourceEstimate(step=job.loads[number - 1].step)
            yield (between := _shard(job, before, JobShard(before.step, 1, 1), needs))
            needs = [between.id]
        parts = [_shard(job, load, JobShard(load.step, n, count), needs) for n in range(1, count + 1)]
        yield from parts
        needs = [part.id for part in parts]
    yield replace(job, needs=job.needs + needs, loads=job.loads[ahead:]) if ahead else job


def _shard(job: Job, load: ResourceEstimate, share: JobShard, needs: list[str]) -> Job:
    part = replace(job, needs=needs, loads=[load], share=share)
    return part if part.rule == job.rule else replace(part, threads=1, gpus=0)
