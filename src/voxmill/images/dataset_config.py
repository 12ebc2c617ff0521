"""The settings of a dataset."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from voxmill.errors import UserError
from voxmill.settings import (
    BaseConfig,
    LabelValue,
    Name,
    NonNegativeInt,
    OneOrMore,
    PositiveFloat,
    Sides,
    Unkeyed,
    config_error,
)
from voxmill.volumes.geometry import parse_unit

TAKEN_NAMES = (
    "raw",
    "labels",
    "mask",
    "kept",
    "evident",
    "gt",
    "target",
    "weight",
    "input",
    "output",
    "prediction",
    "gradients",
)
CLASS_ROLE = "classes."


def _known_unit(unit: str) -> str | None:
    try:
        return parse_unit(unit)
    except UserError as error:
        raise config_error(str(error)) from None


Unit = Annotated[str, AfterValidator(_known_unit)]
VoxelSize = Annotated[list[PositiveFloat], Field(min_length=2, max_length=3)]


class SourceConfig(BaseConfig):
    """An array in a file, in a folder of files, or in a download. Plain text in its place is its `path`."""

    path: str | None = None
    """FILE, FILE/ARRAY, a folder, or a pattern such as images/*.png."""
    url: str | None = None
    """A download, in place of `path`."""
    sha256: str | None = None
    """That download's checksum."""
    array: str | None = None
    """The array in a download that holds several."""

    shorthand = "path"

    @model_validator(mode="before")
    @classmethod
    def _one_file(cls, given: Any) -> Any:
        if isinstance(given, list):
            raise config_error("this is a list. Give one file, a folder, or a pattern such as images/*.tif.")
        return given

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.path and "://" in self.path:
            raise config_error("a download needs its checksum. Write {url: ..., sha256: ...}.")
        if bool(self.path) == bool(self.url) or bool(self.url) != bool(self.sha256):
            raise config_error("give a path, or {url: ..., sha256: ...}.")
        if self.sha256 and not re.fullmatch("[0-9a-fA-F]{64}", self.sha256):
            raise config_error("this is not 64 hexadecimal digits. `shasum -a 256 FILE` prints it.", key="sha256")
        return self


class PlacedSource(SourceConfig):
    """An array beside `raw`. One of another extent needs its own geometry, from its file or from here."""

    voxel_size: VoxelSize | None = None
    """Its own, if it is coarser than `raw`."""
    offset: list[float] | None = None
    """Its own place in world units, if it is a crop."""

    @property
    def is_placed(self) -> bool:
        return bool(self.voxel_size or self.offset)

    def options(self) -> dict[str, Any]:
        """What is done to its values."""
        return {name: value for name, value in self.keyed().items() if name not in PlacedSource.model_fields}


class AnnotatingSource(PlacedSource):
    """A file of labels, or of one class."""

    annotated: Annotated[Literal["all", "images", "sections", "objects"] | None, Unkeyed] = None
    """What it covers: everything, or only the images, sections or objects that it has labels for."""

    @property
    def is_partial(self) -> bool:
        return self.annotated not in (None, "all")


class LabelsSource(AnnotatingSource):
    background: OneOrMore[LabelValue] | None = None
    """The values that mean "no object", if not just 0."""
    ignore: OneOrMore[LabelValue] | None = None
    """Values that stand for "not annotated"."""
    select: OneOrMore[LabelValue] | None = None
    """The only values that are objects. All others become background."""
    connected: bool | None = None
    """Give each connected piece an id of its own. Labels that look like a mask need `true` or `false`."""
    gap: Annotated[NonNegativeInt, Field(le=32)] = 0
    """Take this many voxels off each of two objects that touch."""


class ClassSource(AnnotatingSource):
    nonzero: bool = False
    """It has several values besides 0, such as ids, and all are of the class."""


class ExtraArraySource(PlacedSource):
    directional: Annotated[bool | None, Unkeyed] = None
    """Its channels stand for directions, as affinities do, so it is never mirrored. Unless `false`, several may."""


class Phantom(BaseConfig):
    shape: Sides
    """Voxels along (z,) y, x."""
    seed: NonNegativeInt = 0
    """Another gives other data."""


class ImageDataset(BaseConfig):
    split: Literal["train", "validation", "test", "predict"] = "train"
    """What it is used for. Without validation data, a fifth of the training data is held back."""
    raw: SourceConfig | None = None
    """The images."""
    labels: LabelsSource | None = None
    """An id for each object, and 0 for none."""
    classes: Annotated[dict[Name, ClassSource], Field(max_length=64)] = {}
    """An array for each class, which is not 0 inside it: in place of `labels`, or for embeddings beside them."""
    annotates: OneOrMore[Name] | None = None
    """The classes that `labels` mark, if not all of the task's. The others are unknown here."""
    lineage: str | None = None
    """The parents of the tracks in `labels`, if not in a man_track.txt beside their frames."""
    weight: PositiveFloat | None = None
    """Its share of the training patches, relative to the other datasets'."""
    mask: PlacedSource | None = None
    """Not 0 where the labels are known."""
    arrays: dict[str, ExtraArraySource] = {}
    """Further arrays on the grid of `raw`, by the names that a model or loss asks for them."""
    phantom: Phantom | None = None
    """Generated tissue, in place of `raw` and `labels`."""
    axes: str | None = None
    """The axes of `raw` as it is stored, such as zyx, tyx, czyx or yxc."""
    voxel_size: VoxelSize | None = None
    """In the order of `axes`, without channels and time."""
    offset: list[float] | None = None
    """The first voxel's place in world units, in the same order."""
    unit: Unit | None = None
    """Of its lengths, such as nm."""
    region: dict[Literal["t", "z", "y", "x"], tuple[NonNegativeInt, NonNegativeInt]] = {}
    """Use only the voxels from `start` up to, but without, `stop`: {x: [0, 160]}."""

    @property
    def annotating(self) -> tuple[str, AnnotatingSource] | None:
        """The role and the source that say what is annotated: the labels, or else a class's file."""
        sources = [(role, own) for role, own in self.sources().items() if isinstance(own, AnnotatingSource)]
        return min(sources, key=lambda pair: pair[1].annotated is None, default=None)

    @property
    def partial_role(self) -> str | None:
        """The role of the labels, if they are annotated only in part."""
        return self.annotating[0] if self.annotating and self.annotating[1].is_partial else None

    def sources(self) -> dict[str, SourceConfig]:
        """By role."""
        classes = {CLASS_ROLE + name: source for name, source in self.classes.items()}
        named = {"raw": self.raw, "labels": self.labels, **classes, "mask": self.mask, **self.arrays}
        return {role: source for role, source in named.items() if source}

    @field_validator("arrays")
    @classmethod
    def _free_names(cls, arrays: dict[str, ExtraArraySource]) -> dict[str, ExtraArraySource]:
        for name in arrays:
            if name in TAKEN_NAMES:
                raise config_error("voxmill uses this name itself. Choose another.", name)
            if not re.fullmatch(r"[A-Za-z]\w{0,63}", name, re.ASCII):
                raise config_error("start this name with a letter, and use only letters, digits and underscores.", name)
        return arrays

    @model_validator(mode="after")
    def _has_its_arrays(self) -> Self:
        if self.phantom:
            if self.raw or self.labels or self.classes:
                raise config_error("a phantom brings its own raw and labels. Remove either it or them.")
        elif not self.raw:
            raise config_error("this is missing. Name the file that holds the image.", key="raw")
        elif not self.labels and not self.classes and self.split != "predict":
            raise config_error("this is missing. Name the file, or write `split: predict`.", key="labels")
        if self.split == "predict" and (self.labels or self.mask or self.classes or self.annotates):
            raise config_error("`split: predict` uses no labels or mask. Remove them, or write `split: test`.")
        if self.classes and self.annotates:
            raise config_error("these files say which classes are annotated. Remove `annotates`.", "classes")
        if self.lineage and (not self.labels or self.labels.connected):
            raise config_error("it needs the ids of `labels` as they are. Give those, without `connected`.", "lineage")
        annotated = {own.annotated for own in self.classes.values()} - {None}
        if len(annotated) > 1 or (len(self.classes) > 1 and "objects" in annotated):
            raise config_error(
                "its files share one mask, so they need the same `annotated`, and not `objects`. "
                "Give a dataset for each class.",
                "classes",
            )
        if self.labels and any(own.annotated for own in self.classes.values()):
            raise config_error("the labels say what is annotated. Move `annotated` there.", "classes")
        if self.weight and self.split != "train":
            raise config_error("only training data are drawn by weight. Remove it.", "weight")
        return self
