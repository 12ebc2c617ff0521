"""Jobs: what each needs, and the key of what it makes."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from voxmill.config.experiment import Jobs
from voxmill.pipeline.folders import Paths
from voxmill.pipeline.hashing import key
from voxmill.pipeline.planned_run import PlannedRun
from voxmill.pipeline.stage import ResourceEstimate, ResourceRequest

SCALE_PHASE = "scale-{}"


class JobShard(NamedTuple):
    """One of that many equal parts of a step's blocks, counted from 1."""

    step: str
    number: int
    parts: int

    def of(self, blocks: int) -> range:
        return range((self.number - 1) * blocks // self.parts, self.number * blocks // self.parts)


@dataclass(frozen=True)
class Job:
    """One call of a stage. `name` ends with the key of its result, and its marker says that this exists."""

    stage: str
    name: str
    needs: list[str]
    threads: int
    loads: list[ResourceEstimate]
    run: str = ""
    dataset: str = ""
    role: str = ""
    item: int = 0
    shared: Path | None = None
    """Its result, if that has a path of its own by key, where all runs and experiments find it."""
    gpus: int = 0
    share: JobShard | None = None
    """If it works ahead for the job of its name, which does all that is left."""
    rung: int = 0
    """In halving, the iteration that it trains to or judges at."""
    keep: int = 0
    after: str = ""
    """The promotion that says which of its needs count."""

    @property
    def resources(self) -> ResourceRequest:
        return ResourceRequest.of(self.loads, self.share.parts if self.share else 1)

    @property
    def rule(self) -> str:
        """Coarser scales have one of their own, since a prediction's need no GPU."""
        return "scales" if self.share and self.share.step.startswith(SCALE_PHASE.format("")) else self.stage

    @property
    def on_request(self) -> bool:
        """Nothing needs it, so it runs only when its stage is named."""
        return self.stage == "preview"

    @property
    def id(self) -> str:
        return f"{self.rule}/{self.name}" + ("/{}-{}-of-{}".format(*self.share) if self.share else "")

    @property
    def label(self) -> str:
        """What its messages begin with."""
        return self.stage if self.shared or not self.run else self.run


class JobGraph:
    """Adds one run's jobs to those of the experiment. Each method returns the ids of its jobs."""

    def __init__(self, run: PlannedRun, paths: Paths, jobs: dict[str, Job], rungs: Sequence[int] = ()) -> None:
        self.run = run
        self.paths = paths
        self.jobs = jobs
        self.rungs = rungs

    def train(self, needs: list[str], checks: Sequence[str] = ()) -> tuple[str, str]:
        """Add the jobs that train and that draw the snapshots. Training also waits for `checks`; a preview does not."""
        self.derived("preview", needs, [self.run.key])
        needs = [*needs, *checks]
        earlier: list[str] = []
        for rung in self.rungs:
            earlier = [self.add("train", f"{self.run.name}/{rung}/{key('train', self.run.key)}", needs + earlier)]
            job = self.jobs[earlier[0]]
            share = rung / self.run.settings.training.iterations
            loads = [load._replace(minutes=share * load.minutes) for load in job.loads]
            self.jobs[job.id] = replace(job, rung=rung, loads=loads)
        trained = self.derived("train", needs + earlier, [self.run.key, self.run.until])
        return trained, self.derived("snapshots", [trained], [trained])

    def centre(self, sums: list[str]) -> list[str]:
        return [self.shared("centre", self.paths.mean(self.run.mean_key), sums)] if sums else []

    def loads(self, stage: str, dataset: str = "", role: str = "", item: int = 0) -> list[ResourceEstimate]:
        raise NotImplementedError

    def shared(self, stage: str, result: Path, needs: list[str], **subject: Any) -> str:
        """The first run that needs a shared result lends the job its settings."""
        return self.add(stage, result.stem, needs, shared=result, **subject)

    def derived(self, stage: str, needs: list[str], depends_on: list[Any], dataset: str = "") -> str:
        name = Path(self.run.name, dataset, key(stage, depends_on)).as_posix()
        return self.add(stage, name, needs, dataset=dataset)

    def add(self, stage: str, name: str, needs: list[str], shared: Path | None = None, **subject: Any) -> str:
        if (id_ := f"{stage}/{name}") not in self.jobs:
            training = self.run.settings.training
            loads = self.loads(stage, **subject)
            devices = {"train": training.devices, "predict": 1}.get(stage, 0)
            threads = max(devices * training.threads, 1)
            subject["gpus"] = devices * (training.device != "cpu")
            needs = list(dict.fromkeys(needs))
            self.jobs[id_] = Job(stage, name, needs, threads, loads, self.run.name, shared=shared, **subject)
        return id_


# Long jobs, shared out among several that can go to different nodes.


MOST_EDGES = 1000


def shard_jobs(jobs: dict[str, Job], done: Collection[str], settings: Jobs) -> dict[str, Job]:
    return {part.id: part for job in jobs.values() for part in ([job] if job.id in done else _shards_of(job, settings))}


def _shards_of(job: Job, settings: Jobs) -> Iterator[Job]:
    """Each step follows the one before. The job itself comes last, with the steps that need only one."""
    counts = [load.jobs(settings) for load in job.loads]
    needs = job.needs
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
