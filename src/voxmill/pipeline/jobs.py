"""Jobs: what each needs, and how they are sized. Long ones are split into shards, and short ones are bundled."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from voxmill.config.experiment import Jobs
from voxmill.pipeline.folders import Paths
from voxmill.pipeline.hashing import digest
from voxmill.pipeline.stage import ResourceEstimate, ResourceRequest, Stage

if TYPE_CHECKING:
    from voxmill.pipeline.planned_run import PlannedRun

SCALE_PHASE = "scale-{}"
MERGE_PHASE = "merge-{}"
BUNDLES = "bundles"
# Snakemake would take minutes over a million edges, so past this many a single job stands between two phases.
MOST_EDGES = 1000
# A bundle runs on one core, so it holds only this share of `jobs.minutes` of work.
BUNDLE_SHARE = 1 / 5
# What any member of a bundle takes for its lock, its log and its marker.
MINUTES_PER_MEMBER = 0.002


class JobShard(NamedTuple):
    """One of that many equal parts of a phase's blocks, counted from 1."""

    phase: str
    number: int
    parts: int

    def of(self, blocks: int, interleaved: bool = False) -> range:
        """Return the numbers of this shard's blocks, in a phase of that many."""
        if interleaved:
            return range(self.number - 1, blocks, self.parts)
        return range((self.number - 1) * blocks // self.parts, self.number * blocks // self.parts)


@dataclass(frozen=True)
class Job:
    """One call of a stage. Its name ends with the key of its result, and its marker says that this exists."""

    stage: str
    name: str
    needs: list[str]
    """The ids of the jobs that must be done before it."""
    threads: int = 1
    estimates: list[ResourceEstimate] = field(default_factory=list)
    run: str = ""
    dataset: str = ""
    role: str = ""
    """The array or input of the dataset that it works on, such as `raw`."""
    item: int = 0
    shared: Path | None = None
    """Its result, if that has a path of its own by key, where all runs and experiments find it."""
    gpus: int = 0
    on_request: bool = False
    shard: JobShard | None = None
    """The blocks that a shard does ahead of the job of the same name, which then does all that is left."""
    members: list[str] = field(default_factory=list)
    """The ids of the short jobs that a bundle does one after another. Any other job has none."""
    rung: int = 0
    """In halving, the iteration that it trains to or judges at."""
    keep: int = 0
    """In halving, how many points of the sweep a promotion lets go on."""
    after: str = ""
    """The promotion that says which of its needs count."""
    for_best: bool = False
    """Whether it counts only for the best run or ensemble of a sweep, once a promotion has named one."""
    is_temporary: bool = False
    """Whether its result is deleted once it has been used. What was made of it then stays up to date."""

    @property
    def may_be_gone(self) -> bool:
        """Whether its result is made again only if a job that needs it is pending."""
        return bool(self.shared) or self.is_temporary

    @property
    def resources(self) -> ResourceRequest:
        """The memory and time that it asks a cluster for."""
        return ResourceRequest.of(self.estimates, self.shard.parts if self.shard else 1)

    @property
    def rule(self) -> str:
        """Its stage's name, or `scales` for a shard of a coarser scale: even a prediction's need no GPU."""
        is_scale = self.shard and self.shard.phase.startswith(SCALE_PHASE.format(""))
        return "scales" if is_scale else self.stage

    @property
    def id(self) -> str:
        """The relative path that its marker and its log are named by."""
        if not self.shard:
            return f"{self.rule}/{self.name}"
        return f"{self.rule}/{self.name}/{self.shard.phase}-{self.shard.number}-of-{self.shard.parts}"

    @property
    def label(self) -> str:
        """The word that its messages begin with."""
        return self.stage if self.shared or not self.run else self.run


class JobGraph:
    """Adds one run's jobs to those of the experiment. Each kind of data has a subclass."""

    def __init__(self, run: "PlannedRun", paths: Paths, jobs: dict[str, Job], rungs: Sequence[int] = ()) -> None:
        self.run = run
        self.paths = paths
        self.jobs = jobs
        self.rungs = rungs
        self.pooled: Any = self
        """The graph whose jobs derive the run's settings. For a fold, that is the one of all folds together."""
        self.members: list[Self] = []
        """For an ensemble, the graphs of its members."""

    def add_all(self, stages: Sequence[Stage]) -> list[str]:
        """Add all jobs of the run, and return the ids of those that the report needs."""
        results = self.add_main_jobs()
        for stage in stages:
            if stage.add_jobs:
                added = stage.add_jobs(self)
                if not stage.on_request:
                    results += added
        return results

    def add_main_jobs(self) -> list[str]:
        """Add the jobs from the data to the scores, and return the ids of the last ones."""
        raise NotImplementedError

    def add_training(self, train: Stage, needs: list[str]) -> str:
        """Add the job that trains the run to its end, after one for each rung of halving. Return its id."""
        earlier: list[str] = []
        for rung in self.rungs:
            job_id = self._add(train, f"{self.run.name}/{rung}/{train.key(self.run.key)}", needs + earlier)
            job = self.jobs[job_id]
            share = rung / self.run.settings.training.iterations
            estimates = [estimate._replace(minutes=share * estimate.minutes) for estimate in job.estimates]
            self.jobs[job_id] = replace(job, rung=rung, estimates=estimates)
            earlier = [job_id]
        return self.add_for_run(train, needs + earlier, [self.run.key, self.run.until])

    def add_shared(self, stage: Stage, result: Path, needs: list[str], **subject: Any) -> str:
        """Add the job of a shared result, and return its id. The first run that needs it lends the job its settings.

        `subject` gives the job's `dataset`, `role` or `item`.
        """
        return self._add(stage, result.stem, needs, shared=result, **subject)

    def add_for_run(
        self, stage: Stage, needs: list[str], depends_on: list[Any], dataset: str = "", **fields: Any
    ) -> str:
        """Add a job that writes into the run's folder, and return its id. It is done anew when `depends_on` changes.

        `fields` are further ones of the `Job`.
        """
        name = Path(self.run.name, dataset, stage.key(depends_on)).as_posix()
        if self.members:
            fields["for_best"] = True
        return self._add(stage, name, needs, dataset=dataset, **fields)

    def _add(self, stage: Stage, name: str, needs: list[str], **subject: Any) -> str:
        job = Job(stage.name, name, list(dict.fromkeys(needs)), run=self.run.name, **subject)
        if job.id not in self.jobs:
            training = self.run.settings.training
            devices = stage.count_devices(training)
            self.jobs[job.id] = replace(
                job,
                threads=max(devices * training.threads, 1),
                gpus=devices if training.asks_for_gpu else 0,
                estimates=stage.estimate(self.run, job),
                on_request=stage.on_request,
            )
        return job.id


def shard_jobs(jobs: dict[str, Job], done: Collection[str], settings: Jobs) -> dict[str, Job]:
    """Return the jobs with the long phases of pending ones split into shards, which can go to different nodes."""
    sharded: dict[str, Job] = {}
    for job in jobs.values():
        parts = [job] if job.id in done else _shards_of(job, settings)
        sharded |= {part.id: part for part in parts}
    return sharded


def _shards_of(job: Job, settings: Jobs) -> Iterator[Job]:
    """Yield the shards of each phase, which follow those of the phase before. The job itself comes last."""
    counts = [estimate.count_shards(settings) for estimate in job.estimates]
    sharded_phases = max((number for number, count in enumerate(counts, start=1) if count > 1), default=0)
    if not sharded_phases:
        yield job
        return
    needs = job.needs
    for number, (estimate, count) in enumerate(zip(job.estimates[:sharded_phases], counts)):
        if number and len(needs) * count > MOST_EDGES and min(len(needs), count) > 1:
            # This job finds the earlier phase done, and so only joins the edges.
            earlier = ResourceEstimate(phase=job.estimates[number - 1].phase)
            join = _shard(job, earlier, JobShard(earlier.phase, 1, 1), needs)
            yield join
            needs = [join.id]
        shards = [_shard(job, estimate, JobShard(estimate.phase, part, count), needs) for part in range(1, count + 1)]
        yield from shards
        needs = [shard.id for shard in shards]
    yield replace(job, needs=job.needs + needs, estimates=job.estimates[sharded_phases:])


def _shard(job: Job, estimate: ResourceEstimate, shard: JobShard, needs: list[str]) -> Job:
    part = replace(job, needs=needs, estimates=[estimate], shard=shard)
    return part if part.rule == job.rule else replace(part, threads=1, gpus=0)


def bundle_jobs(jobs: dict[str, Job], pending: Collection[str], settings: Jobs) -> dict[str, Job]:
    """Return bundles of the short jobs among the pending ones, so that the number of jobs follows the work.

    The members of a bundle are of one stage, and of one run unless their results are shared. They lie equally deep in
    the graph, so none needs another, and no cycle can arise. And the same stages of the same runs wait for them, so
    no stage or run waits for work, or is stopped by a failure, that it has no part in.
    """
    waiting: dict[str, set[tuple[str, str]]] = defaultdict(set)
    for job in reversed(jobs.values()):
        for need in job.needs:
            waiting[need].update(waiting[job.id], [(job.stage, "" if job.shared else job.run)])
    depths: dict[str, int] = {}
    alike = defaultdict(list)
    for job in jobs.values():
        depths[job.id] = max((depths[need] + 1 for need in job.needs), default=0)
        if job.id in pending and not job.shard and not job.after:
            alike[job.stage, "" if job.shared else job.run, depths[job.id], frozenset(waiting[job.id])].append(job)
    groups = (group for similar in alike.values() for group in _pack(similar, BUNDLE_SHARE * settings.minutes))
    bundles = [_bundle(group) for group in groups if len(group) > 1]
    return {bundle.id: bundle for bundle in bundles}


def _pack(jobs: list[Job], most_minutes: float) -> Iterator[list[Job]]:
    """Yield groups of jobs that take no more than that long together. Longer jobs are in none."""
    group: list[Job] = []
    group_minutes = 0.0
    for job in jobs:
        minutes = MINUTES_PER_MEMBER + sum(estimate.minutes for estimate in job.estimates)
        if minutes > most_minutes:
            continue
        if group_minutes + minutes > most_minutes:
            yield group
            group = []
            group_minutes = 0
        group.append(job)
        group_minutes += minutes
    yield group


def _bundle(members: list[Job]) -> Job:
    first = members[0]
    ids = [member.id for member in members]
    return Job(
        first.stage,
        f"{BUNDLES}/{digest(ids)}",
        needs=list(dict.fromkeys(need for member in members for need in member.needs)),
        threads=first.threads,
        estimates=[estimate for member in members for estimate in member.estimates],
        gpus=first.gpus,
        members=ids,
    )
