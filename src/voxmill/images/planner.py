"""Planning of a run on images: from a point of the sweep to a run, its jobs, and a description of its datasets.

Runs that voxmill 0.1 stored are found by the key that they had, and train on as they began.
"""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from voxmill.config.validation import get_setting, with_derived, with_values
from voxmill.errors import UserError, error_prefix, format_shape
from voxmill.images import inspection, stages
from voxmill.images.applied import plan_applied_run
from voxmill.images.autoconfig import derive_settings, gpu_defaults
from voxmill.images.channels import Channels
from voxmill.images.checks import check_arrays, check_centring, check_model_inputs, check_results, check_sizes
from voxmill.images.config import ImageExperiment
from voxmill.images.dataset_config import ImageDataset
from voxmill.images.discovery import Expected
from voxmill.images.grid import describe_voxels
from voxmill.images.plan import LABELLING, MADE_OF_LABELS, ROLES, ImageRun, PlannedDataset
from voxmill.images.splits import plan_datasets
from voxmill.pipeline.context import centre, mean_file
from voxmill.pipeline.hashing import digest
from voxmill.pipeline.initial_weights import find_pretrained
from voxmill.pipeline.jobs import JobGraph
from voxmill.pipeline.model_files import find_model_file, read_without_tensors
from voxmill.pipeline.planned_run import RunFactory
from voxmill.pipeline.stage import Stage
from voxmill.pipeline.sweep import SweepPoint
from voxmill.settings import lies_under

# The version of the rules that derive settings. Raise it when they give other values for the same data.
DERIVATION_VERSION = 3
# The settings under `training` that the derived settings depend on.
CONFIGURE_READS = ("patch", "batch_size", "budget_mib", "normalise", "zero_centre")
# In voxmill 0.1 these were fixed defaults, and so no part of a key. Now they are derived.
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
# The version of the rules that derived settings in voxmill 0.1.
FORMER_RULES = 2


