"""What every experiment has. Each kind of data adds to it."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, SerializeAsAny, field_validator

from voxmill.config.network import LossConfig, ModelConfig
from voxmill.config.sweep import Sweep
from voxmill.config.training import TrainingConfig
from voxmill.settings import BaseConfig, Name, PositiveInt, Unkeyed, config_error
from voxmill.tasks import Task, task_class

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
