"""The settings of a sweep. Its runs are all combinations of a variant, a point of the grid, a sample and a seed."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, field_validator, model_validator

from voxmill.config.model import LossConfig, ModelConfig
from voxmill.config.training import TrainingConfig
from voxmill.settings import (
    Auto,
    BaseConfig,
    Name,
    NonNegativeInt,
    PositiveInt,
    SchemaAlternative,
    Switch,
    Unkeyed,
    config_error,
    flatten,
    lies_under,
    parse_switch,
)
from voxmill.tasks import Task, task_class

MOST_RUNS = 1000
SEED = "training.seed"
WHOLE_EXPERIMENT = ("name", "results", "tracking", "sweep", "environment", "jobs")
Variant = Annotated[
    dict[str, Any], BeforeValidator(lambda given: {} if given is None else given), SchemaAlternative('{"type": "null"}')
]


class Range(BaseConfig):
    min: float
    """The lower end."""
    max: float
    """The upper end."""
    log: bool = False
    """Each factor of ten is as likely as any other."""
    whole: Auto[bool] = None
    """Round the values, as is done for a setting that takes only whole numbers."""

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.min >= self.max:
            raise config_error(f"{self.max:g} is not above `min`, {self.min:g}. Give the lower end as `min`.", "max")
        if self.log and self.min <= 0:
            raise config_error("with `log`, this must be above 0.", "min")
        return self


class Halving(BaseConfig):
    """`true` in its place takes the defaults."""

    factor: Annotated[PositiveInt, Field(ge=2)] = 2
    """From each rung, one in this many goes on, to this many times the iterations."""
    finalists: PositiveInt = 2
    """This many are trained to the end, with all their seeds."""
    least: PositiveInt = 100
    """No run is judged on fewer iterations."""


class Sweep(BaseConfig):
    variants: dict[Name, Variant] = {}
    """By name, settings that are changed together."""
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    """Values for any settings, by dotted key."""
    ranges: Annotated[dict[str, Range], Field(max_length=16)] = {}
    """The same for numbers, which are sampled."""
    samples: Annotated[PositiveInt, Field(le=MOST_RUNS)] = 8
    """How many are drawn from the ranges. Raising it keeps the earlier ones."""
    sample_seed: NonNegativeInt = 0
    """Another gives other samples."""
    seeds: Annotated[PositiveInt, Field(le=MOST_RUNS)] | None = None
    """Train each point this often, with seeds from `training.seed` on."""
    halving: Switch[Halving] = None
    """Train all runs a little, and only the best further."""

    @model_validator(mode="before")
    @classmethod
    def _in_their_forms(cls, given: Any) -> Any:
        parts = {part: own for part, own in given.items() if isinstance(own, dict)} if isinstance(given, dict) else {}
        for name, own in parts.get("ranges", {}).items():
            if not isinstance(own, dict) or not own.keys() & {"min", "max"}:
                raise config_error(
                    "write DOTTED.KEY: {min: …, max: …}, or a list of values under `grid`.", f"ranges.{name}"
                )
        for name in (name for name, own in parts.get("grid", {}).items() if isinstance(own, dict)):
            raise config_error("write DOTTED.KEY: [VALUE, …], or put {min: …, max: …} under `ranges`.", f"grid.{name}")
        return given

    @model_validator(mode="after")
    def _each_once(self) -> Self:
        swept = {"grid": list(self.grid), "ranges": list(self.ranges), "seeds": [SEED] * bool(self.seeds)}
        places = {f"variants.{name}": list(flatten(own)) + list(own) for name, own in self.variants.items()} | swept
        for place, name in ((place, name) for place, names in places.items() for name in names):
            if name.split(".")[0] in WHOLE_EXPERIMENT:
                raise config_error(f"{name} belongs to the experiment, not to a run. Take it out.", place)
            for other, names in swept.items():
                if other != place and (name in names or (place not in swept and lies_under(name, names))):
                    raise config_error(f"{name} is set by sweep.{other} too. Keep one of them.", place)
        for variant, changes in self.variants.items():
            off = [name for name, value in flatten(changes).items() if parse_switch(value) is None]
            for name in (name for name in [*self.grid, *self.ranges] if lies_under(name, off)):
                raise config_error(
                    f"it switches off what {name} would switch on. Make each value a variant.", f"variants.{variant}"
                )
        for name in self.keyed().keys() & {"samples", "sample_seed"} if not self.ranges else ():
            raise config_error("there are no `ranges` to draw from. Give some, or remove this.", name)
        return self


# What every experiment has. Each kind of data adds to it.


SHARED_FOLDERS = ("data", "targets", "downloads", "mlartifacts", "mlflow.db")


class Tracking(BaseConfig):
    uri: str | None = None
    """Any MLflow tracking URI; by default `MLFLOW_TRACKING_URI`, or else `mlflow.db` among the results."""


class Jobs(BaseConfig):
    minutes: Annotated[float, Field(ge=0)] = 5
    """Work on blocks is shared out among jobs of about this length. With 0, each block is a job."""
    most: Annotated[PositiveInt, Field(le=100_000)] = 1000
    """For one step of one stage. Past this, the jobs get longer."""
    longest_minutes: PositiveInt = 240
    """No job asks a cluster for more."""


class Experiment(BaseConfig):
    name: Annotated[Name, Unkeyed]
    """The experiment's folder among the results, and its name in MLflow."""
    datasets: Annotated[Mapping[Name, BaseConfig], Field(min_length=1), Unkeyed]
    """Keys hold the data themselves, not their names and paths."""
    task: SerializeAsAny[Task]
    model: ModelConfig
    loss: LossConfig = LossConfig()
    training: TrainingConfig
    sweep: Annotated[Sweep, Unkeyed] = Sweep()
    jobs: Annotated[Jobs, Unkeyed] = Jobs()
    results: Annotated[str, Unkeyed] = "results"
    """The folder for all results. Experiments that use the same one share data and targets."""
    tracking: Annotated[Tracking, Unkeyed] = Tracking()
    environment: Annotated[str, Unkeyed] = "cpu"
    """With conda deployment: `cpu`, `cuda`, or the path of your own environment file."""

    @field_validator("name")
    @classmethod
    def _not_a_shared_folder(cls, name: str) -> str:
        if name.lower() in SHARED_FOLDERS:
            raise config_error(f'the results keep "{name}" for what experiments share. Choose another name.')
        return name

    @field_validator("datasets", mode="before")
    @classmethod
    def _without_removed(cls, given: Any) -> Any:
        """`null` takes out a dataset that an earlier config file gave."""
        return {name: one for name, one in given.items() if one is not None} if isinstance(given, dict) else given

    @field_validator("results")
    @classmethod
    def _no_wildcards(cls, path: str) -> str:
        if not path or "{" in path or "}" in path:
            raise config_error("give a folder whose path has no braces: Snakemake reads those as wildcards.")
        return path

    @field_validator("task", mode="before")
    @classmethod
    def _of_its_kind(cls, given: Any) -> Task:
        return given if isinstance(given, Task) else task_class(str(given["kind"])).model_validate(given)