class ImageGraph(JobGraph):
    """The jobs of a run on images. Each method or property adds some if they are new, and gives their ids."""

    run: ImageRun

    def add_main_jobs(self) -> list[str]:
        """Add the jobs from the data to the results, and return those that the report needs."""
        last_jobs = [] if self.run.applied else [self.add_for_run(stages.snapshots, [self.trained], [self.trained])]
        if self.datasets("validation", "test"):
            last_jobs.append(self.scored)
        for name, segmented in self.segmented.items():
            last_jobs += self._after_segmenting(self.run.datasets[name], segmented)
        return last_jobs

    def datasets(self, *splits: str) -> list[PlannedDataset]:
        """Return the datasets of those splits, in the order of their names."""
        return [dataset for _, dataset in sorted(self.run.datasets.items()) if dataset.split in splits]

    def prepare(self, datasets: list[PlannedDataset], *roles: str) -> list[str]:
        """Add a job for each array of those roles in those datasets, or for each of any role if none is given."""
        jobs = []
        for dataset in datasets:
            for role, array in dataset.items[0].of_kinds(*roles).items():
                if array.is_in_place:
                    continue
                needs = self.prepare([dataset], "raw", "labels") if role == "evident" else []
                result = self.paths.prepared(role, array.store_key)
                jobs.append(self.add_shared(stages.prepare, result, needs, dataset=dataset.name, role=role))
        return jobs

    def statistics(self, datasets: list[PlannedDataset]) -> list[str]:
        """Add a job that checks and counts each of those datasets."""
        jobs = []
        for dataset in datasets:
            overlapping = [self.run.datasets[name] for name in {part.other_dataset for part in dataset.shared_parts}]
            needs = self.prepare([dataset], *ROLES) + sorted(self.prepare(overlapping, *LABELLING))
            result = self.paths.statistics(self.run.statistics_key(dataset))
            jobs.append(self.add_shared(stages.statistics, result, needs, dataset=dataset.name))
        return jobs

    @cached_property
    def configured(self) -> str:
        """The job that derives the settings."""
        counted = self.statistics(self.datasets("train", "validation"))
        return self.add_shared(stages.configure, self.paths.configuration(self.run.configuration), counted)

    def targets(self, dataset: PlannedDataset) -> str:
        """Add the job that computes a dataset's targets."""
        needs = [self.configured, *self.prepare([dataset], *LABELLING)]
        result = self.paths.targets(self.run.targets_key(dataset))
        return self.add_shared(stages.targets, result, needs, dataset=dataset.name)

    def mean_image(self) -> str:
        """Add the jobs that make the mean image of the training data, and return the last."""
        sums = []
        for dataset in self.datasets("train"):
            result = self.paths.sums(dataset.sums_key())
            sums.append(self.add_shared(stages.sums, result, self.prepare([dataset], "raw"), dataset=dataset.name))
        return self.add_shared(centre, mean_file(self.run, self.paths), sums)

    @cached_property
    def trained(self) -> str:
        """The job that trains the run to its end, or that fetches its finished model."""
        if self.run.applied:
            return self.add_for_run(stages.adopt, [], [self.run.key])
        datasets = self.datasets("train", "validation")
        needs = [self.configured, *self.prepare(datasets), *map(self.targets, datasets)]
        # Test labels choose nothing, but a fault in them should show before the training and not after it.
        checks = self.statistics(self.datasets("test"))
        if self.run.sums:
            needs.append(self.mean_image())
        self.add_for_run(stages.preview, needs, [self.run.key])
        return self.add_training(stages.train, needs + checks)

    @cached_property
    def predicted(self) -> dict[str, str]:
        """By dataset, the job that predicts it."""
        return self._predict(self.datasets("validation", "test", "predict"))

    def _predict(self, datasets: list[PlannedDataset]) -> dict[str, str]:
        settings = self.run.prediction_settings(*stages.SETTINGS_AFTER_PREDICTION)
        jobs = {}
        for dataset in datasets:
            roles = self.run.predicts_from(dataset)
            needs = [self.trained, *self.prepare([dataset], *roles)]
            depends_on = [self.trained, dataset.key(*roles), settings]
            if dataset.split == "predict" and "mask" in dataset.items[0].inputs:
                depends_on.append("only inside its mask")
            is_temporary = not self.run.keeps(dataset, "prediction")
            if is_temporary:
                # It passes over the items that are segmented already, by the present decoder.
                needs.append(self.tuned)
            jobs[dataset.name] = self._add_for_dataset(stages.predict, dataset, needs, depends_on, is_temporary)
        return jobs

    @cached_property
    def tuned(self) -> str:
        """The job that tunes the decoder. A finished model brings its own."""
        if self.run.applied:
            return self.trained
        task = self.run.settings.task
        validation = self.datasets("validation")
        predicted = list(self._predict(validation).values())
        decoder = task.model_dump(include=set(task.unkeyed()))
        depends_on = [predicted, decoder, [dataset.lineages() for dataset in validation]]
        return self.add_for_run(stages.tune, predicted + self.prepare(validation, *LABELLING), depends_on)

    @cached_property
    def segmented(self) -> dict[str, str]:
        """By dataset, the job that segments it."""
        settings = self.run.prediction_settings("export")
        tuned = self.tuned
        jobs = {}
        for name, predicted in self.predicted.items():
            dataset = self.run.datasets[name]
            needs = [tuned, predicted, *self.prepare([dataset], *self.run.predicts_from(dataset))]
            depends_on = [tuned, predicted, settings, self.run.keeps(dataset, "fragments")]
            if self.run.applied:
                depends_on.append(self.run.settings.task.model_dump(mode="json"))
            jobs[name] = self._add_for_dataset(stages.segment, dataset, needs, depends_on)
        return jobs

    @cached_property
    def scored(self) -> str:
        """The job that scores the run."""
        datasets = self.datasets("validation", "test")
        segmented = [self.segmented[dataset.name] for dataset in datasets]
        needs = segmented + self.prepare(datasets, *ROLES) + self.statistics(self.datasets("test"))
        truths = [[dataset.split, dataset.key(), dataset.lineages()] for dataset in datasets]
        return self.add_for_run(stages.score, needs, [segmented, truths])

    def _after_segmenting(self, dataset: PlannedDataset, segmented: str) -> list[str]:
        """Add the jobs that follow from a dataset's segmentation, and return them with that of new data."""
        prediction = self.run.settings.prediction
        jobs = [segmented] if dataset.split == "predict" else []
        if formats := self.run.exports(dataset):
            jobs.append(self._add_for_dataset(stages.export, dataset, [segmented], [segmented, formats]))
        if prediction.thresholds and dataset.split == "predict":
            depends_on = [segmented, sorted(prediction.thresholds)]
            jobs.append(self._add_for_dataset(stages.agglomerate, dataset, [segmented], depends_on))
        if not self.run.keeps(dataset, "prediction"):
            jobs.append(self._add_for_dataset(stages.discard, dataset, [segmented], [segmented]))
        return jobs

    def _add_for_dataset(
        self, stage: Stage, dataset: PlannedDataset, needs: list[str], depends_on: list, is_temporary: bool = False
    ) -> str:
        for_best = dataset.split == "predict"
        return self.add_for_run(stage, needs, depends_on, dataset.name, for_best=for_best, is_temporary=is_temporary)


