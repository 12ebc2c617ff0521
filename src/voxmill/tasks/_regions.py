"""How the tasks with classes decode and score: each class on its own, as a region or as objects."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from voxmill.errors import UserError, suggest
from voxmill.metrics.classes import VOXELS, surface_distance
from voxmill.metrics.instances import DENSE
from voxmill.metrics.objects import OBJECTS
from voxmill.metrics.pair import Measure
from voxmill.metrics.scorer import Layers, Scores
from voxmill.settings import (
    Auto,
    BaseConfig,
    CandidateGrid,
    Derived,
    NonNegativeInt,
    OneOrMore,
    PositiveFloat,
    Unkeyed,
    config_error,
)
from voxmill.tasks._classes import ClassTask
from voxmill.tasks._images import Candidate, Fragments, Joining, Labelled, Prediction, Segmentation, best
from voxmill.volumes.geometry import Geometry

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
                f"task.tolerance: {self.tolerance:g} is less than a voxel, and so tolerates nothing. It is in world "
                f"units: give at least {voxel:g}."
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
        channels, chosen = prediction.volume.read(), enumerate(self._by_class(self._candidates()[0]))
        return Fragments(np.stack([self._reader(channels, n)(**own | {"min_size": 1}) for n, own in chosen]))

    def joined(self, layers: Sequence[np.ndarray]) -> np.ndarray:
        layers = layers if self.finds_objects else [(layer != 0).view(np.uint8) for layer in layers]
        if self._decoding == "argmax":
            return np.max([np.uint8(number) * layer for number, layer in enumerate(layers, start=1)], axis=0)
        return super().joined(layers)

    def choose(self, trials: Sequence[tuple[Candidate, Scores]], ranking: str) -> Candidate:
        """A class that validation lacks gets what is best for the others."""
        common, fixed = best(trials, ranking), self.decoder.by_class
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
