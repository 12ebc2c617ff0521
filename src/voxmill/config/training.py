"""The settings of training."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from voxmill.config.model import Arguments, TensorName
from voxmill.settings import (
    Auto,
    BaseConfig,
    NonNegativeInt,
    OneOrMore,
    PositiveFloat,
    PositiveInt,
    Switch,
    Unkeyed,
    config_error,
)

LogLevel = Literal["debug", "info", "warning", "error"]
Precision = Literal["fp32", "bf16", "fp16", "auto"]
LEAST_BATCH = 2
BatchSize = Annotated[PositiveInt, Field(le=65536)]


class OptimizerConfig(BaseConfig):
    """Plain text in its place is its `kind`."""

    kind: str = "SOAP"
    """SOAP, a name in torch.optim, or the import path of a class or a factory."""
    lr: PositiveFloat = 3e-3
    """The learning rate."""
    weight_decay: Annotated[float, Field(ge=0)] | None = None
    """Without it, the optimizer's own default."""
    args: Arguments = {}
    """Its other arguments."""

    shorthand = "kind"

    @model_validator(mode="after")
    def _each_once(self) -> Self:
        for name in self.args.keys() & {"lr", "weight_decay"}:
            raise config_error("this is a setting of its own. Put it beside `args`.", f"args.{name}")
        return self


class ScheduleConfig(BaseConfig):
    """Plain text in its place is its `kind`."""

    kind: Literal["constant", "step", "exponential", "cosine"] = "constant"
    """`cosine` depends on `iterations`, so raising those starts a new run."""
    factor: Annotated[float, Field(gt=0, le=1)] = 0.1
    """By which the rate falls, in `step` and `exponential`."""
    every: PositiveInt | None = None
    """The rate falls by `factor` in this many iterations: at once in `step`, smoothly in `exponential`."""
    at: OneOrMore[PositiveInt] | None = None
    """In `step`, the iterations after which it falls."""

    shorthand = "kind"

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        takes = {"step": ("every", "at"), "exponential": ("every",)}.get(self.kind, ())
        for name in self.keyed().keys() - {"kind", *takes, *["factor"] * bool(takes)}:
            raise config_error(f"the {self.kind} schedule does not take this. Remove it, or change `kind`.", name)
        if takes and bool(self.every) == bool(self.at):
            when = "either `every` or `at`" if self.kind == "step" else "`every`"
            raise config_error(
                f"say when the rate falls, with {when}: {{kind: {self.kind}, every: 1000, factor: 0.1}}."
            )
        return self


class InitFrom(BaseConfig):
    """Plain text in its place is its `path`."""

    path: Annotated[str, Unkeyed]
    """A file of weights, a run's folder, or an experiment. Keys hold the weights, not their path."""
    keep_count: bool = False
    """Count on from the iteration of those weights."""

    shorthand = "path"


class TensorBoard(BaseConfig):
    """Iterations between summaries of each kind, or 0 for none. `true` in its place takes the defaults."""

    scalars_every: NonNegativeInt = 10
    """Iterations between summaries of the history, or 0 for none."""
    images_every: NonNegativeInt = 500
    """The same for a section of the first sample."""
    histograms_every: NonNegativeInt = 0
    """The same for the weights and their gradients."""


class TrainingConfig(BaseConfig):
    iterations: Annotated[PositiveInt, Unkeyed] = 2000
    """Raising it continues a run."""
    batch_size: Auto[BatchSize] = None
    """The samples of one iteration, over all devices and all that is accumulated."""
    seed: NonNegativeInt = 0
    """For the first weights, all samples, and dropout."""
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    warmup: NonNegativeInt = 50
    """Iterations over which the learning rate rises."""
    precision: Precision = "fp32"
    """Of the model. `auto` is bf16 where the device has instructions for it, and else fp32."""
    accumulate: PositiveInt = 1
    """Each device takes its share of a batch in this many passes."""
    clip: PositiveFloat | None = None
    """The largest norm of the gradient."""
    zero_centre: bool = False
    """Subtract the mean image of the training data."""
    centring_mib: Annotated[PositiveInt, Unkeyed] = 256
    """The most that is read at once to sum them."""
    init_from: InitFrom | None = None
    """Start from other weights."""
    freeze: OneOrMore[str] | None = None
    """Parts of the model that are not trained."""
    validate_every: PositiveInt = 100
    """Iterations between validation losses."""
    score_every: Annotated[PositiveInt | None, Unkeyed] = None
    """Iterations between scores on the validation data."""
    patience: PositiveInt | None = None
    """Stop early, after this many validations without a lower loss."""
    checkpoint_every: Annotated[PositiveInt, Unkeyed] = 500
    """Iterations between regular checkpoints."""
    checkpoint_minutes: Annotated[PositiveFloat, Unkeyed] = 10
    """The longest time without a checkpoint."""
    keep_last: Annotated[PositiveInt | None, Unkeyed] = None
    """How many of the regular ones are kept; by default all."""
    snapshot_every: Annotated[PositiveInt, Unkeyed] = 500
    """Iterations between snapshots."""
    snapshot_activations: Annotated[list[TensorName], Unkeyed] = []
    """Outputs and layers to add to them."""
    snapshot_gradients: Annotated[list[TensorName], Unkeyed] = []
    """The same for gradients."""
    tensorboard: Annotated[Switch[TensorBoard], Unkeyed] = None
    """Write event files too."""
    device: Annotated[str, Unkeyed] = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`, for prediction too."""
    devices: Annotated[PositiveInt, Field(le=64), Unkeyed] = 1
    """Processes that share each batch, with a GPU each."""
    threads: Annotated[PositiveInt, Unkeyed] = 8
    """At most, for each device; `--cores` limits it too. With fewer, runs train side by side."""
    workers: Annotated[Auto[Annotated[NonNegativeInt, Field(le=256)]], Unkeyed] = None
    """Processes that make batches for each device: none on the CPU, and all threads but one beside a GPU."""
    memory_mib: Annotated[PositiveInt, Unkeyed] = 4096
    """For training data, on each device. More than that is read by chunk, through a cache of this size."""
    log_level: Annotated[LogLevel, Unkeyed] = "info"
    """For the terminal."""
    other_ranks_log_level: Annotated[LogLevel, Unkeyed] = "warning"
    """For all but the first of several processes."""

    @property
    def batch(self) -> int:
        """Its size. One that is yet to be derived will be a multiple of this."""
        return self.batch_size or LEAST_BATCH

    @property
    def samples_at_once(self) -> int:
        """In one pass on one device."""
        return self.batch // self.devices // self.accumulate

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,3})?", device):
            raise config_error(f'"{device}" is no device. Give auto, cpu, cuda, or one GPU, such as cuda:1.')
        return device

    @model_validator(mode="after")
    def _batch_divides(self) -> Self:
        if self.batch % (parts := self.devices * self.accumulate):
            raise config_error(
                f"{self.batch} samples cannot be shared out evenly, with devices: {self.devices} and accumulate: "
                f"{self.accumulate}. It counts all samples of an iteration, so give a multiple of {parts}.",
                "batch_size",
            )
        return self


# The names in `history.csv` that no term of a loss may take.


RESERVED_COLUMNS = re.compile(r"iteration|learning_rate|gradient_norm|loss_scale|validation_.+|\w+_time")
