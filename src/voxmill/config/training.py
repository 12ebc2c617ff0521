"""The `training` section of a config: the settings that training on images and on events have in common."""

import re
from typing import Annotated, Any, Literal, Self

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
Preset = Literal["cpu", "gpu"]
LEAST_BATCH = 2
BatchSize = Annotated[PositiveInt, Field(le=65536)]


class OptimizerConfig(BaseConfig):
    """The optimizer and its arguments. Plain text in place of this section is its `kind`."""

    kind: str = "SOAP"
    """The optimizer: SOAP, a name in torch.optim, or the import path of a class or a factory."""
    lr: PositiveFloat = 3e-3
    """The learning rate."""
    weight_decay: Annotated[float, Field(ge=0)] | None = None
    """The weight decay. Without it, the optimizer's own default applies."""
    args: Arguments = {}
    """Further keyword arguments for the optimizer."""

    shorthand = "kind"

    @model_validator(mode="after")
    def _each_once(self) -> Self:
        if misplaced := self.args.keys() & {"lr", "weight_decay"}:
            raise config_error("this is a setting of its own. Put it beside `args`.", f"args.{min(misplaced)}")
        return self


class ScheduleConfig(BaseConfig):
    """The learning rate schedule. Plain text in place of this section is its `kind`."""

    kind: Literal["constant", "step", "exponential", "cosine"] = "constant"
    """How the learning rate falls. `cosine` depends on `iterations`, so raising those then starts a new run."""
    factor: Annotated[float, Field(gt=0, le=1)] = 0.1
    """The factor by which the learning rate falls, in the `step` and `exponential` schedules."""
    every: PositiveInt | None = None
    """The iterations in which the learning rate falls by `factor`: at once in `step`, smoothly in `exponential`."""
    at: OneOrMore[PositiveInt] | None = None
    """The iterations after which the learning rate falls, in the `step` schedule."""

    shorthand = "kind"

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        takes = {"step": ("factor", "every", "at"), "exponential": ("factor", "every")}.get(self.kind, ())
        if unused := self.keyed().keys() - {"kind", *takes}:
            raise config_error(
                f"the {self.kind} schedule does not take this. Remove it, or change `kind`.", min(unused)
            )
        if takes and bool(self.every) == bool(self.at):
            when = "either `every` or `at`" if self.kind == "step" else "`every`"
            raise config_error(
                f"say when the rate falls, with {when}: {{kind: {self.kind}, every: 1000, factor: 0.1}}."
            )
        return self


class InitFrom(BaseConfig):
    """The weights that training starts from. Plain text in place of this section is its `path`."""

    path: Annotated[str, Unkeyed]
    """A file of weights, a run's folder, or an experiment. A run's key depends on the weights, not on this path."""
    keep_count: bool = False
    """Whether to count iterations on from the one at which those weights were saved."""

    shorthand = "path"


class TensorBoard(BaseConfig):
    """How often TensorBoard gets each kind of summary. `true` in place of this section takes the defaults."""

    scalars_every: NonNegativeInt = 10
    """The iterations between summaries of the training history, or 0 for none."""
    images_every: NonNegativeInt = 500
    """The iterations between pictures of a section of the batch's first sample, or 0 for none."""
    histograms_every: NonNegativeInt = 0
    """The iterations between histograms of the weights and their gradients, or 0 for none."""


