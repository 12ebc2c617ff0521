"""An experiment and its datasets. The network, training and each task have their settings in files of their own."""

import re
import unicodedata
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, SerializeAsAny, field_validator, model_validator

from voxmill.config.network import Loss, Model
from voxmill.config.training import Training
from voxmill.errors import UserError
from voxmill.settings import Auto, Count, Length, Section, Sides, Unkeyed, problem
from voxmill.tasks import Task, task_class
from voxmill.volumes.units import parse_unit

SHARED_FOLDERS = ("data", "targets", "downloads", "mlartifacts", "mlflow.db")
TAKEN_NAMES = ("raw", "labels", "mask", "gt", "target", "weight", "input", "output", "prediction", "gradients")


def _folder_name(name: str) -> str:
    name = unicodedata.normalize("NFC", name)
    if not re.fullmatch(r"\w([\w .-]{0,62}\w)?", name) or ".." in name:
        raise problem(
            f'"{name}" cannot name a folder. Use up to 64 letters, digits and underscores, '
            "with spaces, dots or hyphens only between them."
        )
    return name


Name = Annotated[str, AfterValidator(_folder_name)]


class Source(Section):
    """An array in a file, or in a download. Plain text in its place is its `path`."""

    path: str | None = None
    """FILE or FILE/ARRAY."""
    url: str | None = None
    sha256: str | None = None
    array: str | None = None
    """The array in a download that holds several."""

    shorthand = "path"

    @model_validator(mode="before")
    @classmethod
    def _one_file(cls, given: Any) -> Any:
        if isinstance(given, list):
            raise problem("this is a list. Give one file here, and each further file a dataset of its own.")
        return given

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.path and "://" in self.path:
            raise problem("a download needs its checksum. Write {url: ..., sha256: ...}.")
        if bool(self.path) == bool(self.url) or bool(self.url) != bool(self.sha256):
            raise problem("give a path, or {url: ..., sha256: ...}.")
        if self.sha256 and not re.fullmatch("[0-9a-fA-F]{64}", self.sha256):
            raise problem("this is not 64 hexadecimal digits. `shasum -a 256 FILE` prints it.", key="sha256")
        return self


class Phantom(Section):
    shape: Sides
    """Voxels along (z,) y, x."""
    seed: Count = 0


class Dataset(Section):
    split: Literal["train", "validation", "test", "predict"] = "train"
    raw: Source | None = None
    labels: Source | None = None
    """An id for each object, and 0 for none."""
    mask: Source | None = None
    """Not 0 where the labels are known."""
    arrays: dict[str, Source] = {}
    """Further arrays on the grid of `raw`, by the names that a model or loss asks for them."""
    phantom: Phantom | None = None
    """Generated tissue, in place of `raw` and `labels`."""
    axes: str | None = None
    """The axes of `raw` as it is stored, such as zyx, czyx or yxc."""
    voxel_size: Annotated[list[Length], Field(min_length=2, max_length=3)] | None = None
    """In the order of `axes`, without the channels."""
    offset: list[float] | None = None
    """The first voxel's place in world units, in the same order."""
    unit: str | None = None
    region: dict[Literal["z", "y", "x"], tuple[Count, Count]] = {}
    """Use only the voxels from `start` up to, but without, `stop`: {x: [0, 160]}."""

    @field_validator("arrays")
    @classmethod
    def _free_names(cls, arrays: dict[str, Source]) -> dict[str, Source]:
        for name in arrays:
            if name in TAKEN_NAMES:
                raise problem("voxmill uses this name itself. Choose another.", name)
            if not re.fullmatch(r"[A-Za-z]\w{0,63}", name, re.ASCII):
                raise problem("start this name with a letter, and use only letters, digits and underscores.", name)
        return arrays

    @field_validator("unit")
    @classmethod
    def _known_unit(cls, unit: str) -> str | None:
        try:
            return parse_unit(unit)
        except UserError as error:
            raise problem(str(error)) from None

    @model_validator(mode="after")
    def _has_its_arrays(self) -> Self:
        if self.phantom:
            if self.raw or self.labels:
                raise problem("a phantom brings its own raw and labels. Remove either it or them.")
        elif not self.raw:
            raise problem("this is missing. Name the file that holds the image.", key="raw")
        elif not self.labels and self.split != "predict":
            raise problem("this is missing. Name the file, or write `split: predict`.", key="labels")
        if self.split == "predict" and (self.labels or self.mask):
            raise problem("`split: predict` uses no labels or mask. Remove them, or write `split: test`.")
        return self


class Prediction(Section):
    block: Auto[Sides] = None
    """Voxels predicted at once. It changes memory and speed, not the result."""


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
