"""What the tasks with classes share: how labels are read as classes, and what may be wrong with that."""

import itertools
import math
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from voxmill.errors import UserError, suggest
from voxmill.metrics.classes import VOXELS, surface_distance
from voxmill.metrics.instances import DENSE, OBJECTS
from voxmill.metrics.scorer import Layers, Measure, Scores
from voxmill.sampling.item import Annotation, Item
from voxmill.settings import (
    Auto,
    BaseConfig,
    CandidateGrid,
    Derived,
    LabelValue,
    Name,
    NonNegativeInt,
    OneOrMore,
    PositiveFloat,
    SchemaAlternative,
    Unkeyed,
    config_error,
)
from voxmill.targets.labels import LabelStatistics, is_among
from voxmill.tasks._base import (
    VALUES_DECODED_AT_ONCE,
    Candidate,
    Extent,
    Fragments,
    ImageTask,
    Joining,
    Labelled,
    Prediction,
    Segmentation,
    best,
)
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
                    f"it has no label values, which datasets.{dataset}.labels needs. "
                    f"Write {{{name}: [...]}}, or give the dataset a file for each class in `classes`.",
                    key=f"task.classes.{name}",
                )
            loses_values = "background" in options and bool(set(values) & {0, *options["background"]})
            for option in ("background", "connected", "gap"):
                if loses_values if option == "background" else options.get(option):
                    raise UserError(
                        "it would change the classes. Remove it.", key=f"datasets.{dataset}.labels.{option}"
                    )

    def has_class_of(self, value: int) -> bool:
        return any(value in values for values in (self.classes or {}).values())

    def derive(self, geometry: Geometry, labels: Sequence[Labelled] = ()) -> dict[str, Derived]:
        if self.classes and labels:
            self._check_values([own for own in labels if not own.annotation.files])
            for name in self.classes:
                if not any(self.held(own)[name].any() for own in labels if own.split == "train"):
                    raise UserError(
                        "no training dataset has a voxel of it, so it cannot be learnt. "
                        "Remove it, or train on data that have it.",
                        key=f"task.classes.{name}",
                    )
            if not any(held.any() for own in labels if own.split != "train" for held in self.held(own).values()):
                raise UserError(
                    "the validation data have no voxel of any class, so nothing could be tuned or ranked. "
                    "Give a `split: validation` dataset that has some.",
                    key="datasets",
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
                        f"the value {value} occurs nowhere in the training and validation labels. "
                        f"They hold: {present}{' and more' * (len(counted.values) > VALUES_NAMED)}.",
                        key=f"task.classes.{name}",
                    )


# How the tasks with classes decode and score: each class on its own, as a region or as objects.


Level = Annotated[float, Field(ge=-1, le=1)]
PROMINENCES = [0.15, 0.1, 0.2, 0.05, 0.3, 0.5]
# For a run that began with a decoder of regions, and so measured no objects.
SIZES = [20, 10, 40, 5, 80, 160, 320, 0]
TOLERANCE = 2
# In the finest voxels: how far from a block the peak of one of its objects is looked for.
WATERSHED_CONTEXT = 32


class Choice(BaseConfig):
    threshold: Level | None = None
    """For that class."""
    prominence: PositiveFloat | None = None
    """For that class."""
    min_size: NonNegativeInt | None = None
    """For that class."""


class RegionDecoder(CandidateGrid):
    """Validation data choose among the candidates, for each class. Plain text in its place is its `kind`."""

    kind: Auto[Literal["threshold", "argmax", "components", "watershed"]] = None
    """The first two give a region for each class, the others objects."""
    threshold: Auto[OneOrMore[Level]] = None
    """A voxel is of a class where its prediction is above this."""
    prominence: Auto[OneOrMore[PositiveFloat]] = None
    """A peak of the predicted distance seeds an object if it rises this far above the pass to a higher one."""
    min_size: Auto[OneOrMore[NonNegativeInt]] = None
    """Pieces of fewer voxels are removed. For objects, the candidates follow the labelled objects' sizes."""
    by_class: dict[str, Choice] = {}
    """Values that are fixed for a class."""

    shorthand = "kind"


