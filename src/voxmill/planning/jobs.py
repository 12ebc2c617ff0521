"""Jobs: what each needs, and the key of what it makes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from voxmill.planning.keys import key
from voxmill.planning.paths import Paths
from voxmill.planning.resources import ResourceEstimate, ResourceRequest
from voxmill.planning.run import PlannedRun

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
        self.run, self.paths, self.jobs, self.rungs = run, paths, jobs, rungs

    def train(self, needs: list[str], checks: Sequence[str] = ()) -> tuple[str, str]:
        """Add the jobs that train and that draw the snapshots. Training also waits for `checks`; a preview does not."""
        self.derived("preview", needs, [self.run.key])
        needs = [*needs, *checks]
        earlier: list[str] = []
        for rung in self.rungs:
            earlier = [self.add("train", f"{self.run.name}/{rung}/{key('train', self.run.key)}", needs + earlier)]
            job, share = self.jobs[earlier[0]], rung / self.run.settings.training.iterations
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
            training, loads = self.run.settings.training, self.loads(stage, **subject)
            devices = {"train": training.devices, "predict": 1}.get(stage, 0)
            threads, subject["gpus"] = max(devices * training.threads, 1), devices * (training.device != "cpu")
            needs = list(dict.fromkeys(needs))
            self.jobs[id_] = Job(stage, name, needs, threads, loads, self.run.name, shared=shared, **subject)
        return id_
