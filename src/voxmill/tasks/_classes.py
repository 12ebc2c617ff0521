"""What the tasks with classes share: how labels are read as classes, and what may be wrong with that."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field

from voxmill.errors import UserError, suggest
from voxmill.metrics.scorer import Layers
from voxmill.sampling.item import Annotation, Item
from voxmill.settings import Derived, LabelValue, Name, SchemaAlternative, config_error
from voxmill.targets.census import LabelStatistics
from voxmill.targets.labels import is_among
from voxmill.tasks._images import VALUES_DECODED_AT_ONCE, Extent, ImageTask, Labelled
from voxmill.volumes.box import Box
from voxmill.volumes.geometry import Geometry

VALUES_NAMED = 24


def _as_lists(given: Any) -> Any:
    names = [given] if isinstance(given, str) else given
    if isinstance(names, list):
        if not all(isinstance(name, str) and not name.isdecimal() for name in names) or len(set(names)) < len(names):
            raise config_error("give each class a name of its own, and its label values: {mitochondria: [191]}.")
        return {name: [] for name in names}
    if not isinstance(given, dict):
        return given
    lists = {name: own if isinstance(own, list) else [] if own is None else [own] for name, own in given.items()}
    for name, values in lists.items():
        if str(name).isdecimal() and not values:
            raise config_error(f"{name} stands alone. Put a class's values in brackets: {{membrane: [0, 32]}}.")
        if any(re.fullmatch(r"\d+\s*(-|–|:|\.\.+|to)\s*\d+", str(value)) for value in values):
            raise config_error("this is a range. List each value that the labels hold: [0, 32, 64].", str(name))
    return lists


Classes = Annotated[
    dict[Name, Annotated[list[Annotated[LabelValue, Field(ge=0)]], Field(max_length=1024), SchemaAlternative()]],
    Field(min_length=1, max_length=64),
    BeforeValidator(_as_lists),
    SchemaAlternative('{"type": "array", "items": {"type": "string"}}'),
]


class ClassTask(ImageTask):
    classes: Classes | None = None
    """The label values of each class, or only their names if each has a file. Without, all objects are one class."""

    @property
    def class_names(self) -> list[str]:
        return list(self.classes or [""])

    @property
    def learns_regions(self) -> bool:
        return bool(self.classes)

    def keyed(self) -> dict[str, Any]:
        """Keys sort what is a dict, but the order of the classes is that of the channels."""
        return super().keyed() | ({"classes": list(self.classes.items())} if self.classes else {})

    def check_annotation(self, dataset: str, annotation: Annotation, options: Mapping[str, Any]) -> None:
        key = f"datasets.{dataset}.{'classes' if annotation.files else 'annotates'}"
        if annotation.beside_ids:
            raise UserError(f"{key}: for this task, these files stand for `labels`. Remove either them or that.")
        for name in annotation.only or ():
            if not self.classes:
                example = f"[{', '.join(annotation.files)}]" if annotation.files else f"{{{name}: [1]}}"
                raise UserError(f"{key}: the task names no classes. Add `classes: {example}` to it.")
            if name not in self.classes:
                raise UserError(f'{key}: task.classes has no "{name}". {suggest(name, self.classes)}')
        for name, values in () if annotation.files else (self.classes or {}).items():
            if not values and annotation.covers(name):
                raise UserError(
                    f"task.classes.{name}: it has no label values, which datasets.{dataset}.labels needs. "
                    f"Write {{{name}: [...]}}, or give the dataset a file for each class in `classes`."
                )
            loses_values = "background" in options and bool(set(values) & {0, *options["background"]})
            for option in ("background", "connected", "gap"):
                if loses_values if option == "background" else options.get(option):
                    raise UserError(f"datasets.{dataset}.labels.{option}: it would change the classes. Remove it.")

    def has_class_of(self, value: int) -> bool:
        return any(value in values for values in (self.classes or {}).values())

    def derive(self, geometry: Geometry, labels: Sequence[Labelled] = ()) -> dict[str, Derived]:
        if self.classes and labels:
            self._check_values([own for own in labels if not own.annotation.files])
            for name in self.classes:
                if not any(self.held(own)[name].any() for own in labels if own.split == "train"):
                    raise UserError(
                        f"task.classes.{name}: no training dataset has a voxel of it, so it cannot be learnt. "
                        "Remove it, or train on data that have it."
                    )
            if not any(held.any() for own in labels if own.split != "train" for held in self.held(own).values()):
                raise UserError(
                    "datasets: the validation data have no voxel of any class, so nothing could be tuned or ranked. "
                    "Give a `split: validation` dataset that has some."
                )
        return {}

    def extents(self, geometry: Geometry, labels: Sequence[Labelled]) -> dict[str, Extent]:
        if not self.classes:
            return super().extents(geometry, labels)
        counts = {name: np.zeros(3, np.int64) for name in self.classes}
        for own in (own for own in labels if own.split == "train"):
            for name, held in self.held(own).items():
                known = own.label_statistics.voxels * own.annotation.covers(name)
                counts[name] += held @ own.label_statistics.sizes, held @ own.label_statistics.entries, known
        return {name: Extent.of(geometry, *own.tolist()) for name, own in counts.items()}

    def held(self, labels: Labelled) -> dict[str, np.ndarray]:
        """For each class, which of the values that those labels hold are of it."""
        return dict(
            zip(self.class_names, self.classify(np.array(labels.label_statistics.values, np.uint64), labels.annotation))
        )

    def classify(self, labels: np.ndarray, annotation: Annotation) -> np.ndarray:
        if not self.classes:
            return labels[None] != 0
        result = np.zeros((len(self.classes), *labels.shape), bool)
        for channel, (name, values) in enumerate(self.classes.items()):
            if name in annotation.files:
                result[channel] = labels & np.uint64(1 << annotation.files.index(name))
            elif annotation.covers(name):
                result[channel] = is_among(labels, values)
        return result

    def members(self, item: Item, box: Box) -> np.ndarray:
        return self.classify(item.labels.read(box), item.annotation) & item.mask.read(box)

    def annotated(self, item: Item) -> np.ndarray:
        """For each class, in a shape that broadcasts over space."""
        return np.reshape([item.annotation.covers(name) for name in self.class_names], (-1, *[1] * item.geometry.ndim))

    def decoded_at_once(self) -> int:
        return VALUES_DECODED_AT_ONCE // (len(self.class_names) + 1)

    @property
    def numbers_its_truth(self) -> bool:
        return bool(self.classes) and self.finds_objects

    def truth(self, item: Item, box: Box) -> Layers:
        from voxmill.decoding.regions import components

        if not self.classes:
            return super().truth(item, box) if self.finds_objects else {"": self.members(item, box)[0]}
        layers = zip(self.classes, self.members(item, box))
        return {
            n: components(layer) if self.finds_objects else layer for n, layer in layers if item.annotation.covers(n)
        }

    def _check_values(self, labels: Sequence[Labelled]) -> None:
        for name, values in (self.classes or {}).items():
            speaking = [own.label_statistics for own in labels if own.annotation.covers(name)]
            counted = LabelStatistics.merge(speaking)
            for value in values if speaking else ():
                if counted.lacks(value):
                    present = ", ".join(map(str, counted.values[:VALUES_NAMED]))
                    raise UserError(
                        f"task.classes.{name}: the value {value} occurs nowhere in the training and validation labels. "
                        f"They hold: {present}{' and more' * (len(counted.values) > VALUES_NAMED)}."
                    )
