"""The network that settings describe, and the device to run it on."""

import torch

from voxmill.config.schema import Model
from voxmill.errors import UserError
from voxmill.models.levels import Levels
from voxmill.models.unet import UNet
from voxmill.volumes.geometry import Geometry


def build_network(model: Model, geometry: Geometry, inputs: int, outputs: int) -> UNet:
    assert model.pooling is not None
    return UNet(inputs, outputs, model.width, Levels.of(geometry.voxel_size, model.pooling))


def choose_device(wanted: str, threads: int) -> torch.device:
    torch.set_num_threads(threads)
    if wanted == "cuda" and not torch.cuda.is_available():
        raise UserError("training.device: torch sees no CUDA GPU here. Write `auto` or `cpu`, or run where one is.")
    return torch.device("cuda" if wanted != "cpu" and torch.cuda.is_available() else "cpu")
