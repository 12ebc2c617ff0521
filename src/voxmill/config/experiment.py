"""The settings that every experiment has, including those of its sweep. Each kind of data adds to them.

The runs of a sweep are all combinations of a variant, a point of the grid, a sample, a seed and a fold.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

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
MOST_FOLDS = 50
SEED = "training.seed"
WHOLE_EXPERIMENT = ("name", "results", "tracking", "sweep", "environment", "jobs", "training.preset")
Variant = Annotated[
    dict[str, Any], BeforeValidator(lambda given: {} if given is None else given), SchemaAlternative('{"type": "null"}')
]
SHARED_FOLDERS = ("data", "targets", "downloads", "mlartifacts", "mlflow.db")


class Range(BaseConfig):
    """A range of numbers from which a sweep samples one setting."""

    min: float
    """The lower end of the range."""
    max: float
    """The upper end of the range."""
    log: bool = False
    """Whether to sample on a logarithmic scale, so that each factor of ten is as likely as any other."""
    whole: Auto[bool] = None
    """Whether to round the sampled values. By default they are rounded if the setting takes only whole numbers."""

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.min >= self.max:
            raise config_error(f"{self.max:g} is not above `min`, {self.min:g}. Give the lower end as `min`.", "max")
        if self.log and self.min <= 0:
            raise config_error("with `log`, this must be above 0.", "min")
        return self


class Halving(BaseConfig):
    """The settings of successive halving. `true` in their place takes the defaults."""

    factor: Annotated[PositiveInt, Field(ge=2)] = 2
    """The halving factor: from each rung, one run in this many goes on, to this many times the iterations."""
    finalists: PositiveInt = 2
    """The number of points of the sweep that are trained to the end, with all their seeds."""
    least: PositiveInt = 100
    """The fewest iterations that halving judges a run on."""


class Sweep(BaseConfig):
    """The settings that vary between the runs of an experiment."""

    variants: dict[Name, Variant] = {}
    """Named variants of the experiment, each a group of settings that are changed together."""
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    """The values to try for any settings, by dotted key. Every combination is run."""
    ranges: Annotated[dict[str, Range], Field(max_length=16)] = {}
    """The ranges to sample numeric settings from, by dotted key."""
    samples: Annotated[PositiveInt, Field(le=MOST_RUNS)] = 8
    """The number of samples that are drawn from `ranges`. Raising it keeps the earlier ones."""
    sample_seed: NonNegativeInt = 0
    """The random seed for sampling from `ranges`. Another seed gives other samples."""
    seeds: Annotated[PositiveInt, Field(le=MOST_RUNS)] | None = None
    """How often each point of the sweep is trained, with seeds from `training.seed` on."""
    folds: Annotated[PositiveInt, Field(ge=2, le=MOST_FOLDS)] | None = None
    """The number of folds for cross-validation on images. Each point is trained once without each of them."""
    halving: Switch[Halving] = None
    """Whether to use successive halving, which trains all runs a little and only the best further."""
    predict: Literal["best", "all"] = "best"
    """What is applied to the `predict` datasets: only the experiment's model, or also all runs."""

    @model_validator(mode="before")
    @classmethod
    def _in_their_forms(cls, given: Any) -> Any:
        """Refuse a list under `ranges` and a range under `grid`, which are easily confused."""
        if not isinstance(given, dict):
            return given
        sections = {name: section for name, section in given.items() if isinstance(section, dict)}
        for name, bounds in sections.get("ranges", {}).items():
            if not isinstance(bounds, dict) or not bounds.keys() & {"min", "max"}:
                raise config_error(
                    "write DOTTED.KEY: {min: …, max: …}, or a list of values under `grid`.", f"ranges.{name}"
                )
        for name, values in sections.get("grid", {}).items():
            if isinstance(values, dict):
                raise config_error(
                    "write DOTTED.KEY: [VALUE, …], or put {min: …, max: …} under `ranges`.", f"grid.{name}"
                )
        return given

    @model_validator(mode="after")
    def _each_once(self) -> Self:
        """Refuse a setting that cannot be swept or is swept in two places, and samples without ranges."""
        swept = {"grid": list(self.grid), "ranges": list(self.ranges), "seeds": [SEED] if self.seeds else []}
        varied = {f"variants.{name}": [*flatten(changes), *changes] for name, changes in self.variants.items()}
        for place, names in (varied | swept).items():
            for name in names:
                if lies_under(name, WHOLE_EXPERIMENT):
                    raise config_error(f"{name} belongs to the experiment, not to a run. Take it out.", place)
                for other, other_names in swept.items():
                    clashes = name in other_names or (place in varied and lies_under(name, other_names))
                    if other != place and clashes:
                        raise config_error(f"{name} is set by sweep.{other} too. Keep one of them.", place)
        for variant, changes in self.variants.items():
            switched_off = [name for name, value in flatten(changes).items() if parse_switch(value) is None]
            for name in [*self.grid, *self.ranges]:
                if lies_under(name, switched_off):
                    raise config_error(
                        f"it switches off what {name} would switch on. Make each value a variant.",
                        f"variants.{variant}",
                    )
        if not self.ranges:
            for name in ("samples", "sample_seed"):
                if name in self.keyed():
                    raise config_error("there are no `ranges` to draw from. Give some, or remove this.", name)
        return self


class Tracking(BaseConfig):
    """The settings of tracking with MLflow."""

    uri: str | None = None
    """The MLflow tracking URI; by default `MLFLOW_TRACKING_URI`, or else `mlflow.db` among the results."""


class Jobs(BaseConfig):
    """The settings that divide the work on large data into jobs."""

    minutes: Annotated[float, Field(ge=0)] = 5
    """The minutes of work in a job. Short jobs are bundled up to a fifth of that. With 0, each block is a job."""
    most: Annotated[PositiveInt, Field(le=100_000)] = 1000
    """The most jobs for one phase of one stage. Past this number, the jobs get longer."""
    longest_minutes: PositiveInt = 240
    """The longest time, in minutes, that any job asks a cluster for."""


class Experiment(BaseConfig):
    """The settings of an experiment, whatever its kind of data."""

    name: Annotated[Name, Unkeyed]
    """The experiment's folder among the results, and its name in MLflow."""
    datasets: Annotated[Mapping[Name, BaseConfig], Field(min_length=1), Unkeyed]
    """The datasets, by name. The key of a run depends on their content, not on their names and paths."""
    task: SerializeAsAny[Task]
    model: ModelConfig
    loss: LossConfig = LossConfig()
    training: TrainingConfig
    sweep: Annotated[Sweep, Unkeyed] = Sweep()
    jobs: Annotated[Jobs, Unkeyed] = Jobs()
    results: Annotated[str, Unkeyed] = "results"
    """The folder for all results. Experiments that use the same one share data and targets."""
    tracking: Annotated[Tracking, Unkeyed] = Tracking()
    environment: Annotated[str, Unkeyed] = "auto"
    """The environment for conda deployment: `cpu`, `cuda`, or your own file. `auto` is `cuda` if jobs may get a GPU."""

    @field_validator("name")
    @classmethod
    def _not_a_shared_folder(cls, name: str) -> str:
        if name.lower() in SHARED_FOLDERS:
            raise config_error(f'the results keep "{name}" for what experiments share. Choose another name.')
        return name

    @field_validator("datasets", mode="before")
    @classmethod
    def _without_removed(cls, given: Any) -> Any:
        """Drop the datasets that are `null`, which takes out one that an earlier config file gave."""
        return (
            {name: dataset for name, dataset in given.items() if dataset is not None}
            if isinstance(given, dict)
            else given
        )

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
