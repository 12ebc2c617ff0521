"""A job's prepared images."""

from functools import cached_property

from voxmill.images.config import ImageExperiment
from voxmill.images.dataset_config import CLASS_ROLE
from voxmill.images.plan import MASKS, ImageRun, PlannedDataset, PlannedItem
from voxmill.io import store
from voxmill.pipeline.context import JobContext
from voxmill.sampling.item import Item, as_bits
from voxmill.sampling.normalisation import Normalisation
from voxmill.volumes.box import Box
from voxmill.volumes.tiling import blocks
from voxmill.volumes.volume import Volume


class ImageContext(JobContext):
    run: ImageRun
    settings: ImageExperiment

    @property
    def dataset(self) -> PlannedDataset:
        return self.run.datasets[self.job.dataset]

    @property
    def ranking(self) -> str:
        return self.settings.task.ranking(self.run.geometry)

    @property
    def items(self) -> list[PlannedItem]:
        return self.dataset.items

    @cached_property
    def blocks(self) -> list[tuple[PlannedItem, Box]]:
        return [(item, box) for item in self.items for box in blocks(item.region.shape, self.run.geometry.axes)]

    @cached_property
    def normalisation(self) -> Normalisation:
        of_raw = Normalisation.from_stored(self.configuration["normalisation"])
        return of_raw.less(self.means["raw"], self.run.geometry.ndim) if self.means else of_raw

    def open(self, item: PlannedItem, role: str, box: Box | None = None) -> Volume:
        """A prepared array, through the window of that box of raw, or of the item's region."""
        found = item.inputs[role]
        image = store.open_image(self.plan.paths.prepared(role, found.store_key) / item.name)
        return image.crop((box or item.region).relative_to(found.box))

    def open_labels(self, item: PlannedItem) -> Item:
        masks = [self.open(item, role) for role in MASKS if role in item.inputs]
        classes = [self.open(item, CLASS_ROLE + name) for name in item.annotation.files]
        arrays = [self.open(item, "labels")] if "labels" in item.inputs else []
        labels, *beside = arrays + ([as_bits(classes)] if classes else [])
        return Item.of(labels, *masks, annotation=item.annotation, classes=next(iter(beside), None))


WORK = ImageContext
