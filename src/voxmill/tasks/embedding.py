"""Objects, or their tracks through a video, as clusters of embeddings (STEm-Seg; Athar et al., ECCV 2020)."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
from pydantic import Field, field_validator

from voxmill.decoding.embeddings import EmbeddingSpace
from voxmill.errors import UserError
from voxmill.metrics.instances import DENSE
from voxmill.metrics.objects import OBJECTS
from voxmill.metrics.pair import Measure
from voxmill.metrics.scorer import Layers, Scores
from voxmill.metrics.tracks import TRACKS
from voxmill.sampling.item import Annotation, Item
from voxmill.settings import (
    Auto,
    BaseConfig,
    Derived,
    Name,
    OneOrMore,
    PositiveFloat,
    Unkeyed,
    config_error,
    fitted_length,
    world_length,
)
from voxmill.tasks._clustering import EmbeddingDecoder, decode_objects, decode_tracks
from voxmill.tasks._images import (
    VALUES_DECODED_AT_ONCE,
    Candidate,
    ImageTask,
    Joining,
    Labelled,
    Prediction,
    Segmentation,
)
from voxmill.volumes.box import Box, Point, halve_to_fit, round_up
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.ids import Overlaps
from voxmill.volumes.turn import FlipTranspose

if TYPE_CHECKING:
    from torch import Tensor, nn

Factor = Annotated[float, Field(ge=0)]
# In the finest voxels: the least, a usual value and the most.
SCALES, DERIVED_SCALES = (1, 32, 4096), (2, 2048)
# Three radii of a disc.
WIDTHS_PER_SCALE = 2
LEAST_SHARE = 0.05
FRAMES_TUNED_ON, VIDEO_VOXELS_TUNED_ON = 32, 2**23


class Factors(BaseConfig):
    """On the terms of the loss."""

    lovasz: Factor = 1
    """On that term of the loss."""
    smoothness: Factor = 10
    """On that term of the loss."""
    seediness: Factor = 1
    """On that term of the loss."""
    embedding: Factor = 1
    """On the sum of those three."""
    foreground: Factor = 1
    """On that cross-entropy."""
    classes: Factor = 1
    """On that cross-entropy."""


class Embedding(ImageTask):
    scale: Auto[PositiveFloat] = None
    """A voxel's coordinate is its position over this, in world units."""
    time_scale: Annotated[float, Field(ge=0.1)] = 8
    """The same for time, in frames."""
    free_stds: Annotated[list[Annotated[float, Field(ge=1e-3)]], Field(max_length=16)] = []
    """One more dimension for each, with no coordinate and this standard deviation."""
    classes: Annotated[OneOrMore[Name], Field(max_length=64)] | None = None
    """Also tell these apart. Each dataset then has a file for each, beside its labels."""
    factors: Factors = Factors()
    ignored_as_background: bool = False
    """Push the embeddings of voxels that are not annotated away from the objects, as STEm-Seg does."""
    learn_from_empty: bool = False
    """A sample without objects teaches the seediness too."""
    decoder: Annotated[EmbeddingDecoder, Unkeyed] = EmbeddingDecoder()

    version = 1

    @field_validator("classes")
    @classmethod
    def _each_once(cls, names: list[str] | None) -> list[str] | None:
        if names and len(set(names)) < len(names):
            raise config_error("a name occurs twice. Give each class its own.")
        return names

    def check(self, geometry: Geometry) -> None:
        world_length("task.scale", self.scale, min(geometry.spacing), SCALES)
        of_time = [*self.keyed().keys() & {"time_scale"}, *self.decoder.of_tracks()]
        if of_time and not self.finds_tracks(geometry):
            raise UserError(f"task.{of_time[0]}: these data have no time. Remove it, or give `axes: tyx`.")

    def check_annotation(self, dataset: str, annotation: Annotation, options: Mapping[str, Any]) -> None:
        if not self.classes and annotation.only and not annotation.files:
            super().check_annotation(dataset, annotation, options)
        if annotation.files and not annotation.beside_ids:
            raise UserError(f"datasets.{dataset}.labels: this is missing. Embeddings need an id for each object.")
        if set(annotation.files) != set(self.classes or ()):
            raise UserError(
                f"datasets.{dataset}.classes: it has {', '.join(annotation.files) or 'none'}, and task.classes has "
                f"{', '.join(self.classes or ['none'])}. Give the dataset a file for each class that the task names."
            )

    def derive(self, geometry: Geometry, labels: Sequence[Labelled] = ()) -> dict[str, Derived]:
        width, wide = self.narrowest(geometry, labels)
        scale = fitted_length(WIDTHS_PER_SCALE * width, min(geometry.spacing), *DERIVED_SCALES)
        return {"scale": Derived(scale, f"twice the width: {wide}")}

    def learns_from_single_sections(self, is_swapped: bool) -> bool:
        return False

    def target_settings(self) -> dict[str, Any]:
        return {"kind": self.kind, "classes": self.classes}

    def channel_names(self, geometry: Geometry) -> list[str]:
        offsets, bandwidths = ([f"{kind} {axis}" for axis in geometry.axes] for kind in ("offset", "bandwidth"))
        free = [f"free {number}" for number in range(len(self.free_stds))]
        return [*offsets, *free, *bandwidths, "seediness", *self.target_names(geometry)]

    def target_names(self, geometry: Geometry) -> list[str]:
        return ["foreground", *(f"class {name}" for name in self.classes or ())]

    def members(self, item: Item, box: Box) -> np.ndarray:
        objects = super().members(item, box)
        if not self.classes or not item.classes:
            return objects
        bits, files = item.classes.read(box), item.annotation.files
        return objects & np.stack([bits & np.uint64(1 << files.index(name)) != 0 for name in self.classes])

    def targets(self, item: Item, box: Box) -> dict[str, np.ndarray]:
        """The loss takes the labels themselves."""
        return {}

    def patch(self, item: Item, box: Box, turn: FlipTranspose) -> tuple[np.ndarray, np.ndarray]:
        labels, mask = item.read_labels(box)
        classes = self.members(item, box)[: len(self.classes or ())]
        target, known = np.stack([labels != 0, *classes]), np.stack([mask, *[classes.any(axis=0)] * len(classes)])
        return turn.apply(target).astype(np.float32), turn.apply(known)

    def weights(self, target: np.ndarray, known: np.ndarray, counts: np.ndarray, geometry: Geometry) -> np.ndarray:
        """The classes weigh as much in a sample as its foreground does, though only its objects have one."""
        weights = known.astype(np.float32)
        weights[:, 1:] /= weights[:, 1:].mean(axis=tuple(range(2, known.ndim)), keepdims=True).clip(min=LEAST_SHARE)
        return weights

    def loss(self, geometry: Geometry) -> "nn.Module":
        from voxmill.losses import SpatialEmbeddingLoss
        from voxmill.losses.offsets import OffsetLoss

        factors = self.factors
        spatial = SpatialEmbeddingLoss(
            geometry.ndim + len(self.free_stds),
            self.free_stds,
            **factors.model_dump(include={"lovasz", "smoothness", "seediness"}),
            weight=factors.embedding,
            ignored_as_background=self.ignored_as_background,
            learn_from_empty=self.learn_from_empty,
        )
        return OffsetLoss(spatial, self._space(geometry).steps, factors.foreground, factors.classes)

    def activate(self, output: "Tensor") -> "Tensor":
        import torch

        classes = len(self.classes or ())
        as_they_are, binary, exclusive = output.split([output.shape[1] - 2 - classes, 2, classes], dim=1)
        return torch.cat([as_they_are, binary.sigmoid(), exclusive.softmax(1)], dim=1)

    def unmirror(self, prediction: np.ndarray, mirrored: Sequence[bool]) -> np.ndarray:
        result = prediction.copy()
        result[np.flatnonzero(mirrored)] *= -1
        # Nothing ties an object's free dimensions to those of its mirror image.
        result[len(mirrored) : len(mirrored) + len(self.free_stds)] = np.nan
        return result

    def decoded_at_once(self) -> int:
        return 2 * VALUES_DECODED_AT_ONCE // (7 + len(self.free_stds) + len(self.class_names))

    def joining(self, geometry: Geometry) -> Joining:
        """`scale` is about three radii, so an object that reaches into a block is seen whole."""
        assert self.scale
        return Joining(tuple(math.ceil(self.scale / size) for size in geometry.spacing), [0] * len(self.class_names))

    def decode(self, prediction: Prediction) -> Iterator[tuple[Candidate, Segmentation]]:
        assert self.scale
        decode = decode_tracks if prediction.clips else decode_objects
        return decode(prediction, self._space(prediction.volume.geometry), self.decoder, self.scale)

    def tuning_part(self, prediction: Prediction) -> Point:
        if not prediction.clips:
            return super().tuning_part(prediction)
        frames, *plane = prediction.volume.shape
        (length,) = round_up([min(frames, FRAMES_TUNED_ON)], [prediction.clips.length])
        return (length, *halve_to_fit(plane, VIDEO_VOXELS_TUNED_ON // length))

    def may_choose(self, candidate: Candidate, lineages: Sequence[Mapping[int, int] | None]) -> bool:
        """A distance of 0 turns all divisions off, which takes a lineage that says that there are none."""
        has_no_divisions = all(parents == {} for parents in lineages)
        return candidate.get("distance") != 0 or self.decoder.distance is not None or has_no_divisions

    def choose(self, trials: Sequence[tuple[Candidate, Scores]], ranking: str) -> Candidate:
        return super().choose(trials, ranking) or trials[0][0]

    def with_decoder(self, chosen: Candidate) -> Self:
        return self.model_copy(update={"decoder": EmbeddingDecoder(**self.decoder.keyed() | chosen)})

    def views(self, section: np.ndarray, geometry: Geometry) -> dict[str, np.ndarray]:
        space = self._space(geometry)
        return {"embeddings": space.colours(section), "seediness": space.split(section).seediness[None]}

    @property
    def class_names(self) -> list[str]:
        return self.classes or [""]

    def finds_tracks(self, geometry: Geometry) -> bool:
        return "t" in geometry.axes

    def ranking(self, geometry: Geometry) -> str:
        return "op_ctb" if self.finds_tracks(geometry) else "ap50"

    def measures(self, geometry: Geometry) -> list[Measure]:
        return [TRACKS] if self.finds_tracks(geometry) else [OBJECTS, *[DENSE] * (not self.classes)]

    def truth(self, item: Item, box: Box) -> Layers:
        """An object is of the class that holds more than half of it."""
        labels, layers = item.read_labels(box)[0], {}
        if not self.classes or not item.classes:
            return {self.class_names[0]: labels}
        for name, members in zip(self.classes, self.members(item, box)):
            overlaps = Overlaps.of(labels, members)
            layers[name] = labels * np.isin(
                labels, overlaps.truth[overlaps.found & (2 * overlaps.voxels > overlaps.sizes()[0])]
            )
        return layers

    def layers(self, segmentation: np.ndarray) -> Layers:
        return dict(zip(self.class_names, segmentation if len(self.class_names) > 1 else [segmentation]))

    def _space(self, geometry: Geometry) -> EmbeddingSpace:
        assert self.scale, "derive() comes first"
        scales = [self.time_scale if axis == "t" else self.scale for axis in geometry.axes]
        return EmbeddingSpace(np.divide(geometry.voxel_size, scales).tolist(), self.free_stds)


TASK = Embedding
