"""An experiment. Datasets, the network, training and each task have their settings in files of their own."""

from typing import Annotated, Any, Literal

from pydantic import Field, SerializeAsAny, field_validator

from voxmill.config.datasets import Dataset, Unit, VoxelSize
from voxmill.config.network import Loss, Model
from voxmill.config.training import Training
from voxmill.errors import UserError
from voxmill.settings import Auto, Name, OneOrMore, Section, Sides, Unkeyed, Whole, problem
from voxmill.tasks import Task, task_class

SHARED_FOLDERS = ("data", "targets", "downloads", "mlartifacts", "mlflow.db")


class Prediction(Section):
    block: Annotated[Auto[Sides], Unkeyed] = None
    """Voxels predicted at once. It changes memory and speed, not the result."""
    mirrors: bool = False
    """Average the predictions on all mirror images of the data."""
    zarr_format: Annotated[Whole, Field(ge=2, le=3)] = 3
    """2 gives OME-Zarr 0.4, for older viewers."""
    export: OneOrMore[Literal["tiff", "hdf5", "ctc"]] | None = None
    """Also write the results in these formats."""


class Sweep(Section):
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    """Values for any settings, by dotted key. Each combination is a run."""


class Tracking(Section):
    uri: str | None = None
    """Any MLflow tracking URI; by default the SQLite file `mlflow.db` among the results."""


class Experiment(Section):
    name: Annotated[Name, Unkeyed]
    """The experiment's folder among the results, and its name in MLflow."""
    datasets: Annotated[dict[Name, Dataset], Field(min_length=1), Unkeyed]
    """Keys hold the data themselves, not their names and paths."""
    voxel_size: Annotated[Auto[VoxelSize], Unkeyed] = None
    """Along (z,) y, x. All datasets are resampled to it; by default it is that of most training data."""
    unit: Annotated[Unit | None, Unkeyed] = None
    task: SerializeAsAny[Task]
    model: Model = Model()
    loss: Loss = Loss()
    training: Training = Training()
    prediction: Annotated[Prediction, Unkeyed] = Prediction()
    sweep: Annotated[Sweep, Unkeyed] = Sweep()
    results: Annotated[str, Unkeyed] = "results"
    tracking: Annotated[Tracking, Unkeyed] = Tracking()
    environment: Annotated[str, Unkeyed] = "cpu"
    """With conda deployment: `cpu`, `cuda`, or the path of your own environment file."""

    @field_validator("name")
    @classmethod
    def _not_a_shared_folder(cls, name: str) -> str:
        if name.lower() in SHARED_FOLDERS:
            raise problem(f'the results keep "{name}" for what experiments share. Choose another name.')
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
            raise problem("give a folder whose path has no braces: Snakemake reads those as wildcards.")
        return path

    @field_validator("task", mode="before")
    @classmethod
    def _of_its_kind(cls, given: Any) -> Task:
        if isinstance(given, Task):
            return given
        if not isinstance(given, dict) or not given.get("kind"):
            raise problem("this is missing. Write `task: {kind: affinities}`.", key="kind")
        try:
            return task_class(str(given["kind"])).model_validate(given)
        except UserError as error:
            raise problem(str(error), key="kind") from None
