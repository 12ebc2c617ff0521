"""The prepared images of an experiment, and a job on images as its stage sees it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from voxmill.images.config import ImageExperiment
from voxmill.images.dataset_config import CLASS_ROLE
from voxmill.images.out_of_memory import suggest_smaller_step
from voxmill.images.plan import MASKS, ImageRun, PlannedDataset, PlannedItem
from voxmill.pipeline.context import JobContext
from voxmill.pipeline.folders import Paths
from voxmill.sampling.item import Item, as_bits
from voxmill.sampling.normalisation import Normalisation
from voxmill.volumes.box import Box
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.tiling import blocks
from voxmill.volumes.volume import Volume


@dataclass(frozen=True)
class PreparedImages:
    """Datasets whose arrays have been prepared in a results folder, all on one grid."""

    paths: Paths
    datasets: Mapping[str, PlannedDataset]
    geometry: Geometry

    def of_splits(self, *splits: str) -> list[PlannedDataset]:
        """Return the datasets of those splits."""
        return [dataset for dataset in self.datasets.values() if dataset.split in splits]

    def blocks(self, dataset: PlannedDataset) -> list[tuple[PlannedItem, Box]]:
        """Return the blocks that a dataset's items are cut into."""
        return [(item, box) for item in dataset.items for box in blocks(item.region.shape, self.geometry.axes)]

    def open(self, item: PlannedItem, role: str, box: Box | None = None) -> Volume:
        """Open one of an item's arrays, cropped to that box of raw or else to the item's region."""
        # Planning imports this module, and does without Zarr.
        from voxmill.io import store

        array = item.inputs[role]
        image = store.open_image(self.paths.prepared(role, array.store_key) / item.name)
        return image.crop((box or item.region).relative_to(array.box))

    def open_labels(self, item: PlannedItem) -> Item:
        """Open an item's labels or classes, with the mask of where they are known."""
        masks = [self.open(item, role) for role in MASKS if role in item.inputs]
        class_files = [self.open(item, CLASS_ROLE + name) for name in item.annotation.files]
        classes = as_bits(class_files) if class_files else None
        if "labels" in item.inputs:
            return Item.of(self.open(item, "labels"), *masks, annotation=item.annotation, classes=classes)
        assert classes is not None
        return Item.of(classes, *masks, annotation=item.annotation)


class ImageContext(JobContext):
    """What a stage on images is given."""

    run: ImageRun
    settings: ImageExperiment

    @cached_property
    def prepared(self) -> PreparedImages:
        """The run's datasets."""
        return PreparedImages(self.plan.paths, self.run.datasets, self.run.geometry)

    @property
    def dataset(self) -> PlannedDataset:
        """The job's dataset."""
        return self.run.datasets[self.job.dataset]

    @property
    def items(self) -> list[PlannedItem]:
        """The items of the job's dataset."""
        return self.dataset.items

    @cached_property
    def blocks(self) -> list[tuple[PlannedItem, Box]]:
        """The blocks of the job's dataset."""
        return self.prepared.blocks(self.dataset)

    def suggest_smaller_step(self, available_mib: float, activation_bytes: int) -> dict[str, object]:
        """Return a lower budget or, if the config gives the patch, more passes or a smaller patch."""
        return suggest_smaller_step(self.run, self.settings, available_mib, activation_bytes)

    @property
    def ranking(self) -> str:
        """The name of the score that ranks the run."""
        return self.settings.task.ranking(self.run.geometry)

    @cached_property
    def normalisation(self) -> Normalisation:
        """How the run normalises raw, after it has subtracted any mean image."""
        of_raw = Normalisation.from_stored(self.configuration["normalisation"])
        return of_raw.less(self.means["raw"], self.run.geometry.ndim) if self.means else of_raw
