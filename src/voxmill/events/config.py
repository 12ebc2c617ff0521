"""What events add to an experiment, its model and its training."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from voxmill.config.experiment import Experiment
from voxmill.config.model import Depth, ModelConfig, ModelFamily, Width
from voxmill.config.training import BatchSize, TrainingConfig
from voxmill.settings import (
    BaseConfig,
    Name,
    NonNegativeInt,
    OneOrMore,
    PositiveInt,
    SchemaAlternative,
    Share,
    Unkeyed,
    config_error,
)
from voxmill.tasks.events import Events
from voxmill.volumes.box import Point

if TYPE_CHECKING:
    from torch import nn

FilePatterns = OneOrMore[Annotated[str, Field(min_length=1)]]
ALL_INPUTS = "*"


class Toy(BaseConfig):
    events: Annotated[PositiveInt, Field(le=10**6)]
    """How many."""
    seed: NonNegativeInt = 0
    """Another gives other data."""


class Region(BaseConfig):
    """A part of each file."""

    rows: tuple[NonNegativeInt, NonNegativeInt | None] | None = None
    """From the first up to, but without, the second; `end` is the file's."""
    share: tuple[Share, Share] | None = None
    """The same in shares of each file's rows."""

    @field_validator("rows", mode="before")
    @classmethod
    def _to_the_end(cls, given: Any) -> Any:
        return [given[0], None] if isinstance(given, list) and given[1:] == ["end"] else given

    @model_validator(mode="after")
    def _one_span(self) -> Self:
        if not (span := self.rows or self.share) or (self.rows and self.share):
            raise config_error("give either {rows: [START, STOP]} or {share: [0, 0.8]}.")
        if span[1] is not None and span[0] >= span[1]:
            raise config_error(f"{list(span)} holds no row. Give the start, then the stop.")
        return self

    def of(self, rows: int) -> tuple[int, int]:
        if self.share:
            return math.floor(self.share[0] * rows + 0.5), math.floor(self.share[1] * rows + 0.5)
        assert self.rows
        return self.rows[0], self.rows[1] or rows


class EventDataset(BaseConfig):
    split: Literal["train", "validation", "test", "predict"] = "train"
    """What it is used for. Without validation data, a fifth of the training data is held back."""
    files: Annotated[dict[str, FilePatterns], SchemaAlternative('{"type": ["string", "array"]}')] = {}
    """Files, folders or patterns, for all inputs or by input; or a TOML list of OrcaNet's."""
    toy: Toy | None = None
    """Generated tracks and showers, in place of files."""
    region: Region | None = None
    """A part of each file."""

    @field_validator("files", mode="before")
    @classmethod
    def _for_all_inputs(cls, given: Any) -> Any:
        return given if isinstance(given, dict) else {ALL_INPUTS: given}

    @model_validator(mode="after")
    def _has_events(self) -> Self:
        if self.toy and self.files:
            raise config_error("a toy detector brings its own events. Remove either it or `files`.")
        if not self.toy and not self.files:
            raise config_error("this is missing. Name the HDF5 files, or a pattern such as data/*.h5.", "files")
        return self

    @classmethod
    def _way_out(cls, key: str) -> str:
        if re.fullmatch("raw|labels|inputs?|list|paths?", key):
            return 'Events are given as "files", or by input as `files: {NAME: data/*.h5}`.'
        return super()._way_out(key)


@dataclass(frozen=True)
class EventModelFamily(ModelFamily):
    """A kind of built-in network for events."""

    build: Callable[["EventModelConfig", list[Point], int], "nn.Module"]
    """Takes the settings, the shape of each input and the number of outputs, and returns the network."""


def _build_cnn(settings: "EventModelConfig", shapes: list[Point], outputs: int) -> "nn.Module":
    from voxmill.models.cnn import EventCNN

    return EventCNN(shapes, outputs, settings.width, settings.depth, settings.features, settings.dropout)


FAMILIES = {"cnn": EventModelFamily(settings=("width", "depth", "features", "dropout"), build=_build_cnn)}


class EventModelConfig(ModelConfig):
    kind: str = "cnn"
    """`cnn`, an import path, or a file that torch.export saved."""
    width: Width = 16
    """The feature maps at the first level of each branch; they double with each of the next three."""
    depth: Depth = None
    """The levels of each branch."""
    features: Annotated[PositiveInt, Field(le=8192)] = 128
    """The width of the dense layers."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0
    """Between them."""

    families: ClassVar[Mapping[str, EventModelFamily]] = FAMILIES


class EventTrainingConfig(TrainingConfig):
    batch_size: BatchSize = 64
    """The events of one iteration, over all devices and all that is accumulated."""
    zero_centre: bool = True
    """Subtract the mean image of the training events."""
    shuffle: bool = True
    """Mix the events in each pass over them."""
    shuffle_mib: PositiveInt = 1024
    """This much of the events is mixed at a time; at most half of `memory_mib`."""

    @model_validator(mode="after")
    def _pools_fit(self) -> Self:
        if self.shuffle and self.memory_mib < 2 * self.shuffle_mib:
            raise config_error(
                f"{self.memory_mib} cannot hold what is being shuffled. Give at least twice `shuffle_mib`, which is "
                f"{self.shuffle_mib}, or lower that.",
                "memory_mib",
            )
        return self


class EventPredictionConfig(BaseConfig):
    export: OneOrMore[Literal["hdf5"]] | None = None
    """Also write the tables in this format."""


class EventExperiment(Experiment):
    datasets: Annotated[dict[Name, EventDataset], Field(min_length=1), Unkeyed]
    """Keys hold the data themselves, not their names and paths."""
    task: Events
    model: EventModelConfig = EventModelConfig()
    training: EventTrainingConfig = EventTrainingConfig()
    prediction: Annotated[EventPredictionConfig, Unkeyed] = EventPredictionConfig()
