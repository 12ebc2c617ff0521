"""`model.pt`: a run's best weights or those of an ensemble's members, and all that applying them needs.

The file is data. Any code that it names runs only if the user trusts it.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from voxmill.errors import UserError
from voxmill.models.combined import joined_weights, member_weights
from voxmill.pipeline.folders import RunFolder
from voxmill.pipeline.model_files import check_code
from voxmill.pipeline.planned_run import PlannedRun
from voxmill.training import checkpoints


@dataclass(frozen=True)
class SavedModel:
    """The content of a `model.pt`."""

    file: Path
    """Where it is stored, or is to be. The user's own code lies in the folder `code` beside it."""
    weights: dict[str, Any]
    model: dict[str, Any]
    """The `model` section of the config."""
    task: dict[str, Any]
    """The `task` section of the config, with the decoder that tuning chose."""
    import_path: str | None
    """For a model of the user's own, "module:name" or the file of an exported model."""
    needs_code: bool
    """Whether that is among the run's own files, and not in an installed package."""
    means: dict[str, np.ndarray]
    """The mean image to subtract from each input."""
    details: dict[str, Any]
    """What its kind of data adds, such as the voxel size of a model for images."""
    iteration: int = 0
    validation_loss: float = math.nan
    members: Sequence[str] = ()
    """If it is an ensemble, the names of the runs whose weights it holds."""

    @property
    def code(self) -> Path:
        """The folder of the user's own code."""
        return RunFolder(self.file.parent).code

    @staticmethod
    def load(file: Path, trust_code: bool = False) -> "SavedModel":
        """Read a model. One that names code to run is refused, unless the user trusts that code."""
        try:
            stored = checkpoints.load(file)
        except checkpoints.DamagedCheckpoint:
            raise UserError(
                f"{file} is no model of voxmill's, or is damaged. Copy it again, or delete it and call snakemake."
            ) from None
        if "task" not in stored:
            raise UserError(f"{file} is a checkpoint, which lacks the settings. Name the run's model.pt.")
        del stored["format"]
        model = SavedModel(
            file,
            weights=stored.pop("model_state_dict"),
            model=stored.pop("model"),
            task=stored.pop("task"),
            import_path=stored.pop("import"),
            needs_code=stored.pop("needs_code"),
            means={name: mean.numpy() for name, mean in stored.pop("means", {}).items()},
            iteration=stored.pop("iteration"),
            validation_loss=stored.pop("validation_loss"),
            members=stored.pop("members", []),
            details=stored,
        )
        check_code(file, model.import_path, model.needs_code, model.model, trust_code)
        return model

    @staticmethod
    def load_in_experiment(file: Path, run: PlannedRun) -> "SavedModel":
        """Read a run's model within its experiment. There the config says what code is run, and the file has no say."""
        if run.applied:
            return SavedModel.load(file, run.applied.is_trusted)
        saved = SavedModel.load(file, trust_code=True)
        planned = {"kind": run.settings.model.kind, "args": run.settings.model.args}
        return replace(saved, import_path=run.code.imports.get("model"), model=saved.model | planned)

    def with_only(self, members: Collection[str]) -> "SavedModel":
        """Return the ensemble of some of this one's members."""
        kept = {name: number for number, name in enumerate(self.members) if name in members}
        weights = joined_weights([member_weights(self.weights, number) for number in kept.values()])
        return replace(self, weights=weights, members=list(kept))

    def save(self) -> None:
        """Write the model to its file."""
        stored = {
            "model_state_dict": self.weights,
            "iteration": self.iteration,
            "validation_loss": self.validation_loss,
            "model": self.model,
            "import": self.import_path,
            "needs_code": self.needs_code,
            "task": self.task,
            "means": {name: torch.from_numpy(mean) for name, mean in self.means.items()},
        }
        if self.members:
            stored["members"] = list(self.members)
        checkpoints.save(self.file, stored | self.details)


def name_arrays(data: np.ndarray | Mapping[str, np.ndarray], names: list[str]) -> dict[str, np.ndarray]:
    """Return what a model was given in Python as an array for each of its inputs, which have those names."""
    arrays = data if isinstance(data, Mapping) else {names[0]: data}
    if arrays.keys() != set(names) or not all(hasattr(array, "__array__") for array in arrays.values()):
        raise UserError(f"The model takes {' and '.join(names)}. Give one array, or a dict with one for each.")
    return {name: _as_numbers(np.asarray(arrays[name])) for name in names}


def _as_numbers(array: np.ndarray) -> np.ndarray:
    """Return an array with a numeric type. `mlflow models serve` passes the numbers of a request as objects."""
    return np.array(array.tolist()) if array.dtype == object else array
