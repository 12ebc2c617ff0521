"""The jobs of a run on events."""

import math
from pathlib import Path

from voxmill.planning.events.plan import EventRun, PlannedEvents, sums_key
from voxmill.planning.jobs import JobGraph
from voxmill.planning.resources import BASE_MB, TORCH_MB, VALUES_PER_MINUTE, ResourceEstimate, estimate_training

BYTES_PER_ROW, ROWS_PER_MINUTE, BYTES_PER_MINUTE = 400, 2e6, 5e9


class EventGraph(JobGraph):
    run: EventRun

    def results(self) -> list[str]:
        run, task = self.run, self.run.settings.task
        trained_on, evaluated = run.of_splits("train"), run.of_splits("validation", "test", "predict")
        configured = self.shared("configure", self.paths.configuration(run.configuration), self.targets("train"))
        # A fault in the test data's truths should show before training, too.
        data = self.targets("train", "validation", "test") + self.prepare(*run.of_splits("train", "validation"))
        trained, pictures = self.train([configured, *data, *self.centre(self.sums(trained_on))])

        predicted = {
            d.name: self.derived("predict", [trained, *self.prepare(d)], [trained, d.key()], d.name) for d in evaluated
        }
        tuned_on = [predicted[dataset.name] for dataset in run.of_splits("validation")]
        tuned = self.derived(
            "tune", tuned_on + self.targets("validation"), [tuned_on, task.calibrate, task.ranking, task.ids]
        )
        tables = [
            self.derived(
                "tabulate",
                [tuned, predicted[d.name], *self.prepare(d)],
                [tuned, predicted[d.name], [item.name for item in d.items], run.settings.prediction.keyed()],
                d.name,
            )
            for d in evaluated
        ]
        truths = self.targets("validation", "test") + self.prepare(*evaluated)
        return [pictures, self.derived("score", tables + truths, [tables, [d.split for d in evaluated], task.against])]

    def loads(self, stage: str, dataset: str = "", role: str = "", item: int = 0) -> list[ResourceEstimate]:
        run, training = self.run, self.run.settings.training
        values = sum(math.prod(reading.shape) for reading in run.readings.values())
        if stage == "sums":
            summed = run.datasets[dataset].items[item]
            return [
                ResourceEstimate(summed.rows * summed.row_bytes / BYTES_PER_MINUTE, BASE_MB + 2 * training.centring_mib)
            ]
        rows = sum(own.rows for own in run.datasets.values() if own.name == dataset or not dataset)
        if stage == "train":
            return [estimate_training(training, values, rows * (4 * values + BYTES_PER_ROW))]
        if stage == "predict":
            return [
                ResourceEstimate(
                    rows * values / VALUES_PER_MINUTE, estimate_training(training, values, 0).mem_mb + BASE_MB
                )
            ]
        return [ResourceEstimate(rows / ROWS_PER_MINUTE, TORCH_MB + rows * BYTES_PER_ROW // 2**20)]

    def prepare(self, *datasets: PlannedEvents) -> list[str]:
        """Only generated events need it."""
        return [self.shared("prepare", Path(d.items[0].name), [], dataset=d.name) for d in datasets if d.toy]

    def targets(self, *splits: str) -> list[str]:
        task = self.run.settings.task
        return [
            self.shared("targets", self.paths.targets(d.targets_key(task)), self.prepare(d), dataset=d.name)
            for d in self.run.of_splits(*splits)
        ]

    def sums(self, datasets: list[PlannedEvents]) -> list[str]:
        return [
            self.shared(
                "sums",
                self.paths.sums(sums_key(item, name, self.run.readings[name])),
                self.prepare(d),
                dataset=d.name,
                role=name,
                item=number,
            )
            for d in datasets
            for number, item in enumerate(d.items)
            for name in self.run.sums
        ]
