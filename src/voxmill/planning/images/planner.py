"""A point of a sweep on images, as a run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from voxmill.config.dotted import with_derived
from voxmill.config.images.datasets import ImageDataset
from voxmill.config.images.experiment import ImageExperiment
from voxmill.errors import UserError, error_prefix
from voxmill.planning.images import inputs
from voxmill.planning.images.datasets import plan_datasets
from voxmill.planning.images.derivation import derive_settings
from voxmill.planning.images.graph import ImageGraph
from voxmill.planning.images.limits import check_sizes
from voxmill.planning.images.migration import find_former_run
from voxmill.planning.images.plan import LABELLING, ImageRun, PlannedDataset
from voxmill.planning.images.wiring import check_arrays, check_centring, check_exports, check_model_inputs
from voxmill.planning.initial import find_pretrained
from voxmill.planning.keys import VERSIONS, digest, key
from voxmill.planning.run import RunFactory
from voxmill.planning.sweep import SweepPoint
from voxmill.settings import lies_under

CONFIGURE_READS = ("patch", "batch_size", "budget_mib", "normalise", "zero_centre")


class ImagePlanner:
    """It reads each header once, however many runs there are."""

    graph = ImageGraph

    def __init__(self, run_factory: RunFactory) -> None:
        self.run_factory = run_factory
        self.inspected: dict[str, inputs.InspectedDataset] = {}
        self.planned: dict[str, tuple[dict[str, PlannedDataset], list[str]]] = {}

    def plan(self, settings: ImageExperiment, point: SweepPoint) -> tuple[ImageRun, list[str]]:
        """With notes on its datasets."""
        data = settings.model_dump_json(include={"datasets", "voxel_size", "unit"}) + settings.task.kind
        if data not in self.planned:
            self.planned[data] = plan_datasets(settings, self._inspect)
            _check_inputs_stay(self.planned[data][0], self.run_factory.paths.root)
        datasets, notes = self.planned[data]
        return self._run(settings, point, datasets), notes

    def _inspect(self, name: str, dataset: ImageDataset) -> inputs.InspectedDataset:
        if (section := name + dataset.model_dump_json()) not in self.inspected:
            self.inspected[section] = inputs.inspect_dataset(
                name, dataset, self.run_factory.paths.downloads, self.run_factory.hashes
            )
        return self.inspected[section]

    def _run(self, settings: ImageExperiment, point: SweepPoint, datasets: dict[str, PlannedDataset]) -> ImageRun:
        def items(split: str) -> list:
            return [item for dataset in datasets.values() if dataset.split == split for item in dataset.items]

        task, training, geometry = settings.task, settings.training, items("train")[0].geometry
        check_model_inputs(settings, datasets)
        check_centring(settings, datasets)
        for dataset in datasets.values():
            if labels := (first := dataset.items[0]).labels:
                task.check_annotation(dataset.name, first.annotation, labels.options)
        derived = derive_settings(settings, items("train"))
        check_exports(settings, geometry)
        filled = with_derived(settings, {name: found.value for name, found in derived.items()})
        check_sizes(filled, datasets, geometry)
        unkeyed = list(settings.unkeyed())
        auto = {name: VERSIONS["auto on images"] for name in derived if not lies_under(name, unkeyed)}
        data = [sorted(item.key() for item in items(split)) for split in ("train", "validation")]
        trained_on = [dataset for dataset in datasets.values() if dataset.split == "train"]

        also: dict[str, Any] = {}
        if any(dataset.weight for dataset in trained_on):
            also["datasets"] = sorted([dataset.key(), dataset.weight or 1] for dataset in trained_on)
        if settings.stated_directional:
            also["directional"] = settings.stated_directional
        pretrained = None
        if settings.model.pretrained:
            with error_prefix("model.pretrained"):
                pretrained = find_pretrained(settings.model.pretrained, self.run_factory.hashes)
            also["pretrained"] = pretrained.identity

        def stored_key(as_keyed: ImageExperiment, versions: Mapping[str, int]) -> str | None:
            run_key = self.run_factory.key(point._replace(settings=as_keyed), also, versions, task.version, *data)
            return run_key if self.run_factory.has_folder(run_key) else None

        if former := find_former_run(settings, auto, stored_key):
            point, run_key, auto = point._replace(settings=former.settings), former.key, former.auto
        else:
            check_arrays(settings, items("train")[0])
            run_key = self.run_factory.key(point, also, auto, task.version, *data)

        of_task: dict[str, Any] = {name: version for name, version in auto.items() if name.startswith("task.")}
        # Lengths that are derived follow the training labels, and so do the targets of all datasets.
        if filled.task.target_settings() != task.target_settings():
            of_task["labels"] = sorted(item.key(*LABELLING) for item in items("train"))
        targets = digest(task.target_settings(), task.version, of_task)
        fixed = {name: value for name, value in training.keyed().items() if name in CONFIGURE_READS}
        fixed |= {"stride": stride} if (stride := max(training.augment.frame_stride)) > 1 else {}
        channels = len(filled.task.channel_names(geometry))
        fixed |= {"channels": channels, "reading": task.label_reading(geometry), "statistics": VERSIONS["statistics"]}
        fixed |= {"optimizer": training.optimizer.kind, "from weights": bool(training.init_from or pretrained)}
        fixed |= {"directional": settings.stated_directional, "mirror": training.augment.mirror}
        return ImageRun(
            **self.run_factory.fields(point, run_key),
            configuration=key("configure", *data, targets, settings.model.keyed(), fixed, auto),
            sums={"raw": sorted(d.sums_key() for d in trained_on)} if training.zero_centre else {},
            datasets=datasets,
            is_former=bool(former),
            targets=targets,
            pretrained=pretrained,
            channels=channels,
            decoded_at_once=filled.task.decoded_at_once(),
            merged_per_mb=joining.voxels_per_mb if (joining := filled.task.joining(geometry)) else 0,
        )


def _check_inputs_stay(datasets: dict[str, PlannedDataset], results: Path) -> None:
    for dataset in datasets.values():
        for found in dataset.items[0].inputs.values():
            if found.origin and results.resolve().is_relative_to(found.origin.files[0].resolve()):
                raise UserError(f"results: {results} lies in the input {found.origin}. Name another folder.")
