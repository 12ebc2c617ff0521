"""Jobs: what each needs, and the key of what it makes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from voxmill.planning.keys import key
from voxmill.planning.paths import Paths
from voxmill.planning.resources import Resources, estimate
from voxmill.planning.run import PlannedRun


@dataclass(frozen=True)
class Job:
    """One call of a stage. `name` ends with the key of its result, and its marker says that this exists."""

    stage: str
    name: str
    needs: list[str]
    threads: int
    mem_mb: int
    minutes: int
    run: str = ""
    dataset: str = ""
    role: str = ""
    item: int = 0
    shared: Path | None = None
    """Its result, if that has a path of its own by key, where all runs and experiments find it."""

    @property
    def on_request(self) -> bool:
        """Nothing needs it, so it runs only when its stage is named."""
        return self.stage == "preview"

    @property
    def id(self) -> str:
        return f"{self.stage}/{self.name}"

    @property
    def label(self) -> str:
        """What its messages begin with."""
        return self.stage if self.shared or not self.run else self.run


class Graph:
    """Adds one run's jobs to those of the experiment. Each method returns the ids of its jobs."""

    def __init__(self, run: PlannedRun, paths: Paths, jobs: dict[str, Job]) -> None:
        self.run, self.paths, self.jobs = run, paths, jobs

    def train(self, needs: list[str]) -> tuple[str, str]:
        """And draw its snapshots."""
        self.derived("preview", needs, [self.run.key])
        trained = self.derived("train", needs, [self.run.key, self.run.until])
        return trained, self.derived("snapshots", [trained], [trained])

    def centre(self, sums: list[str]) -> list[str]:
        return [self.shared("centre", self.paths.mean(self.run.mean_key), sums)] if sums else []

    def resources(self, stage: str, dataset: str) -> Resources:
        return estimate(stage, self.run.settings.training)

    def shared(self, stage: str, result: Path, needs: list[str], **subject: Any) -> str:
        """The first run that needs a shared result lends the job its settings."""
        return self.add(stage, result.stem, needs, shared=result, **subject)

    def derived(self, stage: str, needs: list[str], depends_on: list[Any], dataset: str = "") -> str:
        name = Path(self.run.name, dataset, key(stage, depends_on)).as_posix()
        return self.add(stage, name, needs, dataset=dataset)

    def add(self, stage: str, name: str, needs: list[str], **subject: Any) -> str:
        resources = self.resources(stage, subject.get("dataset", ""))
        job = Job(stage, name, list(dict.fromkeys(needs)), *resources, run=self.run.name, **subject)
        return self.jobs.setdefault(job.id, job).id
