"""What every task is."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np

from voxmill.errors import UserError
from voxmill.metrics.scorer import Layers, Measure, Scores, cost
from voxmill.sampling.item import Annotation, Item
from voxmill.settings import BaseConfig, Derived
from voxmill.targets.labels import LabelStatistics
from voxmill.volumes.box import Box, Point, halve_to_fit
from voxmill.volumes.flip_transpose import AxisGroups, FlipTranspose, swappable_axes
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.tiling import Clips
from voxmill.volumes.volume import Volume

if TYPE_CHECKING:
    from torch import Tensor, nn


class Task(BaseConfig):
    """A task's fields are its section of the config.

    Planning imports tasks, so they import torch and the like only inside the methods that need them.
    """

    kind: str

    data: ClassVar[Literal["images", "events"]]
    """What it learns from. That decides the rest of the config, and names the folders that plan and do its jobs."""
    version: ClassVar[int]
    """Raise it when the same settings give other targets, or a default changes."""

    def activate(self, output: "Tensor") -> "Tensor":
        """The network's output as a prediction."""
        return output


# What the stages ask of a task on images.


# Every candidate decodes these voxels of an item again.
VOXELS_TUNED_ON = 2**21
# Of a prediction, with all its channels.
VALUES_DECODED_AT_ONCE = 2**25
USUAL_WIDTH = 16
# Candidates whose scores differ by less than this are tied.
TIED_WITHIN = 0.002
# The least size of an object that the labels suggest is this share of their lower quartile.
SUGGESTED_SIZE = 0.25
SIZE_FACTORS = (1, 1 / 2, 2, 1 / 4, 3, 1 / 8)
Candidate = dict[str, Any]
"""One value for each setting of a decoder."""


class Prediction(NamedTuple):
    volume: Volume
    clips: Clips | None = None
    """If the network saw clips. The volume then has the task's channels for each of their layers."""


class Segmentation(NamedTuple):
    volume: Volume
    parents: Mapping[int, int] = {}

    @staticmethod
    def of(values: Any, prediction: Prediction, parents: Mapping[int, int] | None = None) -> "Segmentation":
        return Segmentation(Volume.of(values, prediction.volume.geometry), parents or {})


class Joining(NamedTuple):
    """How the fragments of blocks become objects."""

    context: Point
    """What is decoded with a block, on each side."""
    min_sizes: Sequence[int]
    """Of the whole objects, in each layer."""
    threshold: float = 0.5
    absorb: bool = False
    """Whether smaller ones join a neighbour, if they have one."""
    ceiling: float = 1
    """On the mean between two fragments of one block. Below the threshold, they are merged only through others."""
    voxels_per_mb: int = 10_000_000
    """Of the graph of the whole, as a guess."""


class Fragments(NamedTuple):
    layers: np.ndarray
    affinities: np.ndarray | None = None
    """With the next voxel along each axis. Without them, fragments are merged where the blocks agree on that."""


class Labelled(NamedTuple):
    """A dataset's labels, once they have been counted."""

    name: str
    split: str
    files: str
    annotation: Annotation
    options: Mapping[str, Any]
    label_statistics: LabelStatistics
    sizes: Mapping[str, Sequence[int]] = {}
    """The voxels of a sample of its objects, by class. Only training data have them."""


class Extent(NamedTuple):
    """Of a class, or of all objects, in the training labels."""

    share: float
    width: float
    """The mean length of a row within it, in world units: one and a half radii of a disc."""

    @staticmethod
    def of(geometry: Geometry, voxels: int, rows: int, known: int) -> "Extent":
        return Extent(voxels / max(known, 1), voxels / max(rows, 1) * geometry.voxel_size[-1])