class ImagePlanner:
    """The planner of runs on images. It reads each header once, however many runs there are."""

    def __init__(self, run_factory: RunFactory) -> None:
        self.run_factory = run_factory
        self.inspected: dict[str, inspection.InspectedDataset] = {}
        self.planned: dict[str, tuple[dict[str, PlannedDataset], list[str]]] = {}

    def plan(self, settings: ImageExperiment, point: SweepPoint) -> tuple[ImageRun, list[str]]:
        """Return the run for a point of the sweep, and notes on its datasets."""
        if settings.model.source:
            run, notes = plan_applied_run(settings, point, self.run_factory, self._inspect)
            _check_inputs_stay(run.datasets, self.run_factory.paths.root)
            return run, notes
        datasets, notes = self._plan_datasets(settings)
        return self._run(settings, point, datasets), notes

    def gpu_defaults(self, settings: ImageExperiment) -> dict[str, Any]:
        """Return the `gpu` preset's values for those settings and their data, by dotted key."""
        if settings.model.source:
            # Not every model with code of its own can run under autocast.
            needs_code = read_without_tensors(find_model_file(Path(settings.model.source).expanduser()))["import"]
            return {"training.iterations": 1} | ({} if needs_code else {"prediction.precision": "auto"})
        datasets, _ = self._plan_datasets(settings)
        training = [item for dataset in datasets.values() if dataset.split == "train" for item in dataset.items]
        return gpu_defaults(settings, training)

    def _plan_datasets(self, settings: ImageExperiment) -> tuple[dict[str, PlannedDataset], list[str]]:
        data = settings.model_dump_json(include={"datasets", "axes", "voxel_size", "unit"}) + settings.task.kind
        if data not in self.planned:
            self.planned[data] = plan_datasets(settings, self._inspect, self.run_factory.hashes)
            _check_inputs_stay(self.planned[data][0], self.run_factory.paths.root)
        return self.planned[data]

    def _inspect(self, name: str, dataset: ImageDataset, expected: Expected) -> inspection.InspectedDataset:
        section = f"{name} {dataset.model_dump_json()} {expected}"
        if section not in self.inspected:
            self.inspected[section] = inspection.inspect_dataset(
                name, dataset, self.run_factory.paths.downloads, self.run_factory.hashes, expected
            )
        return self.inspected[section]

    def _run(self, settings: ImageExperiment, point: SweepPoint, datasets: dict[str, PlannedDataset]) -> ImageRun:
        """Check the settings against the data, and return the run with its keys."""

        def items(split: str) -> list:
            return [item for dataset in datasets.values() if dataset.split == split for item in dataset.items]

        task = settings.task
        training = settings.training
        geometry = items("train")[0].geometry
        check_model_inputs(settings, datasets)
        check_centring(settings, datasets)
        for dataset in datasets.values():
            first = dataset.items[0]
            if first.labels:
                task.check_annotation(dataset.name, first.annotation, first.labels.options)
        derived = derive_settings(settings, items("train"))
        filled = with_derived(settings, {name: derivation.value for name, derivation in derived.items()})
        check_results(filled, geometry)
        check_sizes(filled, datasets, geometry)
        unkeyed = list(settings.unkeyed())
        auto = {name: DERIVATION_VERSION for name in derived if not lies_under(name, unkeyed)}
        data = [sorted(item.key() for item in items(split)) for split in ("train", "validation")]
        trained_on = [dataset for dataset in datasets.values() if dataset.split == "train"]

        also_keyed: dict[str, Any] = {}
        if any(dataset.weight for dataset in trained_on):
            also_keyed["datasets"] = sorted([dataset.key(), dataset.weight or 1] for dataset in trained_on)
        if settings.stated_directional:
            also_keyed["directional"] = settings.stated_directional
        pretrained = None
        if settings.model.pretrained:
            with error_prefix(key="model.pretrained"):
                pretrained = find_pretrained(settings.model.pretrained, self.run_factory.hashes)
            also_keyed["pretrained"] = pretrained.identity

        def stored_key(as_keyed: ImageExperiment, versions: Mapping[str, int]) -> str | None:
            run_key = self.run_factory.key(
                stages.train, point._replace(settings=as_keyed), also_keyed, versions, task.version, *data
            )
            return run_key if self.run_factory.has_folder(run_key) else None

        if former := find_former_run(settings, auto, stored_key):
            point = point._replace(settings=former.settings)
            run_key = former.key
            auto = former.auto
        else:
            check_arrays(settings, items("train")[0])
            run_key = self.run_factory.key(stages.train, point, also_keyed, auto, task.version, *data)

        of_task: dict[str, Any] = {name: version for name, version in auto.items() if name.startswith("task.")}
        # Lengths that are derived follow the training labels, and so do the targets of all datasets.
        if filled.task.target_settings() != task.target_settings():
            of_task["labels"] = sorted(item.key(*LABELLING) for item in items("train"))
        targets = digest(task.target_settings(), task.version, of_task)
        fixed = {name: value for name, value in training.keyed().items() if name in CONFIGURE_READS}
        if training.preset == "gpu":
            fixed |= {"preset": training.preset, "precision": training.precision}
        stride = max(training.augment.frame_stride)
        if stride > 1:
            fixed["stride"] = stride
        channels = len(filled.task.channel_names(geometry))
        fixed |= {
            "channels": channels,
            "reading": task.label_reading(geometry),
            "statistics": stages.statistics.version,
        }
        fixed |= {"optimizer": training.optimizer.kind, "from weights": bool(training.init_from or pretrained)}
        fixed |= {"directional": settings.stated_directional, "mirror": training.augment.mirror}
        joining = filled.task.joining(geometry)
        is_rounded = not former if settings.prediction.rounded is None else settings.prediction.rounded
        return ImageRun(
            **self.run_factory.common_fields(point, run_key),
            configuration=stages.configure.key(*data, targets, settings.model.keyed(), fixed, auto),
            sums={"raw": sorted(dataset.sums_key() for dataset in trained_on)} if training.zero_centre else {},
            datasets=datasets,
            is_former=bool(former),
            targets=targets,
            pretrained=pretrained,
            channels=channels,
            decoded_at_once=filled.task.decoded_at_once(),
            merged_per_mb=joining.voxels_per_mb if joining else 0,
            rounding_step=task.rounding_step() if is_rounded else 0,
        )


