"""A saved model for images, as `voxmill.load` gives it. It works on arrays in memory."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from voxmill.config.validation import validate_config
from voxmill.errors import Interface, UserError, reported_through, suggest
from voxmill.images.apply import Application, Options, plan_image
from voxmill.images.config import PredictionConfig
from voxmill.images.dataset_config import ImageDataset
from voxmill.images.model_details import note_if_untuned, with_decoder_settings
from voxmill.images.new_data import Magnification, check_scale
from voxmill.images.predict import ImagePredictor
from voxmill.io.readers import ArrayInMemory
from voxmill.tasks import ImageTask
from voxmill.training.saved_model import SavedModel, name_arrays

OUTPUTS = ("segmentation", "prediction")
Image = np.ndarray | Mapping[str, np.ndarray]
log = logging.getLogger(__name__)


class PythonCall(Interface):
    """The interface of a Python call, whose settings are keyword arguments."""

    has_config = False

    def format_key(self, key: str) -> str | None:
        """Return the argument that a key stands for. A fault of an array has none, since its message names that."""
        name = key.partition("[")[0].rpartition(".")[2]
        return None if name in ("INPUT", "raw", "decoder") else name

    def format_setting(self, name: str, value: str = "") -> str:
        """Return an argument, with its value if one is given."""
        if name == "add_channel":
            return "an array of the model's channels"
        if name == "channels" and value:
            return f"channels=[{', '.join(value.split())}]"
        return f'{name}="{value}"' if value else f"`{name}`"


class ImageModel:
    """A trained model for images, volumes or videos."""

    def __init__(self, model: SavedModel, device: torch.device) -> None:
        self._predictor = ImagePredictor(model, device)
        self._warnings: set[str] = set()

    @property
    def decoder(self) -> dict[str, Any]:
        """The settings of its decoder that tuning has chosen, any of which `predict` takes as an argument."""
        settings = self._predictor.task.overridden({})["decoder"]
        return {
            name: value[0] if isinstance(value, list) else value
            for name, value in settings.items()
            if value is not None and not (isinstance(value, list) and value[1:])
        }

    def predict(
        self,
        data: Image | Sequence[Image],
        *,
        output: str = "segmentation",
        axes: str | None = None,
        channels: Sequence[int] | int | None = None,
        voxel_size: Sequence[float] | None = None,
        unit: str | None = None,
        scale: Sequence[float] | float | None = None,
        mirrors: bool = False,
        join_sections: float | bool | None = None,
        **decoder: Any,
    ) -> np.ndarray | list[np.ndarray]:
        """Return the segmentation of an image, on its own voxels, or a list of them for a list of images.

        Args:
            data: An array, or a dict with `raw` and each further array that the model takes; or a list of those.
            output: `segmentation`, or `prediction` for what the network gives, with its channels first.
            axes: The array's axes, such as yxc, if its shape leaves them open.
            channels: The indices of the channels that the model is to get.
            voxel_size: The size of the array's voxels. Without one, it is taken to be that of training.
            unit: The unit of that size; by default that of training.
            scale: The magnification, which is 2 if objects are twice as many pixels wide as in training.
            mirrors: Whether to average over the flips that training used.
            join_sections: Whether, or from which IoU, a 2D model's objects are joined across sections.
            **decoder: Settings of the decoder, such as `min_size=50`, in place of those that tuning chose.
        """
        predictor = self._predictor
        with reported_through(PythonCall()):
            if output not in OUTPUTS:
                raise UserError(f'there is no "{output}". {suggest(output, OUTPUTS)}', key="output")
            task = with_decoder_settings(predictor.task, _plain(decoder), predictor.geometry)
            settings = validate_config(PredictionConfig, _plain({"join_sections": join_sections, "mirrors": mirrors}))
            scales = validate_config(Magnification, _plain({"scale": scale})).scale
            check_scale(scales, predictor.details)
            options = Options(mirrors=settings.mirrors, join_sections=settings.join_sections, scale=scales)
            raw = _plain({"path": "raw", "channels": channels})
            section = _plain({"split": "predict", "axes": axes, "voxel_size": voxel_size, "unit": unit})
            if section["voxel_size"] and not unit:
                section["unit"] = predictor.geometry.unit
            arrays = {name: name for name in predictor.arrays}
            dataset = validate_config(ImageDataset, section | {"raw": raw, "arrays": arrays})
            warning = note_if_untuned(task, predictor.geometry)
            if warning and output == "segmentation" and warning not in self._warnings:
                self._warnings.add(warning)
                log.warning("%s", warning)
            if isinstance(data, list | tuple):
                return [self._apply(image, task, dataset, options, output) for image in data]
            return self._apply(data, task, dataset, options, output)

    def _apply(self, data: Any, task: ImageTask, dataset: ImageDataset, options: Options, output: str) -> np.ndarray:
        arrays = name_arrays(data, ["raw", *self._predictor.arrays])
        origins = {name: ArrayInMemory((Path(name),), values=values) for name, values in arrays.items()}
        new = plan_image(self._predictor, dataset, {"": dict(origins)}, options)
        for note in new.notes:
            log.info("%s", note)
        with closing(Application(self._predictor, task, new, options)) as application:
            prediction = application.predict()
            return prediction.read() if output == "prediction" else application.segment().volume.read()


def _plain(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return arguments with NumPy's numbers and any sequences as a config has them."""
    sequences = (np.ndarray, np.generic, tuple, list, range)
    return {
        name: np.asarray(value).tolist() if isinstance(value, sequences) else value for name, value in settings.items()
    }
