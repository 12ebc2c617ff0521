"""What `mlflow.pyfunc.load_model` makes of an experiment's `model` folder. Saved models name this module."""

import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from voxmill.config.validation import validate_config
from voxmill.errors import UserError, format_shape, suggest
from voxmill.events.predict import EventPredictor
from voxmill.images.apply import Options, apply
from voxmill.images.dataset_config import ImageDataset
from voxmill.images.predict import ImagePredictor
from voxmill.io import store
from voxmill.tasks import task_class
from voxmill.training.saved_model import load_model, model_file

OUTPUTS = ("segmentation", "prediction")
Arrays = np.ndarray | Mapping[str, np.ndarray]


class ImageModel:
    """It takes the way of `voxmill predict`, through temporary files."""

    def __init__(self, file: Path, device: torch.device, saved: dict[str, Any]) -> None:
        self.predictor = ImagePredictor(file, device, saved)

    def predict(self, data: Arrays, params: Mapping[str, Any] | None = None) -> np.ndarray:
        params = params or {}
        arrays = _named(data, ["raw", *self.predictor.arrays])
        if (output := params.get("output", OUTPUTS[0])) not in OUTPUTS:
            raise UserError(f'output: there is no "{output}". {suggest(output, OUTPUTS)}')
        with tempfile.TemporaryDirectory() as folder:
            files = {name: str(Path(folder, f"{name}.npy")) for name in arrays}
            for name, values in arrays.items():
                np.save(files[name], values)
            section = {"split": "predict", "raw": files.pop("raw"), "arrays": files, "axes": params.get("axes") or None}
            if sizes := list(params.get("voxel_size", ())):
                section |= {"voxel_size": sizes, "unit": self.predictor.geometry.unit}
            options = Options(mirrors=bool(params.get("mirrors")), quiet=True)
            results = Path(folder, "results.zarr")
            try:
                apply(self.predictor, validate_config(ImageDataset, section), results, options)
            except UserError as error:
                named = re.sub(rf"{re.escape(folder)}/(\S+)\.npy", r"\1", str(error))
                raise UserError(named.replace("--axes", "`axes`").replace("--voxel-size", "`voxel_size`")) from None
            return store.open_image(results / output).read()


class EventModel:
    def __init__(self, file: Path, device: torch.device, saved: dict[str, Any]) -> None:
        self.predictor = EventPredictor(file, device, saved)

    def predict(self, data: Arrays, params: Mapping[str, Any] | None = None) -> dict[str, np.ndarray]:
        predictor = self.predictor
        images = _named(data, list(self.predictor.readings))
        events = len(next(iter(images.values())))
        for name, reading in predictor.readings.items():
            if not events or images[name].shape != (events, *reading.shape):
                raise UserError(
                    f"{name} is {format_shape(images[name].shape)}. Give events×{format_shape(reading.shape)}, channels first."
                )
        batches = (slice(first, first + predictor.batch_size) for first in range(0, events, predictor.batch_size))
        parts = [predictor.predict({n: own[part].astype(np.float32) for n, own in images.items()}) for part in batches]
        return predictor.task.tabulated(np.concatenate(parts), {}, predictor.spreads)


def _named(data: Arrays, names: list[str]) -> dict[str, np.ndarray]:
    arrays = data if isinstance(data, Mapping) else {names[0]: data}
    if arrays.keys() != set(names) or not all(hasattr(own, "__array__") for own in arrays.values()):
        raise UserError(f"The model takes {' and '.join(names)}. Give one array, or a dict with one for each.")
    return {name: np.asarray(arrays[name]) for name in names}


def _load_pyfunc(path: str, model_config: Mapping[str, Any] | None = None) -> ImageModel | EventModel:
    file = model_file(Path(path))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    saved = load_model(file, trust_code=(model_config or {}).get("trust_code") is True)
    is_for_events = task_class(saved["task"]["kind"]).data == "events"
    return (EventModel if is_for_events else ImageModel)(file, device, saved)