class RegionTask(ClassTask):
    decoder: Annotated[RegionDecoder, Unkeyed] = RegionDecoder()
    tolerance: Annotated[Auto[PositiveFloat], Unkeyed] = None
    """For the scores: in world units, how far from a true voxel a predicted one still counts; by default 2 voxels."""

    @abstractmethod
    def decoders(self) -> Sequence[str]:
        """The first is the default for classes, and the last for objects of no class."""

    @abstractmethod
    def thresholds(self) -> list[float]:
        """The default candidates, if the task takes any."""

    @abstractmethod
    def foreground(self, prediction: np.ndarray, channel: int, threshold: float) -> np.ndarray:
        """Of the class with that number."""

    @model_validator(mode="after")
    def _fits_its_decoder(self) -> Self:
        decoder = self.decoder
        if self._decoding not in self.decoders():
            raise config_error(f"{self.kind} has no such decoder. {suggest('', self.decoders())}", "decoder.kind")
        for name in decoder.by_class.keys() - set(self.classes or ()):
            raise config_error(f"there is no such class. {suggest(name, self.class_names)}", f"decoder.by_class.{name}")
        unused = ["threshold"] * (not self.thresholds()) + ["prominence"] * (self._decoding != "watershed")
        for name, given in itertools.product(unused, [decoder, *decoder.by_class.values()]):
            if getattr(given, name) is not None:
                raise config_error(f"the {self._decoding} decoder takes no `{name}`. Remove it.", "decoder")
        return self

    def check(self, geometry: Geometry) -> None:
        if self.tolerance and self.tolerance < (voxel := min(geometry.spacing)) * (1 - 1e-6):
            raise UserError(
                f"{self.tolerance:g} is less than a voxel, and so tolerates nothing. It is in world "
                f"units: give at least {voxel:g}.",
                key="task.tolerance",
            )

    def derive(self, geometry: Geometry, labels: Sequence[Labelled] = ()) -> dict[str, Derived]:
        derived = super().derive(geometry, labels)
        return derived | {"decoder.min_size": self.least_sizes(labels)} if self.finds_objects else derived

    @property
    def finds_objects(self) -> bool:
        return self._decoding in ("components", "watershed")

    def ranking(self, geometry: Geometry) -> str:
        return "ap50" if self.finds_objects else "dice"

    def measures(self, geometry: Geometry) -> list[Measure]:
        of_objects = [OBJECTS, *[DENSE] * (not self.classes)] if self.finds_objects else []
        tolerance = self.tolerance or TOLERANCE * min(geometry.spacing)
        return [*of_objects, VOXELS, surface_distance(tolerance, "t" in geometry.axes, min(geometry.spacing))]

    def decode(self, prediction: Prediction) -> Iterator[tuple[Candidate, Segmentation]]:
        channels = prediction.volume.read()
        readers = [self._reader(channels, number) for number in range(len(self.class_names))]
        for candidate in self._candidates():
            layers = [read(**own) for read, own in zip(readers, self._by_class(candidate))]
            yield candidate, Segmentation.of(self.joined(layers), prediction)

    def joining(self, geometry: Geometry) -> Joining | None:
        """Until one is chosen, as the candidate with the largest sizes would."""
        sizes = max([own.get("min_size", 0) for own in self._by_class(tried)] for tried in self._candidates())
        reach = (WATERSHED_CONTEXT if self._decoding == "watershed" else 1) * min(geometry.spacing)
        context = tuple(math.ceil(reach / size) for size in geometry.spacing)
        return Joining(context, sizes) if self.finds_objects or any(sizes) else None

    def fragments(self, prediction: Prediction) -> Fragments:
        """Small ones stay, since they may be the tips of large objects."""
        channels = prediction.volume.read()
        chosen = enumerate(self._by_class(self._candidates()[0]))
        return Fragments(np.stack([self._reader(channels, n)(**own | {"min_size": 1}) for n, own in chosen]))

    def joined(self, layers: Sequence[np.ndarray]) -> np.ndarray:
        layers = layers if self.finds_objects else [(layer != 0).view(np.uint8) for layer in layers]
        if self._decoding == "argmax":
            return np.max([np.uint8(number) * layer for number, layer in enumerate(layers, start=1)], axis=0)
        return super().joined(layers)

    def choose(self, trials: Sequence[tuple[Candidate, Scores]], ranking: str) -> Candidate:
        """A class that validation lacks gets what is best for the others."""
        common = best(trials, ranking)
        fixed = self.decoder.by_class
        own = {n: best(trials, f"{ranking}/{n}") | fixed.get(n, Choice()).keyed() for n in self.classes or ()}
        by_class = {name: chosen for name, chosen in own.items() if chosen and chosen != common}
        return common | ({"by_class": by_class} if by_class else {})

    def with_decoder(self, chosen: Candidate) -> Self:
        return self.model_copy(update={"decoder": RegionDecoder.model_validate({"kind": self._decoding} | chosen)})

    def layers(self, segmentation: np.ndarray) -> Layers:
        names = self.class_names
        if self._decoding == "argmax":
            return {name: segmentation == number for number, name in enumerate(names, start=1)}
        return dict(zip(names, segmentation if len(names) > 1 else [segmentation]))

    @property
    def _decoding(self) -> str:
        return self.decoder.kind or self.decoders()[0 if self.classes else -1]

    def _candidates(self) -> list[Candidate]:
        options: dict[str, list[Any]] = {
            "threshold": self.decoder.threshold or self.thresholds(),
            "prominence": self.decoder.prominence or PROMINENCES * (self._decoding == "watershed"),
            "min_size": self.decoder.min_size or SIZES * self.finds_objects,
        }
        options = {name: values for name, values in options.items() if values}
        return [dict(zip(options, values)) for values in itertools.product(*options.values())]

    def _by_class(self, candidate: Candidate) -> list[Candidate]:
        return [candidate | self.decoder.by_class.get(name, Choice()).keyed() for name in self.class_names]

    def _reader(self, prediction: np.ndarray, channel: int) -> Callable[..., np.ndarray]:
        """Decodes one class. Its distances, if it has any, are among the last channels."""
        from voxmill.decoding.regions import components, seeded_watershed, without_small

        @lru_cache(maxsize=1)
        def pieces(threshold: float, prominence: float | None) -> np.ndarray:
            inside = self.foreground(prediction, channel, threshold)
            if prominence is None:
                return components(inside)
            return seeded_watershed(inside, prediction[channel - len(self.class_names)], prominence)

        def read(threshold: float = 0, prominence: float | None = None, min_size: int = 0) -> np.ndarray:
            if not self.finds_objects and not min_size:
                return self.foreground(prediction, channel, threshold)
            return without_small(pieces(threshold, prominence), min_size)

        return read
