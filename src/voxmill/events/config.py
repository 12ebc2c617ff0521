"""The settings of an experiment on detector events: its datasets, model, training and prediction."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from voxmill.config.experiment import Experiment
from voxmill.config.model import Depth, ModelConfig, ModelFamily, Width
from voxmill.config.training import BatchSize, TrainingConfig
from voxmill.events.readings import HitReading, Reading
from voxmill.settings import (
    Auto,
    BaseConfig,
    Name,
    NonNegativeInt,
    OneOrMore,
    PositiveFloat,
    PositiveInt,
    SchemaAlternative,
    Share,
    Unkeyed,
    config_error,
)
from voxmill.tasks.events import Events

if TYPE_CHECKING:
    from torch import nn

FilePatterns = OneOrMore[Annotated[str, Field(min_length=1)]]
ALL_INPUTS = "*"
Axis = Literal["x", "y", "z"]
AXES = ("x", "y", "z")
# The features of a hit as a multiple of `model.width`, and the edge convolutions that a branch has by default.
HIT_WIDTH = 2
HIT_DEPTH = 3


class Toy(BaseConfig):
    """The settings of a toy detector, which generates tracks and showers."""

    events: Annotated[PositiveInt, Field(le=10**6)]
    """The number of events to generate."""
    seed: NonNegativeInt = 0
    """The random seed of the toy detector. Another seed gives other events."""


class Region(BaseConfig):
    """The part of each file that a dataset uses."""

    rows: tuple[NonNegativeInt, NonNegativeInt | None] | None = None
    """The rows to use of each file, from the first number up to, but without, the second, which may be `end`."""
    share: tuple[Share, Share] | None = None
    """The start and the stop of the part to use, as shares of each file's rows: [0, 0.8]."""

    @field_validator("rows", mode="before")
    @classmethod
    def _to_the_end(cls, given: Any) -> Any:
        return [given[0], None] if isinstance(given, list) and given[1:] == ["end"] else given

    @model_validator(mode="after")
    def _one_span(self) -> Self:
        span = self.rows or self.share
        if not span or (self.rows and self.share):
            raise config_error("give either {rows: [START, STOP]} or {share: [0, 0.8]}.")
        if span[1] is not None and span[0] >= span[1]:
            raise config_error(f"{list(span)} holds no row. Give the start, then the stop.")
        return self

    def of(self, rows: int) -> tuple[int, int]:
        """Return the start and the stop of the region in a file of that many rows."""
        if self.share:
            return math.floor(self.share[0] * rows + 0.5), math.floor(self.share[1] * rows + 0.5)
        assert self.rows
        return self.rows[0], self.rows[1] or rows


class EventDataset(BaseConfig):
    """The settings of one dataset of events."""

    split: Literal["train", "validation", "test", "predict"] = "train"
    """What the dataset is used for. Without validation data, a fifth of the training data is held back."""
    files: Annotated[dict[str, FilePatterns], SchemaAlternative('{"type": ["string", "array"]}')] = {}
    """The HDF5 files, folders or patterns, for all inputs or by input; or an OrcaNet list file in TOML."""
    toy: Toy | None = None
    """A toy detector that generates tracks and showers, in place of `files`."""
    region: Region | None = None
    """The part of each file to use."""
    where: Annotated[str, Field(min_length=1)] | None = None
    """A condition on the columns of `task.table` that an event must meet, such as `energy > 5 and is_cc == 2`."""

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

    build: Callable[["EventModelConfig", list[Reading], int], "nn.Module"]
    """Takes the settings, how each input is read and the number of outputs, and returns the network."""


def _build_network(settings: "EventModelConfig", readings: list[Reading], outputs: int) -> "nn.Module":
    from voxmill.models.cnn import ImageBranch
    from voxmill.models.edge_conv import HitBranch
    from voxmill.models.event_network import EventNetwork

    branches: list[nn.Module] = []
    for reading in readings:
        if isinstance(reading, HitReading):
            sizes = HIT_WIDTH * settings.width, settings.depth or HIT_DEPTH, settings.neighbours, settings.features
            branches.append(HitBranch(len(reading.columns), len(reading.axes), *sizes))
        else:
            branches.append(ImageBranch(reading.shape, settings.width, settings.depth, settings.features))
    return EventNetwork(branches, outputs, settings.features, settings.dropout)


_SIZES = ("width", "depth", "features", "dropout")
FAMILIES = {
    "auto": EventModelFamily(settings=(*_SIZES, "neighbours"), build=_build_network),
    "cnn": EventModelFamily(settings=_SIZES, build=_build_network),
    "edgeconv": EventModelFamily(settings=(*_SIZES, "neighbours"), build=_build_network),
}
"""They are one network, whose branches follow the inputs. `cnn` refuses lists of hits, and `edgeconv` needs one."""


