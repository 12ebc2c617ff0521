"""Planning of a run on images: from a point of the sweep to a run, and a description of its datasets.

Runs that voxmill 0.1 stored are found by the key that they had, and train on as they began.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from voxmill.config.validation import get_setting, with_derived, with_values
from voxmill.errors import UserError, error_prefix, format_shape
from voxmill.images import inspection, stages
from voxmill.images.applied import plan_applied_run
from voxmill.images.autoconfig import derive_settings, gpu_defaults
from voxmill.images.channels import Channels
from voxmill.images.checks import (
    check_arrays,
    check_centring,
    check_linking,
    check_model_inputs,
    check_results,
    check_sizes,
)
from voxmill.images.config import ImageExperiment
from voxmill.images.dataset_config import ImageDataset
from voxmill.images.discovery import Expected
from voxmill.images.folds import Folds, Undivided, hold_back
from voxmill.images.grid import describe_voxels
from voxmill.images.plan import LABELLING, MADE_OF_LABELS, ImageRun, PlannedDataset
from voxmill.images.splits import completed, plan_datasets
from voxmill.pipeline.hashing import digest
from voxmill.pipeline.initial_weights import find_pretrained
from voxmill.pipeline.model_files import find_model_file, read_without_tensors
from voxmill.pipeline.planned_run import RunFactory
from voxmill.pipeline.sweep import Fold, SweepPoint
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
AUTO_CONTEXT = "model.auto_context"

Datasets = dict[str, PlannedDataset]


class DividedData:
    """An experiment's datasets, and each way to divide them that a run has asked for."""

    def __init__(self, undivided: Undivided, notes: list[str]) -> None:
        self.undivided = undivided
        self.notes = notes
        self.folds: Callable[[int], Folds] = cache(partial(Folds, undivided))
        self.pooled: Callable[[int], Datasets] = cache(lambda count: completed(self.folds(count).pooled()))
        self.without: Callable[[Fold], Datasets] = cache(lambda fold: completed(self.folds(fold.total).without(fold)))

    @cached_property
    def with_held_back(self) -> tuple[Datasets, list[str]]:
        """The datasets of a run without folds, and notes on what is held back."""
        datasets, notes = hold_back(self.undivided)
        return completed(datasets), notes

    @cached_property
    def with_last_held_back(self) -> tuple[Datasets, list[str]]:
        """The same for a run that voxmill 0.1 began."""
        datasets, notes = hold_back(self.undivided, takes_last=True)
        return completed(datasets), notes


