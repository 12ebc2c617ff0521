"""What `mlflow.pyfunc.load_model` makes of an experiment's `model` folder. Saved models name this module."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from voxmill.modalities import modality_of
from voxmill.training.saved_model import SavedModel, find_model_file


def _load_pyfunc(path: str, model_config: Mapping[str, Any] | None = None) -> object:
    """Return the object whose `predict` applies the model in that folder. MLflow calls this function by its name."""
    model = SavedModel.load(find_model_file(Path(path)), trust_code=(model_config or {}).get("trust_code") is True)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return modality_of(model.task["kind"]).python_model(model, device)
