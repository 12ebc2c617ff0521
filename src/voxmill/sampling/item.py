"""One labelled volume or image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from voxmill.volumes.box import Box, Point
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.volume import Volume


class Annotation(NamedTuple):
    """How a dataset's labels stand for classes."""

    files: tuple[str, ...] = ()
    """The classes that have a file each. Bit `n` of a label then says whether the voxel is of class `files[n]`."""
    only: tuple[str, ...] | None = None
    """The classes that are annotated, if not all are."""
    beside_ids: bool = False
    """Whether the labels are ids even though the classes have files. The bits are then in the item's `classes`."""

    def covers(self, name: str) -> bool:
        """Return whether the class of that name is annotated."""
        return self.only is None or name in self.only


BY_VALUE = Annotation()


@dataclass(frozen=True)
class _Joined:
    """Boolean volumes as one array: each voxel has a bit for each of them, or says whether all are true."""

    shape: Point
    dtype: np.dtype
    parts: Sequence[Volume]

    def __getitem__(self, index: tuple) -> np.ndarray:
        box = Box(tuple(span.start for span in index[1:]), tuple(span.stop for span in index[1:]))
        values = np.full(box.shape, self.dtype == bool, self.dtype)
        for bit, part in enumerate(self.parts):
            inside = part.read(box)
            values = values & inside if self.dtype == bool else values | (inside << np.uint64(bit))
        return values


def as_bits(classes: Sequence[Volume]) -> Volume:
    """Join the boolean volumes of classes into one volume that has a bit for each."""
    return Volume.of(_Joined(classes[0].shape, np.dtype(np.uint64), classes), classes[0].geometry)


@dataclass(frozen=True)
class Item:
    """Labels, their boolean mask and the targets made of them, all on the window of the item's region."""

    labels: Volume
    mask: Volume
    targets: dict[str, Volume] = field(default_factory=dict)
    annotation: Annotation = BY_VALUE
    classes: Volume | None = None

    @staticmethod
    def of(labels: Volume, *masks: Volume, annotation: Annotation = BY_VALUE, classes: Volume | None = None) -> "Item":
        """Return an item whose labels are known where all those masks are true."""
        mask = masks[0] if len(masks) == 1 else Volume.of(_Joined(labels.shape, np.dtype(bool), masks), labels.geometry)
        return Item(labels, mask, {}, annotation, classes)

    @property
    def geometry(self) -> Geometry:
        """The geometry of the labels."""
        return self.labels.geometry

    @property
    def nbytes(self) -> int:
        """The bytes that all the item's volumes take in memory."""
        return sum(volume.nbytes for volume in (self.labels, self.mask, self.classes, *self.targets.values()) if volume)

    def map(self, change: Callable[[Volume], Volume]) -> "Item":
        """Return the item with a function applied to each of its volumes."""
        targets = {name: change(volume) for name, volume in self.targets.items()}
        classes = change(self.classes) if self.classes else None
        return Item(change(self.labels), change(self.mask), targets, self.annotation, classes)

    def narrowed(self) -> "Item":
        """Return the item with its labels, which must be in memory, in the smallest type that holds them."""
        ids = self.labels.data
        return replace(self, labels=replace(self.labels, data=ids.astype(np.min_scalar_type(ids.max()), copy=False)))

    def read_labels(self, box: Box) -> tuple[np.ndarray, np.ndarray]:
        """Return the labels and the mask in a box. Outside the mask and the region, both are 0."""
        labels = self.labels.read(box)
        mask = self.mask.read(box)
        return labels if mask.all() else labels * mask, mask
