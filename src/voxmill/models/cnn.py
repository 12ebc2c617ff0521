"""Convolutions that make a vector of features of one image of a detector event."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from voxmill.volumes.box import Point

LAYERS: dict[int, tuple[Any, ...]] = {
    1: (nn.Conv1d, nn.BatchNorm1d, nn.AvgPool1d, torch.contiguous_format),
    2: (nn.Conv2d, nn.BatchNorm2d, nn.AvgPool2d, torch.channels_last),
    3: (nn.Conv3d, nn.BatchNorm3d, nn.AvgPool3d, torch.channels_last_3d),
}
# No level has more channels than this many times the first level's.
WIDEST = 8


class ImageBranch(nn.Module):
    """The convolutions that make a vector of features of one input.

    Each level halves the long axes. The last is flattened, not pooled, since place matters in a detector.
    """

    array_count = 1

    def __init__(self, shape: Point, width: int, depth: int | None, features: int) -> None:
        super().__init__()
        convolution, norm, pool, self.layout = LAYERS[len(shape) - 1]
        channels = shape[0]
        sides = np.array(shape[1:])
        self.levels = nn.Sequential()
        while len(self.levels) < (depth or 1) or (depth is None and sides.max() > 2):
            level_width = width * min(2 ** len(self.levels), WIDEST)
            factors = np.where(sides > 2, 2, 1)
            layers = (
                convolution(channels, level_width, 3, padding=1, bias=False),
                norm(level_width),
                nn.ReLU(inplace=True),
            )
            self.levels.append(nn.Sequential(*layers, pool(factors.tolist(), ceil_mode=True)))
            channels = level_width
            sides = -(-sides // factors)
        self.features = nn.Sequential(nn.Flatten(), nn.Linear(channels * int(sides.prod()), features), nn.SiLU())

    def forward(self, image: Tensor) -> Tensor:
        """Return features of shape `(batch, features)` for images of shape `(batch, channels, *space)`."""
        return self.features(self.levels(image.contiguous(memory_format=self.layout)))
