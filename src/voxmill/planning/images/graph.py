"""The jobs of a run on images."""

from voxmill.planning.images.loads import ImageEstimates
from voxmill.planning.images.plan import LABELLING, ROLES, ImageRun, PlannedDataset
from voxmill.planning.jobs import JobGraph
from voxmill.planning.resources import ResourceEstimate

# Where a job is of no one dataset.
SPLITS = {"train": ("train",), "tune": ("validation",), "score": ("validation", "test")}


class ImageGraph(JobGraph):
    run: ImageRun

    def results(self) -> list[str]:
        run = self.run
        configured = self.configure()
        fitted_on = self.datasets("train", "validation")
        data = self.prepare(fitted_on) + self.targets(fitted_on, configured)
        # Test labels choose nothing, but a fault in them should show before the training and not after it.
        checked = self.statistics(self.datasets("test"))
        trained, pictures = self.train([configured, *data, *self.centre(self.sums())], checked)

        evaluated, validation = self.datasets("validation", "test", "predict"), self.datasets("validation")
        seen, prediction = run.predicts_from, run.settings.prediction.keyed()
        prediction.pop("export", None)
        made = {name: value for name, value in prediction.items() if name != "segment_block"}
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
        scored = self.derived("score", segmented + truths + checked, [segmented, against])
        exported = [
            self.derived("export", [job], [job, exports], dataset.name)
            for dataset, job in zip(evaluated, segmented)
            if (exports := run.exports(dataset))
        ]
        return [pictures, scored, *exported]

    def datasets(self, *splits: str) -> list[PlannedDataset]:
        return [dataset for _, dataset in sorted(self.run.datasets.items()) if dataset.split in splits]

    def prepare(self, datasets: list[PlannedDataset], *roles: str) -> list[str]:
        jobs = []
        for dataset in datasets:
            for role, found in dataset.items[0].of_kinds(*roles).items():
                needs = self.prepare([dataset], "raw", "labels") if role == "evident" else []
                result = self.paths.prepared(role, found.store_key)
                jobs.append(self.shared("prepare", result, needs, dataset=dataset.name, role=role))
        return jobs

    def statistics(self, datasets: list[PlannedDataset]) -> list[str]:
        jobs = []
        for dataset in datasets:
            others = [self.run.datasets[name] for name in {shared.other_dataset for shared in dataset.shared_parts}]
            needs = self.prepare([dataset], *ROLES) + sorted(self.prepare(others, *LABELLING))
            result = self.paths.statistics(self.run.statistics_key(dataset))
            jobs.append(self.shared("statistics", result, needs, dataset=dataset.name))
        return jobs

    def configure(self) -> str:
        counted = self.statistics(self.datasets("train", "validation"))
        return self.shared("configure", self.paths.configuration(self.run.configuration), counted)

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

    def sums(self) -> list[str]:
        return [
            self.shared("sums", self.paths.sums(d.sums_key()), self.prepare([d], "raw"), dataset=d.name)
            for d in self.datasets("train")
            if self.run.sums
        ]

    def loads(self, stage: str, dataset: str = "", role: str = "", item: int = 0) -> list[ResourceEstimate]:
        datasets = [self.run.datasets[dataset]] if dataset else self.datasets(*SPLITS.get(stage, ()))
        items = [item for own in datasets for item in own.items]
        return (
            ImageEstimates(self.run, items, role).of(stage)
            if items
            else [ResourceEstimate(1, 2 * ResourceEstimate().mem_mb)]
        )
