"""The graph: each job, what it needs, and the key of what it makes."""

from pathlib import Path
from typing import Any

from voxmill.planning.keys import key
from voxmill.planning.paths import Paths
from voxmill.planning.plan import LABELLING, ROLES, Job, PlannedDataset, PlannedRun
from voxmill.planning.resources import estimate


def plan_jobs(runs: dict[str, PlannedRun], paths: Paths, notes: list[str]) -> dict[str, Job]:
    jobs: dict[str, Job] = {}
    results = [job for run in runs.values() for job in _RunGraph(run, paths, jobs).results()]
    swept = [run.swept for run in runs.values()]
    report = Job("report", key("report", results, swept, notes), results, *estimate("report"))
    return jobs | {report.id: report}


class _RunGraph:
    """Adds one run's jobs to those of the experiment. Each method returns the ids of its jobs."""

    def __init__(self, run: PlannedRun, paths: Paths, jobs: dict[str, Job]) -> None:
        self.run, self.paths, self.jobs = run, paths, jobs

    def results(self) -> list[str]:
        run = self.run
        configured = self.configure()
        fitted_on = self.datasets("train", "validation")
        data = self.prepare(fitted_on) + self.targets(fitted_on, configured)
        self.derived("preview", [configured, *data], [run.key])
        trained = self.derived("train", [configured, *data], [run.key, run.until])
        pictures = self.derived("snapshots", [trained], [trained])

        evaluated, validation = self.datasets("validation", "test", "predict"), self.datasets("validation")
        seen, prediction = run.predicts_from, run.settings.prediction.keyed()
        made = {name: value for name, value in prediction.items() if name != "export"}
        predicted = {
            d.name: self.derived("predict", [trained, *self.prepare([d], *seen)], [trained, d.key(*seen), made], d.name)
            for d in evaluated
        }
        tuned_on = [predicted[dataset.name] for dataset in validation]
        decoder = run.settings.task.model_dump(include=set(run.settings.task.unkeyed()))
        lineages = [dataset.lineages() for dataset in validation]
        tuned = self.derived("tune", tuned_on + self.prepare(validation, *LABELLING), [tuned_on, decoder, lineages])
        segmented = [
            self.derived("segment", [tuned, job], [tuned, job, prediction], name) for name, job in predicted.items()
        ]
        truths = self.prepare(evaluated, *ROLES)
        against = [[dataset.split, dataset.key(), dataset.lineages()] for dataset in evaluated]
        scored = self.derived("score", segmented + truths, [segmented, against])
        return [pictures, scored]

    def datasets(self, *splits: str) -> list[PlannedDataset]:
        return [dataset for _, dataset in sorted(self.run.datasets.items()) if dataset.split in splits]

    def prepare(self, datasets: list[PlannedDataset], *roles: str) -> list[str]:
        return [
            self.shared("prepare", self.paths.prepared(role, found.store_key), [], dataset=d.name, role=role)
            for d in datasets
            for role, found in d.items[0].of_kinds(*roles).items()
        ]

    def configure(self) -> str:
        parts = [
            self.shared(
                "statistics",
                self.paths.statistics(d.statistics_key()),
                self.prepare([d], *ROLES if d.split == "train" else LABELLING),
                dataset=d.name,
            )
            for d in self.datasets("train", "validation")
        ]
        return self.shared("configure", self.paths.configuration(self.run.configuration), parts)

    def targets(self, datasets: list[PlannedDataset], configured: str) -> list[str]:
        return [
            self.shared(
                "targets",
                self.paths.targets(self.run.targets_key(d)),
                [configured, *self.prepare([d], *LABELLING)],
                dataset=d.name,
            )
            for d in datasets
        ]

    def shared(self, stage: str, result: Path, needs: list[str], **subject: Any) -> str:
        """The first run that needs a shared result lends the job its settings."""
        return self.add(stage, result.stem, needs, shared=result, **subject)

    def derived(self, stage: str, needs: list[str], depends_on: list[Any], dataset: str = "") -> str:
        name = Path(self.run.name, dataset, key(stage, depends_on)).as_posix()
        return self.add(stage, name, needs, dataset=dataset)

    def add(self, stage: str, name: str, needs: list[str], **subject: Any) -> str:
        resources = estimate(stage, self.run, subject.get("dataset", ""))
        job = Job(stage, name, list(dict.fromkeys(needs)), *resources, run=self.run.name, **subject)
        return self.jobs.setdefault(job.id, job).id