class ImageTask(Task):
    """What is not abstract suits objects of no particular class."""

    data = "images"

    # Settings and data

    def check(self, geometry: Geometry) -> None:
        """Raise a `UserError` if the settings do not fit such data."""

    def check_annotation(self, dataset: str, annotation: Annotation, options: Mapping[str, Any]) -> None:
        """The same for what the config says of a dataset's labels."""
        if annotation.only is not None:
            setting = "classes" if annotation.files else "annotates"
            raise UserError("this task has no classes. Give `labels` alone.", key=f"datasets.{dataset}.{setting}")

    def check_labels(self, labels: Labelled) -> None:
        """Raise a `UserError` if the values of a dataset's labels do not fit the settings."""

    def label_reading(self, geometry: Geometry) -> list[Any]:
        """Return all that the checks and the statistics of labels depend on."""
        flags = [self.learns_from_labels, self.needs_ids, self.finds_objects, self.finds_tracks(geometry)]
        return [self.keyed().get("classes"), flags]

    def learns_from_single_sections(self, is_swapped: bool) -> bool:
        """Whether annotated sections without neighbours suffice. `is_swapped` says if their axis is, with another."""
        return True

    def derive(self, geometry: Geometry, labels: Sequence[Labelled] = ()) -> dict[str, Derived]:
        """Values for the settings that may be `auto`, by dotted key. The methods below may rely on having them.

        `labels` are those for training and validation. Planning has none yet, and only needs the keys to be right.
        """
        return {}

    def extents(self, geometry: Geometry, labels: Sequence[Labelled]) -> dict[str, Extent]:
        """By class."""
        counted = LabelStatistics.merge(own.label_statistics for own in labels if own.split == "train")
        return {"": Extent.of(geometry, counted.foreground, counted.runs, counted.voxels)}

    def narrowest(self, geometry: Geometry, labels: Sequence[Labelled]) -> Derived:
        """The width that other lengths follow. Before the labels are counted, it is a usual one."""
        name, extent = min(self.extents(geometry, labels).items(), key=lambda pair: pair[1].width)
        width = extent.width or USUAL_WIDTH * min(geometry.spacing)
        length = f"{width:.3g} {geometry.unit or 'units'} ({width / min(geometry.spacing):.3g} voxels)"
        return Derived(width, f"{name or 'an object'} is {length} wide on average")

    def least_sizes(self, labels: Sequence[Labelled]) -> Derived:
        """Return the candidates for a decoder's `min_size`, starting with the one that the training labels suggest."""
        by_class = ([size for own in labels for size in own.sizes.get(name, ())] for name in self.class_names)
        quartiles = sorted(float(np.percentile(sizes, 25)) for sizes in by_class if sizes) or [float(USUAL_WIDTH)]
        suggested = dict.fromkeys([quartiles[0], quartiles[-1]])
        sizes = [float(f"{SUGGESTED_SIZE * size * factor:.2g}") for size in suggested for factor in SIZE_FACTORS]
        reason = f"three quarters of the labelled objects have over {quartiles[0]:.0f} voxels; ties go to the first"
        return Derived(list(dict.fromkeys(map(round, sizes))), reason)

    # Training

    @abstractmethod
    def target_settings(self) -> dict[str, Any]:
        """The settings that the stored targets depend on."""

    @abstractmethod
    def channel_names(self, geometry: Geometry) -> list[str]:
        """Of the network's output."""

    def target_names(self, geometry: Geometry) -> list[str]:
        """The channels that have a target and a weight."""
        return self.channel_names(geometry)

    def signed(self, geometry: Geometry) -> list[bool]:
        """Which of those go from −1 to 1, and not from 0."""
        return [False] * len(self.target_names(geometry))

    def members(self, item: Item, box: Box) -> np.ndarray:
        """For each class, the voxels that are known to be of it."""
        return item.read_labels(box)[0][None] != 0

    def context(self, geometry: Geometry) -> Point:
        """How far from a voxel the labels lie that its targets depend on."""
        return (0,) * geometry.ndim

    @abstractmethod
    def targets(self, item: Item, box: Box) -> dict[str, np.ndarray]:
        """The arrays to store for one block. They must not depend on how the item is cut into blocks."""

    def count(self, stored: dict[str, np.ndarray]) -> np.ndarray:
        """The class counts of one block of stored targets. They are summed over the training set."""
        return np.zeros(0, int)

    def check_counts(self, dataset: str, counts: np.ndarray) -> None:
        """Raise a `UserError` if a dataset with those counts would teach nothing."""

    def swappable(self, geometry: Geometry) -> AxisGroups:
        return swappable_axes(geometry.spacing)

    @abstractmethod
    def patch(self, item: Item, box: Box, turn: FlipTranspose) -> tuple[np.ndarray, np.ndarray]:
        """The target that the turned labels would give in the turned box, and where it is known."""

    def weights(self, target: np.ndarray, known: np.ndarray, counts: np.ndarray, geometry: Geometry) -> np.ndarray:
        """The loss weights of a batch of patches."""
        return known.astype(np.float32)

    @abstractmethod
    def loss(self, geometry: Geometry) -> "nn.Module": ...

    # Prediction and decoding

    def mirror_reach(self) -> Point | int:
        """How far `unmirror` moves a value."""
        return 0

    def unmirror(self, prediction: np.ndarray, mirrored: Sequence[bool]) -> np.ndarray:
        """What a prediction on mirrored data, turned back like an image, says of the data; NaN where nothing."""
        return prediction

    @abstractmethod
    def decoded_at_once(self) -> int:
        """An item of more voxels is decoded in blocks."""

    @abstractmethod
    def decode(self, prediction: Prediction) -> Iterator[tuple[Candidate, Segmentation]]:
        """Each candidate setting of the decoder, with the segmentation that it gives."""

    def joining(self, geometry: Geometry) -> Joining | None:
        """Nothing, if each voxel is decoded on its own."""
        return None

    def fragments(self, prediction: Prediction) -> Fragments:
        """Of a block with its context, by the first candidate."""
        return Fragments(np.stack([*self.layers(next(self.decode(prediction))[1].volume.read()).values()]))

    def joined(self, layers: Sequence[np.ndarray]) -> np.ndarray:
        """The segmentation with those ids in its layers."""
        return np.stack(layers) if len(layers) > 1 else layers[0]

    def tuning_part(self, prediction: Prediction) -> Point:
        """The shape of the parts of an item, of which the best labelled are tuned on."""
        return halve_to_fit(prediction.volume.shape, VOXELS_TUNED_ON)

    def may_choose(self, candidate: Candidate, lineages: Sequence[Mapping[int, int] | None]) -> bool:
        """Whether validation data may choose a candidate. Each of their items has its parents, or no lineage."""
        return True

    def choose(self, trials: Sequence[tuple[Candidate, Scores]], ranking: str) -> Candidate:
        return best(trials, ranking)

    def with_decoder(self, chosen: Candidate) -> Self:
        """The task with that candidate alone."""
        return self

    def views(self, section: np.ndarray, geometry: Geometry) -> dict[str, np.ndarray]:
        """Pictures of one section of a prediction that say more than its channels: one or three channels, 0 to 1."""
        return {}

    # Scores

    @property
    def class_names(self) -> list[str]:
        return [""]

    @property
    def finds_objects(self) -> bool:
        """Whether a segmentation holds ids."""
        return True

    @property
    def learns_from_labels(self) -> bool:
        return True

    @property
    def needs_ids(self) -> bool:
        """Whether it takes each value of the labels for one object."""
        return self.learns_from_labels and self.finds_objects and not self.learns_regions

    @property
    def needs_background(self) -> bool:
        """Whether it must see voxels that are far from any object."""
        return self.learns_from_labels

    def has_class_of(self, value: int) -> bool:
        """Whether that value of the labels belongs to a class."""
        return False

    @property
    def learns_regions(self) -> bool:
        """Whether its targets are of classes alone, whatever a decoder makes of them."""
        return False

    def finds_tracks(self, geometry: Geometry) -> bool:
        """Whether those are of tracks through time. Then the network predicts clip by clip, as it was trained."""
        return False

    @abstractmethod
    def ranking(self, geometry: Geometry) -> str:
        """The score that tunes the decoder and ranks the runs."""

    @abstractmethod
    def measures(self, geometry: Geometry) -> list[Measure]: ...

    @property
    def numbers_its_truth(self) -> bool:
        """Whether the true objects are connected pieces, whose ids `truth` makes up for each box."""
        return False

    def truth(self, item: Item, box: Box) -> Layers:
        """What `layers` would give for a perfect segmentation, for the classes that are annotated."""
        return {"": item.read_labels(box)[0]}

    def layers(self, segmentation: np.ndarray) -> Layers:
        return {"": segmentation}


def best(trials: Sequence[tuple[Candidate, Scores]], score: str) -> Candidate:
    """Return the first candidate that ties with the best, or nothing if the score is absent.

    Candidates are listed with the likeliest first, and validation data must show that a later one is better. One
    object more or less shows nothing.
    """
    costs = [(candidate, cost(score, value)) for candidate, scores in trials if (value := scores[score]) is not None]
    if not costs:
        return {}
    objects = trials[0][1].get(score.replace("ap50", "true_objects", 1)) if score.startswith("ap50") else None
    margin = max(TIED_WITHIN, 1 / (objects + 1) + 1e-9) if objects else TIED_WITHIN
    least = min(own for _, own in costs)
    return next(candidate for candidate, own in costs if own <= least + margin)