def _check_inputs_stay(datasets: dict[str, PlannedDataset], results: Path) -> None:
    """Refuse a results folder that lies inside an input, which writing results would change."""
    for dataset in datasets.values():
        for array in dataset.items[0].inputs.values():
            if array.origin and results.resolve().is_relative_to(array.origin.files[0].resolve()):
                raise UserError(f"{results} lies in the input {array.origin}. Name another folder.", key="results")


class FormerRun(NamedTuple):
    """A run that voxmill 0.1 stored, with the settings and the key that it had."""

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


def describe_images(run: ImageRun) -> list[str]:
    """Return a description of each of a run's datasets, for the user."""
    return list(map(_describe_dataset, run.datasets.values()))


def _describe_dataset(dataset: PlannedDataset) -> str:
    first = dataset.items[0]
    geometry = first.geometry
    channels = first.inputs["raw"].layout.channels
    shapes = sorted({item.region.shape for item in dataset.items}, key=math.prod)
    extent = format_shape(shapes[0])
    if len(shapes) > 1:
        extent += f" to {format_shape(shapes[-1])}"
    if first.name:
        extent = f"{len(dataset.items)} {'videos' if 't' in geometry.axes else 'images'} of {extent}"
    lines = [
        f"  {dataset.name} ({dataset.split}): {extent} voxels ({geometry.axes}) of {describe_voxels(geometry)}, "
        f"{channels} {'channels' if channels > 1 else 'channel'}"
    ]
    and_others = ", …" if len(dataset.items) > 1 else ""
    for role, array in first.inputs.items():
        if array.origin and role not in MADE_OF_LABELS:
            facts = [format_shape(array.layout.stored_shape), f"read as {array.layout.stored_axes}"]
            if any(array.channel_names):
                facts.append(str(Channels(array.layout, array.channel_names)))
            elif set(array.layout.picked or ()) == {0} and array.layout.length("c") in (1, 3, 4):
                facts.append("grey")
            if array.is_in_place:
                facts.append("read in place")
            elif array.excerpt:
                facts.append(f"{format_shape(array.excerpt.shape)} of it are copied")
            if array.box != first.inputs["raw"].box:
                facts.append(f"from voxel {list(array.box.start)}")
            lines.append(f"    {role}: {array} ({', '.join(facts)}){and_others}")
    return "\n".join(lines)
