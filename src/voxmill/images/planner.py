"""The jobs of a run on images."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from voxmill.config.validation import get_setting, with_derived, with_values
from voxmill.errors import UserError, error_prefix, format_shape
from voxmill.images import inspection
from voxmill.images.autoconfig import derive_settings
from voxmill.images.checks import check_arrays, check_centring, check_exports, check_model_inputs, check_sizes
from voxmill.images.config import ImageExperiment
from voxmill.images.dataset_config import ImageDataset
from voxmill.images.grid import describe_voxels
from voxmill.images.plan import LABELLING, MADE_OF_LABELS, ROLES, ImageRun, PlannedDataset
from voxmill.images.splits import plan_datasets
from voxmill.images.stages import ImageEstimates
from voxmill.pipeline.hashing import VERSIONS, digest, key
from voxmill.pipeline.initial_weights import find_pretrained
from voxmill.pipeline.jobs import JobGraph
from voxmill.pipeline.planned_run import RunFactory
from voxmill.pipeline.stage import ResourceEstimate
from voxmill.pipeline.sweep import SweepPoint
from voxmill.settings import lies_under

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

        evaluated = self.datasets("validation", "test", "predict")
        validation = self.datasets("validation")
        seen = run.predicts_from
        prediction = run.settings.prediction.keyed()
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


# A point of a sweep on images, as a run.


CONFIGURE_READS = ("patch", "batch_size", "budget_mib", "normalise", "zero_centre")


class ImagePlanner:
    """It reads each header once, however many runs there are."""

    graph = ImageGraph

    def __init__(self, run_factory: RunFactory) -> None:
        self.run_factory = run_factory
        self.inspected: dict[str, inspection.InspectedDataset] = {}
        self.planned: dict[str, tuple[dict[str, PlannedDataset], list[str]]] = {}

    def plan(self, settings: ImageExperiment, point: SweepPoint) -> tuple[ImageRun, list[str]]:
        """With notes on its datasets."""
        data = settings.model_dump_json(include={"datasets", "voxel_size", "unit"}) + settings.task.kind
        if data not in self.planned:
            self.planned[data] = plan_datasets(settings, self._inspect)
            _check_inputs_stay(self.planned[data][0], self.run_factory.paths.root)
        datasets, notes = self.planned[data]
        return self._run(settings, point, datasets), notes

    def _inspect(self, name: str, dataset: ImageDataset) -> inspection.InspectedDataset:
        if (section := name + dataset.model_dump_json()) not in self.inspected:
            self.inspected[section] = inspection.inspect_dataset(
                name, dataset, self.run_factory.paths.downloads, self.run_factory.hashes
            )
        return self.inspected[section]

    def _run(self, settings: ImageExperiment, point: SweepPoint, datasets: dict[str, PlannedDataset]) -> ImageRun:
        def items(split: str) -> list:
            return [item for dataset in datasets.values() if dataset.split == split for item in dataset.items]

        task = settings.task
        training = settings.training
        geometry = items("train")[0].geometry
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
            with error_prefix(key="model.pretrained"):
                pretrained = find_pretrained(settings.model.pretrained, self.run_factory.hashes)
            also["pretrained"] = pretrained.identity

        def stored_key(as_keyed: ImageExperiment, versions: Mapping[str, int]) -> str | None:
            run_key = self.run_factory.key(point._replace(settings=as_keyed), also, versions, task.version, *data)
            return run_key if self.run_factory.has_folder(run_key) else None

        if former := find_former_run(settings, auto, stored_key):
            point = point._replace(settings=former.settings)
            run_key = former.key
            auto = former.auto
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
                raise UserError(f"{results} lies in the input {found.origin}. Name another folder.", key="results")


# Runs on images that voxmill 0.1 stored. They are found by the key that they had, and train on as they began.


# These were fixed defaults, and so no part of a key. Now they are derived.
FORMER_DEFAULTS = {
    "training.normalise": "dataset",
    "training.optimizer.lr": 3e-3,
    "training.augment.mirror": True,
    "training.augment.swap": True,
    "training.augment.scale": 0,
    "training.augment.intensity_scale": 0.2,
    "training.augment.intensity_shift": 0.2,
    "training.augment.intensity_share": 1,
    "training.augment.gamma": 0,
    "training.augment.noise": 0,
    "training.augment.blur": 0,
    "training.augment.colour": 0,
    "training.augment.hot_pixels": 0,
}
FORMER_RULES = 2


class FormerRun(NamedTuple):
    settings: ImageExperiment
    key: str
    auto: dict[str, int]
    """The version of the rule that each of its derived settings came from."""


def find_former_run(
    settings: ImageExperiment,
    auto: Mapping[str, int],
    stored_key: Callable[[ImageExperiment, Mapping[str, int]], str | None],
) -> FormerRun | None:
    """Return the stored run that these settings continue, if there is one.

    `auto` has the version of each derived setting's rule. `stored_key` gives the key of a run, if it has a folder.
    Such runs normalised all images alike, so only settings that ask for that can continue one.
    """
    training = settings.training
    if training.normalise == "image" or (training.normalise is None and not training.zero_centre):
        return None
    unset = {name: None for name, former in FORMER_DEFAULTS.items() if get_setting(settings, name) == former}
    as_keyed = with_values(settings, unset)
    assert isinstance(as_keyed, ImageExperiment)
    former_auto = {name: FORMER_RULES for name in auto if not lies_under(name, FORMER_DEFAULTS)}
    run_key = stored_key(as_keyed, former_auto)
    return FormerRun(with_derived(settings, FORMER_DEFAULTS), run_key, former_auto) if run_key else None


# A dataset of images in words.


def describe_images(run: ImageRun) -> list[str]:
    return list(map(_describe_dataset, run.datasets.values()))


def _describe_dataset(dataset: PlannedDataset) -> str:
    item, shapes = dataset.items[0], sorted({item.region.shape for item in dataset.items}, key=math.prod)
    geometry = item.geometry
    channels = item.inputs["raw"].layout.channels
    extent = format_shape(shapes[0]) + f" to {format_shape(shapes[-1])}" * (len(shapes) > 1)
    several = f"{len(dataset.items)} {'videos' if 't' in geometry.axes else 'images'} of "
    lines = [
        f"  {dataset.name} ({dataset.split}): {several * bool(item.name)}{extent} voxels "
        f"({geometry.axes}) of {describe_voxels(geometry)}, "
        f"{channels} channel{'s' * (channels > 1)}"
    ]
    for role, found in item.inputs.items():
        if found.origin and role not in MADE_OF_LABELS:
            facts = [format_shape(found.layout.stored_shape), f"read as {found.layout.stored_axes}"]
            facts += ["grey"] * (set(found.layout.picked or ()) == {0})
            facts += [f"from voxel {list(found.box.start)}"] * (found.box != item.inputs["raw"].box)
            lines.append(f"    {role}: {found} ({', '.join(facts)}){', …' * (len(dataset.items) > 1)}")
    return "\n".join(lines)
