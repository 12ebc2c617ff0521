"""The decoder of the embedding task: its candidates, for objects and for tracks."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
from pydantic import Field, field_validator

from voxmill.decoding.embeddings import EmbeddingSpace
from voxmill.errors import UserError
from voxmill.metrics.instances import DENSE, OBJECTS
from voxmill.metrics.scorer import Layers, Measure, Scores
from voxmill.metrics.tracks import TRACKS
from voxmill.sampling.item import Annotation, Item
from voxmill.settings import (
    Auto,
    BaseConfig,
    CandidateGrid,
    Derived,
    Name,
    NonNegativeInt,
    OneOrMore,
    PositiveFloat,
    Share,
    Unkeyed,
    config_error,
    fitted_length,
    world_length,
)
from voxmill.tasks._base import (
    VALUES_DECODED_AT_ONCE,
    Candidate,
    ImageTask,
    Joining,
    Labelled,
    Prediction,
    Segmentation,
)
from voxmill.volumes.box import Box, Point, halve_to_fit, round_up
from voxmill.volumes.flip_transpose import FlipTranspose
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.ids import Overlaps

if TYPE_CHECKING:
    from torch import Tensor, nn

# Shares of `scale`, which is about three radii.
DISTANCES = [0.6, 1.0, 0.0]
SMALLEST_SIDES = [0.1, 0.2, 0.14, 0.05]


class EmbeddingDecoder(CandidateGrid):
    """Each setting is one value or several candidates; validation data choose among all combinations."""

    foreground: OneOrMore[Share] = [0.5, 0.35, 0.65]
    """Voxels whose foreground is above this are clustered."""
    seediness: OneOrMore[Share] = [0.8, 0.9, 0.5, 0.2]
    """No cluster is seeded below this."""
    recentre: OneOrMore[Annotated[NonNegativeInt, Field(le=20)]] = [3]
    """How often a cluster moves to the mean of its voxels before it takes them. STEm-Seg's stays at its seed."""
    leftovers: OneOrMore[Annotated[float, Field(ge=1e-6, le=0.5)]] = [0.3]
    """A voxel that no seed takes joins its nearest cluster, where its `p` is above this."""
    min_size: Auto[OneOrMore[NonNegativeInt]] = None
    """An object has at least this many voxels; in a video, in each frame. The default follows `scale`."""
    lasting: OneOrMore[NonNegativeInt] = [2, 1, 0]
    """A cluster that is in pieces for this many frames in a row is split; with 0, never."""
    distance: Auto[OneOrMore[Annotated[float, Field(ge=0)]]] = None
    """In world units, how far a new track can be from its parent or its earlier part: 0, 0.6 or 1 times `scale`."""
    gap: Annotated[NonNegativeInt, Field(le=100)] = 2
    """That track may have been lost for this many frames. It is one value, since no score rewards it."""
    divisions: bool = True
    """Whether tracks get parents."""

    def of_tracks(self) -> list[str]:
        """The keys of those that were given and are only for a video."""
        return [f"decoder.{name}" for name in self.keyed() if name in ("lasting", "distance", "gap", "divisions")]


def decode_objects(
    prediction: Prediction, space: EmbeddingSpace, decoder: EmbeddingDecoder, scale: float
) -> Iterator[tuple[Candidate, Segmentation]]:
    from voxmill.decoding.clusters import Foreground

    values = prediction.volume.read()
    sizes = decoder.min_size or _sizes(space.steps)
    for threshold in decoder.foreground:
        foreground = Foreground(values, space, threshold)
        for candidate in _grid(
            seediness=decoder.seediness, recentre=decoder.recentre, leftovers=decoder.leftovers, min_size=sizes
        ):
            ids = foreground.clusters(**candidate)
            votes = [np.bincount(ids.ravel(), channel.ravel()) for channel in space.split(values).classes]
            segments = _by_class(ids, np.array(votes)).astype(np.uint64)
            yield {"foreground": threshold} | candidate, Segmentation.of(segments, prediction)


