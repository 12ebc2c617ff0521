"""Loading a finished model into a Python program."""

from os import PathLike
from pathlib import Path
from typing import Any

from voxmill.config.training import TrainingConfig
from voxmill.config.validation import validate_config
from voxmill.modalities import modality_of
from voxmill.pipeline.model_files import find_model_file
from voxmill.training.devices import unclaimed_device
from voxmill.training.saved_model import SavedModel


def load_model(path: str | PathLike, device: str, trust_code: bool) -> Any:
    """Return the model at a path, on a device, as the class for its kind of data."""
    validate_config(TrainingConfig, {"device": str(device)})
    model = SavedModel.load(find_model_file(Path(path).expanduser()), trust_code is True)
    return modality_of(model.task["kind"]).python_model(model, unclaimed_device(str(device)))