class TrainingConfig(BaseConfig):
    """How the network is trained: for how long, with which optimizer, on which devices, and what is saved."""

    preset: Auto[Preset] = None
    """Whose [defaults](../how-to/devices.md#presets) apply: a CPU's, as listed here, or a GPU's, if jobs get one."""
    iterations: Annotated[PositiveInt, Unkeyed] = 2000
    """The number of training iterations. Raising it continues a run."""
    batch_size: Auto[BatchSize] = None
    """The number of samples in one iteration, summed over all devices and all accumulated passes."""
    seed: NonNegativeInt = 0
    """The random seed for the initial weights, the drawing of all samples, and dropout."""
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    warmup: NonNegativeInt = 50
    """The number of iterations over which the learning rate rises at the start."""
    precision: Precision = "fp32"
    """The precision that the network computes in. `auto` is bf16 where the device supports it natively, else fp32."""
    accumulate: PositiveInt = 1
    """The number of passes in which each device works through its part of a batch, accumulating gradients."""
    clip: PositiveFloat | None = None
    """The largest norm of the gradient. A larger gradient is scaled down to it."""
    zero_centre: bool = False
    """Whether to subtract the mean image of the training data from each input."""
    centring_mib: Annotated[PositiveInt, Unkeyed] = 256
    """The most data, in MiB, that is read at once to sum the mean image for `zero_centre`."""
    init_from: InitFrom | None = None
    """The weights to start from, in place of random ones."""
    freeze: OneOrMore[str] | None = None
    """The parts of the network that are not trained."""
    validate_every: PositiveInt = 100
    """The iterations between measurements of the validation loss."""
    score_every: Annotated[PositiveInt | None, Unkeyed] = None
    """The iterations between scores on the validation data."""
    patience: PositiveInt | None = None
    """The number of validations without a lower loss after which training stops early."""
    checkpoint_every: Annotated[PositiveInt, Unkeyed] = 500
    """The iterations between regular checkpoints."""
    checkpoint_minutes: Annotated[PositiveFloat, Unkeyed] = 10
    """The longest time without a checkpoint, in minutes."""
    keep_last: Annotated[PositiveInt | None, Unkeyed] = None
    """How many of the regular checkpoints are kept. By default all are, and 3 with the `gpu` preset."""
    snapshot_every: Annotated[PositiveInt, Unkeyed] = 500
    """The iterations between snapshots."""
    snapshot_activations: Annotated[list[TensorName], Unkeyed] = []
    """The outputs and layers whose activations are added to each snapshot."""
    snapshot_gradients: Annotated[list[TensorName], Unkeyed] = []
    """The outputs and layers whose gradients are added to each snapshot."""
    tensorboard: Annotated[Switch[TensorBoard], Unkeyed] = None
    """Whether, and how often, to write event files for TensorBoard too."""
    device: Annotated[str, Unkeyed] = "auto"
    """The device for training and prediction: `auto`, `cpu`, `cuda` or `cuda:N`."""
    devices: Annotated[PositiveInt, Field(le=64), Unkeyed] = 1
    """The number of processes that split each batch among them, with a GPU each."""
    threads: Annotated[PositiveInt, Unkeyed] = 8
    """The most CPU threads for each device; `--cores` limits them too. With fewer, runs train side by side."""
    workers: Annotated[Auto[Annotated[NonNegativeInt, Field(le=256)]], Unkeyed] = None
    """The processes that make batches for each device. `auto` is none on the CPU, and `threads` − 1 beside a GPU."""
    memory_mib: Annotated[PositiveInt, Unkeyed] = 4096
    """The memory for each device's training data, in MiB. Larger data are read through a chunk cache of this size."""
    log_level: Annotated[LogLevel, Unkeyed] = "info"
    """The lowest level of the messages that the terminal shows."""
    other_ranks_log_level: Annotated[LogLevel, Unkeyed] = "warning"
    """The log level of all but the first of several training processes."""

    @property
    def batch(self) -> int:
        """The batch size. While that is yet to be derived, a number that it will be a multiple of."""
        return self.batch_size or LEAST_BATCH

    @property
    def asks_for_gpu(self) -> bool:
        """Whether the jobs that train and predict ask a cluster for GPUs."""
        return self.device != "cpu"

    @property
    def samples_at_once(self) -> int:
        """The number of samples in one pass on one device."""
        return self.batch // self.devices // self.accumulate

    def length_for(self, iterations: int) -> tuple[str, int]:
        """Return the setting by which this config says how long to train, and its value for that many iterations."""
        return "iterations", iterations

    def keyed(self) -> dict[str, Any]:
        """Return the settings that go into a key. The `cpu` preset stands for the defaults, and so stays out."""
        return {name: value for name, value in super().keyed().items() if (name, value) != ("preset", "cpu")}

    @classmethod
    def _way_out(cls, key: str) -> str:
        if key == "epochs":
            return "Patches of images are drawn at random, and make up no epochs. Give `iterations`."
        return super()._way_out(key)

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,3})?", device):
            raise config_error(f'"{device}" is no device. Give auto, cpu, cuda, or one GPU, such as cuda:1.')
        return device

    @model_validator(mode="after")
    def _batch_divides(self) -> Self:
        parts = self.devices * self.accumulate
        if self.batch % parts:
            raise config_error(
                f"{self.batch} samples cannot be shared out evenly, with devices: {self.devices} and accumulate: "
                f"{self.accumulate}. It counts all samples of an iteration, so give a multiple of {parts}.",
                "batch_size",
            )
        return self