def decode_tracks(
    prediction: Prediction, space: EmbeddingSpace, decoder: EmbeddingDecoder, scale: float
) -> Iterator[tuple[Candidate, Segmentation]]:
    from voxmill.decoding.clusters import Foreground
    from voxmill.decoding.tracking import Painted, chain_clips, follow

    assert prediction.clips
    sizes = decoder.min_size or _sizes(space.steps[1:])[:2]
    seeding = _grid(seediness=decoder.seediness, recentre=decoder.recentre, leftovers=decoder.leftovers, min_size=sizes)
    distances = decoder.distance or [float(f"{share * scale:.3g}") for share in DISTANCES]

    fixed = decoder.model_dump(include={"gap", "divisions"})

    def cluster(clip: np.ndarray) -> Iterator[np.ndarray]:
        for threshold in decoder.foreground:
            foreground = Foreground(clip, space, threshold)
            yield from (foreground.clusters(**candidate) for candidate in seeding)

    clusterings: list[Candidate] = [
        {"foreground": threshold} | own for threshold in decoder.foreground for own in seeding
    ]
    for clustering, pieces in zip(clusterings, chain_clips(prediction.volume, prediction.clips, space, cluster)):
        for following in _grid(lasting=decoder.lasting, distance=distances):
            tracks, parents = follow(pieces.frames, clustering["min_size"], **following, **fixed)
            columns = np.concatenate([frame.votes for frame in pieces.frames]).T
            votes = np.array([np.bincount(np.concatenate(tracks), column) for column in columns])
            painted = Painted(pieces, [_by_class(ids, votes) for ids in tracks])
            yield clustering | following, Segmentation.of(painted, prediction, parents)


def _grid(**options: list[Any]) -> list[Candidate]:
    return [dict(zip(options, values)) for values in itertools.product(*options.values())]


def _sizes(steps: Any) -> list[int]:
    return list(dict.fromkeys(round(np.prod(np.maximum(side / np.array(steps), 1))) for side in SMALLEST_SIDES))


def _by_class(ids: np.ndarray, votes: np.ndarray) -> np.ndarray:
    """With several classes, a channel for each. `votes` is `(classes, ids)`."""
    if len(votes) < 2:
        return ids
    classes = votes[:, ids].argmax(axis=0)
    return np.stack([ids * (classes == number) for number in range(len(votes))])


# Objects, or their tracks through a video, as clusters of embeddings (STEm-Seg; Athar et al., ECCV 2020).


Factor = Annotated[float, Field(ge=0)]
# In the finest voxels: the least, a usual value and the most.
SCALES = (1, 32, 4096)
DERIVED_SCALES = (2, 2048)
# Three radii of a disc.
WIDTHS_PER_SCALE = 2
LEAST_SHARE = 0.05
FRAMES_TUNED_ON = 32
VIDEO_VOXELS_TUNED_ON = 2**23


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
            raise UserError("these data have no time. Remove it, or give `axes: tyx`.", key=f"task.{of_time[0]}")

    def check_annotation(self, dataset: str, annotation: Annotation, options: Mapping[str, Any]) -> None:
        if not self.classes and annotation.only and not annotation.files:
            super().check_annotation(dataset, annotation, options)
        if annotation.files and not annotation.beside_ids:
            raise UserError("this is missing. Embeddings need an id for each object.", key=f"datasets.{dataset}.labels")
        if set(annotation.files) != set(self.classes or ()):
            raise UserError(
                f"it has {', '.join(annotation.files) or 'none'}, and task.classes has "
                f"{', '.join(self.classes or ['none'])}. Give the dataset a file for each class that the task names.",
                key=f"datasets.{dataset}.classes",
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
        bits = item.classes.read(box)
        files = item.annotation.files
        return objects & np.stack([bits & np.uint64(1 << files.index(name)) != 0 for name in self.classes])

    def targets(self, item: Item, box: Box) -> dict[str, np.ndarray]:
        """The loss takes the labels themselves."""
        return {}

    def patch(self, item: Item, box: Box, turn: FlipTranspose) -> tuple[np.ndarray, np.ndarray]:
        labels, mask = item.read_labels(box)
        classes = self.members(item, box)[: len(self.classes or ())]
        target = np.stack([labels != 0, *classes])
        known = np.stack([mask, *[classes.any(axis=0)] * len(classes)])
        return turn.apply(target).astype(np.float32), turn.apply(known)

    def weights(self, target: np.ndarray, known: np.ndarray, counts: np.ndarray, geometry: Geometry) -> np.ndarray:
        """The classes weigh as much in a sample as its foreground does, though only its objects have one."""
        weights = known.astype(np.float32)
        weights[:, 1:] /= weights[:, 1:].mean(axis=tuple(range(2, known.ndim)), keepdims=True).clip(min=LEAST_SHARE)
        return weights

    def loss(self, geometry: Geometry) -> "nn.Module":
        from voxmill.losses import SpatialEmbeddingLoss
        from voxmill.losses.embedding import OffsetLoss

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
        labels = item.read_labels(box)[0]
        layers = {}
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
