"""What `mlflow.pyfunc.load_model` makes of an experiment's `model` folder. Saved models name this module."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from voxmill.modalities import modality_of
from voxmill.training.devices import unclaimed_device
from voxmill.training.saved_model import SavedModel, find_model_file


def _load_pyfunc(path: str, model_config: Mapping[str, Any] | None = None) -> object:
    """Return the object whose `predict` applies the model in that folder. MLflow calls this function by its name."""
    model = SavedModel.load(find_model_file(Path(path)), trust_code=(model_config or {}).get("trust_code") is True)
    return modality_of(model.task["kind"]).python_model(model, unclaimed_device())
