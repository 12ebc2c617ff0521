"""A U-Net for two or three dimensions (Ronneberger et al., MICCAI 2015)."""

from typing import Any

import torch
from torch import Tensor, nn

from voxmill.models.levels import CONVOLUTIONS_PER_LEVEL, Levels
from voxmill.volumes.box import Point

LAYERS: dict[int, tuple[Any, ...]] = {
    2: (nn.Conv2d, nn.BatchNorm2d, nn.MaxPool2d, nn.ConvTranspose2d, nn.AvgPool2d, "bilinear"),
    3: (nn.Conv3d, nn.BatchNorm3d, nn.MaxPool3d, nn.ConvTranspose3d, nn.AvgPool3d, "trilinear"),
}


class UNet(nn.Module):
    """Logits on the input's grid. The width doubles with each level.

    Batch norm is a fixed map once trained. Group and instance norm take statistics of the block
    at hand, which would show as seams between blocks.
    """

    def __init__(self, inputs: int, outputs: int, width: int, levels: Levels) -> None:
        super().__init__()
        self.step, self.context = levels.step, levels.context
        ndim = len(self.step)
        convolution, _, pool, transposed, average, linear = LAYERS[ndim]
        widths = [width * 2**level for level in range(len(levels.kernels))]

        self.down = nn.ModuleList(map(convolutions, [inputs, *widths], widths, levels.kernels))
        self.pool = nn.ModuleList(pool(factor) for factor in levels.pooling)
        self.unpool = nn.ModuleList(transposed(2 * w, w, f, f) for w, f in zip(widths, levels.pooling))
        self.up = nn.ModuleList(convolutions(2 * w, w, k) for w, k in zip(widths[:-1], levels.kernels))
        self.head = convolution(width, outputs, 1)
        is_strided, factors = max(levels.stride) > 1, tuple(map(float, levels.stride))
        self.coarsen = average(levels.stride) if is_strided else nn.Identity()
        self.refine = nn.Upsample(scale_factor=factors, mode=linear) if is_strided else nn.Identity()

        self.layout = torch.channels_last_3d if ndim == 3 else torch.channels_last
        self.to(memory_format=self.layout)  # type: ignore[call-overload]

    def forward(self, raw: Tensor) -> Tensor:
        features = self.down[0](self.coarsen(raw).contiguous(memory_format=self.layout))
        skipped = []
        for pool, down in zip(self.pool, self.down[1:]):
            skipped.append(features)
            features = down(pool(features))
        for unpool, up in zip(reversed(self.unpool), reversed(self.up)):
            features = up(torch.cat([skipped.pop(), unpool(features)], dim=1))
        return self.refine(self.head(features))


def convolutions(inputs: int, outputs: int, kernel: Point) -> nn.Sequential:
    convolution, norm, *_ = LAYERS[len(kernel)]
    padding = tuple(side // 2 for side in kernel)
    layers = nn.Sequential()
    for width in [inputs] + [outputs] * (CONVOLUTIONS_PER_LEVEL - 1):
        layers.append(convolution(width, outputs, kernel, padding=padding, bias=False))
        layers.append(norm(outputs))
        layers.append(nn.ReLU(inplace=True))
    return layers
