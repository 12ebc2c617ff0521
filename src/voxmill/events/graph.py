"""The jobs of a run on events, and what each needs."""

import itertools
from functools import cached_property
from pathlib import Path

from voxmill.events import stages
from voxmill.events.plan import EventRun, PlannedEvents, sums_key
from voxmill.pipeline.context import centre, mean_file
from voxmill.pipeline.jobs import JobGraph


class EventGraph(JobGraph):
    """The jobs of a run on events. Each method or property adds some if they are new, and gives their ids."""

    run: EventRun

    def add_main_jobs(self) -> list[str]:
        """Add the jobs from the data to the scores, and return those that draw the snapshots and that score."""
        return [self.add_for_run(stages.snapshots, [self.trained], [self.trained]), self.scored]

    def prepare(self, *datasets: PlannedEvents) -> list[str]:
        """Add a job for each of those datasets that is generated. The others need none."""
        toys = [dataset for dataset in datasets if dataset.toy]
        return [self.add_shared(stages.prepare, Path(toy.items[0].name), [], dataset=toy.name) for toy in toys]

    def targets(self, *splits: str) -> list[str]:
        """Add a job that stores the truths of each dataset of those splits."""
        jobs = []
        for dataset in self.run.of_splits(*splits):
            result = self.paths.targets(dataset.targets_key(self.run.settings.task))
            jobs.append(self.add_shared(stages.targets, result, self.prepare(dataset), dataset=dataset.name))
        return jobs

    def mean_image(self) -> str:
        """Add the jobs that make each input's mean image over the training events, and return the last."""
        sums = []
        for dataset in self.run.of_splits("train"):
            needs = self.prepare(dataset)
            for (number, item), name in itertools.product(enumerate(dataset.items), self.run.sums):
                result = self.paths.sums(sums_key(item, name, self.run.readings[name]))
                sums.append(self.add_shared(stages.sums, result, needs, dataset=dataset.name, role=name, item=number))
        return self.add_shared(centre, mean_file(self.run, self.paths), sums)

    @cached_property
    def trained(self) -> str:
        """The job that trains the run to its end."""
        configuration = self.paths.configuration(self.run.configuration)
        needs = [self.add_shared(stages.configure, configuration, self.targets("train"))]
        # A fault in the test data's truths should show before training, too.
        needs += self.targets("train", "validation", "test")
        needs += self.prepare(*self.run.of_splits("train", "validation"))
        if self.run.sums:
            needs.append(self.mean_image())
        self.add_for_run(stages.preview, needs, [self.run.key])
        return self.add_training(stages.train, needs)

    @cached_property
    def predicted(self) -> dict[str, str]:
        """By dataset, the job that predicts it."""
        jobs = {}
        for dataset in self.run.of_splits("validation", "test", "predict"):
            needs = [self.trained, *self.prepare(dataset)]
            jobs[dataset.name] = self.add_for_run(stages.predict, needs, [self.trained, dataset.key()], dataset.name)
        return jobs

    @cached_property
    def tuned(self) -> str:
        """The job that calibrates the uncertainties."""
        task = self.run.settings.task
        predicted = [self.predicted[dataset.name] for dataset in self.run.of_splits("validation")]
        depends_on = [predicted, task.calibrate, task.ranking, task.ids]
        return self.add_for_run(stages.tune, predicted + self.targets("validation"), depends_on)

    @cached_property
    def tabulated(self) -> dict[str, str]:
        """By dataset, the job that writes its table."""
        jobs = {}
        for name, predicted in self.predicted.items():
            dataset = self.run.datasets[name]
            files = [item.name for item in dataset.items]
            depends_on = [self.tuned, predicted, files, self.run.settings.prediction.keyed()]
            needs = [self.tuned, predicted, *self.prepare(dataset)]
            jobs[name] = self.add_for_run(stages.tabulate, needs, depends_on, name)
        return jobs

    @cached_property
    def scored(self) -> str:
        """The job that scores the run."""
        datasets = self.run.of_splits("validation", "test", "predict")
        tables = list(self.tabulated.values())
        needs = tables + self.targets("validation", "test") + self.prepare(*datasets)
        depends_on = [tables, [dataset.split for dataset in datasets], self.run.settings.task.against]
        return self.add_for_run(stages.score, needs, depends_on)