class EventModelConfig(ModelConfig):
    """The settings of a model for events."""

    kind: str = "auto"
    """The network: `cnn` for images, `edgeconv` for hits, `auto` for either, an import path, or a torch.export file."""
    width: Width = 16
    """The feature maps at an image's first level, which double at each of the next three. A hit has twice as many."""
    depth: Depth = None
    """The number of levels for an image, or of edge convolutions for hits, which by default have 3."""
    neighbours: Annotated[PositiveInt, Field(le=256)] = 8
    """The number of nearest hits that an edge convolution joins each hit to."""
    features: Annotated[PositiveInt, Field(le=8192)] = 128
    """The number of units in each dense layer."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0
    """The dropout probability between the dense layers."""

    families: ClassVar[Mapping[str, EventModelFamily]] = FAMILIES

    def keyed(self) -> dict[str, Any]:
        """Return the settings that go into a key. The name of a built-in network follows from the inputs."""
        return {name: value for name, value in super().keyed().items() if name != "kind" or not self.is_built_in}


class Augment(BaseConfig):
    """The symmetries of the detector. In training, each event's hits and directions are moved by one at random."""

    rotate: Annotated[
        dict[Axis, PositiveFloat | Literal["any"]], SchemaAlternative('{"type": ["string", "array"]}')
    ] = {}
    """For each axis of rotation, the step in degrees or `any`, as in {z: 60}. An axis alone stands for any angle."""
    mirror: OneOrMore[Axis] | None = None
    """The axes that may be reversed."""
    centre: Auto[Annotated[list[float], Field(min_length=2, max_length=3)]] = None
    """The position that the axes and mirrors go through; by default the mean position of the training hits."""
    unchanged: OneOrMore[str] | None = None
    """The heads, inputs and columns of hits that these moves do not change, though they seem to."""

    @field_validator("rotate", mode="before")
    @classmethod
    def _steps(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            given = dict.fromkeys(map(str, given if isinstance(given, list) else [given]), "any")
        for axis, step in given.items():
            if axis not in AXES:
                raise config_error(f'"{axis}" is no axis. Give x, y or z, as in {{z: any}} or {{z: 90}}.')
            if step != "any" and not _divides_a_turn(step):
                raise config_error(f"{step} is no step of a full turn. Give `any`, or degrees that divide 360.", axis)
        return given

    @model_validator(mode="after")
    def _moves_something(self) -> Self:
        if not self.rotate and not self.mirror:
            raise config_error("name the detector's symmetries, as in {rotate: {z: any}, mirror: x}.")
        return self


def _divides_a_turn(step: Any) -> bool:
    try:
        steps = 360 / float(step)
        return steps > 1.5 and abs(steps - round(steps)) < 1e-3
    except (TypeError, ValueError, ArithmeticError):
        return False


class EventTrainingConfig(TrainingConfig):
    """The settings of training on events."""

    epochs: Annotated[Annotated[PositiveFloat, Field(le=10**6)] | None, Unkeyed] = None
    """How often training goes through all training events, in place of `iterations`. Raising it continues a run."""
    augment: Augment | None = None
    """The rotations and mirrors that map the detector onto itself."""
    batch_size: BatchSize = 64
    """The number of events in one iteration, summed over all devices and all accumulated passes."""
    zero_centre: bool = True
    """Whether to subtract the mean image of the training events from each image. Hits are always standardised."""
    shuffle: bool = True
    """Whether to shuffle the events in each epoch."""
    shuffle_mib: PositiveInt = 1024
    """The size of the shuffle buffer, in MiB; at most half of `memory_mib`."""

    def length_for(self, iterations: int) -> tuple[str, int]:
        """Return the setting by which this config says how long to train, and its value for that many iterations."""
        if not self.epochs:
            return super().length_for(iterations)
        return "epochs", math.ceil(self.epochs * iterations / self.iterations)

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
    """The settings of the tables of predictions."""

    export: OneOrMore[Literal["hdf5"]] | None = None
    """The format to write the tables of predictions in besides CSV."""


class EventExperiment(Experiment):
    """The settings of an experiment on detector events."""

    datasets: Annotated[dict[Name, EventDataset], Field(min_length=1), Unkeyed]
    """The datasets, by name. The key of a run depends on their content, not on their names and paths."""
    task: Events
    model: EventModelConfig = EventModelConfig()
    training: EventTrainingConfig = EventTrainingConfig()
    prediction: Annotated[EventPredictionConfig, Unkeyed] = EventPredictionConfig()