class ImagePlanner:
    """The planner of runs on images. It reads each header once, however many runs there are."""

    def __init__(self, run_factory: RunFactory) -> None:
        self.run_factory = run_factory
        self.inspected: dict[str, inspection.InspectedDataset] = {}
        self.planned: dict[str, DividedData] = {}

    def plan(self, settings: ImageExperiment, point: SweepPoint) -> tuple[ImageRun, list[str]]:
        """Return the run for a point of the sweep, and notes on its datasets."""
        if settings.model.source:
            run, notes = plan_applied_run(settings, point, self.run_factory, self._inspect)
            _check_inputs_stay(run.datasets, self.run_factory.paths.root)
            return run, notes
        data = self._plan_datasets(settings)
        if point.fold:
            return self._plan_fold(settings, point, data), data.notes + _notes_on_folds(settings, data, point.fold)
        datasets, notes = data.with_held_back
        if self.run_factory.existing and data.with_last_held_back[0] != datasets:
            former_datasets, former_notes = data.with_last_held_back
            with suppress(UserError):
                if (run := self._run(settings, point, former_datasets)).is_former:
                    return run, data.notes + former_notes
        return self._run(settings, point, datasets), data.notes + notes

    def pooled(self, settings: ImageExperiment, point: SweepPoint) -> ImageRun:
        """Return the run that would train on all folds, and has each as a validation dataset too."""
        assert point.fold
        datasets = self._plan_datasets(settings).pooled(point.fold.total)
        return self._run(settings, point, datasets)

    def iterations_for_epochs(self, settings: ImageExperiment) -> None:
        """Return nothing, since patches are drawn at random, and make up no epochs."""

    def builds_on(self, point: SweepPoint) -> SweepPoint | None:
        """Return the point of the first network, if this one has auto-context."""
        settings = point.settings
        assert isinstance(settings, ImageExperiment)
        if not settings.model.auto_context:
            return None
        changed = {name: value for name, value in point.changed.items() if name != AUTO_CONTEXT}
        plain = with_values(settings, {AUTO_CONTEXT: False})
        return point._replace(settings=plain, swept=point.swept | {AUTO_CONTEXT: False}, changed=changed)

    def _plan_fold(self, settings: ImageExperiment, point: SweepPoint, data: DividedData) -> ImageRun:
        """Return the run of one fold. All folds have the same derived settings, so that they make one ensemble."""
        assert point.fold
        pooled = self.pooled(settings, point)
        return replace(
            self._run(settings, point, data.without(point.fold)),
            configuration=pooled.configuration,
            targets=pooled.targets,
            sums=pooled.sums,
            folds_key=pooled.validation_key,
        )

    def gpu_defaults(self, settings: ImageExperiment) -> dict[str, Any]:
        """Return the `gpu` preset's values for those settings and their data, by dotted key."""
        if settings.model.source:
            # Not every model with code of its own can run under autocast.
            needs_code = read_without_tensors(find_model_file(Path(settings.model.source).expanduser()))["import"]
            return {"training.iterations": 1} | ({} if needs_code else {"prediction.precision": "auto"})
        datasets = self._plan_datasets(settings).undivided.datasets
        training = [item for dataset in datasets.values() if dataset.split == "train" for item in dataset.items]
        return gpu_defaults(settings, training)

    def _plan_datasets(self, settings: ImageExperiment) -> DividedData:
        data = settings.model_dump_json(include={"datasets", "axes", "voxel_size", "unit"})
        data += f"{settings.task.kind} {settings.task.finds_objects} {settings.task.learns_regions}"
        if data not in self.planned:
            self.planned[data] = DividedData(*plan_datasets(settings, self._inspect, self.run_factory.hashes))
            _check_inputs_stay(self.planned[data].undivided.datasets, self.run_factory.paths.root)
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
        check_linking(filled, datasets, geometry)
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
        if point.fold:
            also_keyed["folds"] = point.fold.total
        first_network = self._first_network(point, datasets)
        if first_network:
            also_keyed["first network"] = [first_network.key, first_network.until]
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
            first_network=self.run_factory.names.get(first_network.key, "") if first_network else "",
        )

    def _first_network(self, point: SweepPoint, datasets: Datasets) -> ImageRun | None:
        """Return the run whose network a point's auto-context builds on."""
        if not (plain := self.builds_on(point)):
            return None
        assert isinstance(plain.settings, ImageExperiment)
        first = self._run(plain.settings, plain, datasets)
        if first.is_former or not (point.fold or first.key in self.run_factory.names):
            raise UserError("it cannot build on a run of voxmill 0.1. Give the experiment a new `name`.", AUTO_CONTEXT)
        return first


def _notes_on_folds(settings: ImageExperiment, data: DividedData, fold: Fold) -> list[str]:
    notes = data.folds(fold.total).describe()
    if not settings.task.can_be_averaged:
        notes.append(f"The {settings.task.kind} task has no ensemble, so the model is the best fold's.")
    return notes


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
    defaults = FORMER_DEFAULTS | {f"task.{name}": value for name, value in settings.task.former_defaults.items()}
    unset = {name: None for name, former in defaults.items() if get_setting(settings, name) == former}
    as_keyed = with_values(settings, unset)
    assert isinstance(as_keyed, ImageExperiment)
    former_auto = {name: FORMER_RULES for name in auto if not lies_under(name, defaults)}
    run_key = stored_key(as_keyed, former_auto)
    return FormerRun(with_derived(settings, defaults), run_key, former_auto) if run_key else None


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
