"""The jobs of a run on images."""

from voxmill.planning.images.derivation import THICK_SIDE
from voxmill.planning.images.limits import decoded_at_once
from voxmill.planning.images.plan import LABELLING, ROLES, ImageRun, PlannedDataset
from voxmill.planning.jobs import Graph
from voxmill.planning.resources import Resources

DECODING_BYTES_PER_VOXEL = 600
DECODED_VOXELS_PER_MINUTE = 1_000_000


class ImageGraph(Graph):
    run: ImageRun

    def results(self) -> list[str]:
        run = self.run
        configured = self.configure()
        fitted_on = self.datasets("train", "validation")
        data = self.prepare(fitted_on) + self.targets(fitted_on, configured)
        trained, pictures = self.train([configured, *data, *self.centre(self.sums())])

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

    def sums(self) -> list[str]:
        return [
            self.shared("sums", self.paths.sums(d.sums_key()), self.prepare([d], "raw"), dataset=d.name)
            for d in self.datasets("train")
            if self.run.sums
        ]

    def resources(self, stage: str, dataset: str) -> Resources:
        if stage != "segment":
            return super().resources(stage, dataset)
        run = self.run
        regions = [item.region for item in run.datasets[dataset].items]
        patch = run.settings.training.patch or [THICK_SIDE]
        clip = patch[0] if run.settings.task.finds_tracks(run.geometry) else None
        mem_mb = 2_000 + max(decoded_at_once(r.shape, clip) for r in regions) * DECODING_BYTES_PER_VOXEL // 2**20
        return Resources(1, mem_mb, 30 + sum(region.size for region in regions) // DECODED_VOXELS_PER_MINUTE)
