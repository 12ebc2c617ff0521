"""A U-Net for two or three dimensions (Ronneberger et al., MICCAI 2015).

`WithFurtherInputs` gives any built-in network further arrays as more input channels.
"""

from typing import Any

import torch
from torch import Tensor, nn

from voxmill.models.levels import CONVOLUTIONS_PER_LEVEL, Levels
from voxmill.volumes.box import Point

LAYERS: dict[int, tuple[Any, ...]] = {
    2: (nn.Conv2d, nn.BatchNorm2d, nn.MaxPool2d, nn.ConvTranspose2d),
    3: (nn.Conv3d, nn.BatchNorm3d, nn.MaxPool3d, nn.ConvTranspose3d),
}


class UNet(nn.Module):
    """A U-Net that gives logits on the input's grid. The width doubles with each level.

    With a stride, the first convolution takes that many voxels into one, and the head gives a value for each of them.

    Batch norm is a fixed map once trained. Group and instance norm take statistics of the block
    at hand, which would show as seams between blocks.
    """

    def __init__(self, inputs: int, outputs: int, width: int, levels: Levels) -> None:
        super().__init__()
        self.step = levels.step
        self.context = levels.context
        ndim = len(self.step)
        stride = levels.stride
        convolution, _, pool, transposed = LAYERS[ndim]
        widths = [width * 2**level for level in range(len(levels.kernels))]

        self.down = nn.ModuleList([convolutions(inputs, width, levels.kernels[0], stride)])
        self.down.extend(map(convolutions, widths, widths[1:], levels.kernels[1:]))
        self.pool = nn.ModuleList(pool(factor) for factor in levels.pooling)
        self.unpool = nn.ModuleList(
            transposed(2 * channels, channels, factor, factor) for channels, factor in zip(widths, levels.pooling)
        )
        self.up = nn.ModuleList(
            convolutions(2 * channels, channels, kernel) for channels, kernel in zip(widths[:-1], levels.kernels)
        )
        self.head = transposed(width, outputs, stride, stride) if max(stride) > 1 else convolution(width, outputs, 1)

        self.layout = torch.channels_last_3d if ndim == 3 else torch.channels_last
        self.to(memory_format=self.layout)  # type: ignore[call-overload]

    def forward(self, raw: Tensor) -> Tensor:
        """Return logits of shape `(batch, outputs, *space)`."""
        features = self.down[0](raw.contiguous(memory_format=self.layout))
        skipped = []
        for pool, down in zip(self.pool, self.down[1:]):
            skipped.append(features)
            features = down(pool(features))
        for unpool, up in zip(reversed(self.unpool), reversed(self.up)):
            features = up(torch.cat([skipped.pop(), unpool(features)], dim=1))
        return self.head(features)


def convolutions(inputs: int, outputs: int, kernel: Point, stride: Point | None = None) -> nn.Sequential:
    """Return the convolutions of one level, each with a batch norm and a ReLU. Only the first has the stride."""
    convolution, norm, *_ = LAYERS[len(kernel)]
    padding = tuple(side // 2 for side in kernel)
    dense = (1,) * len(kernel)
    layers = nn.Sequential()
    for number in range(CONVOLUTIONS_PER_LEVEL):
        # Only the first convolution changes the number of channels, or has a stride.
        width = inputs if number == 0 else outputs
        strides = stride if stride and number == 0 else dense
        sides = tuple(side + length - 1 for side, length in zip(kernel, strides))
        layers.append(convolution(width, outputs, sides, strides, padding, bias=False))
        layers.append(norm(outputs))
        layers.append(nn.ReLU(inplace=True))
    return layers


class WithFurtherInputs(nn.Module):
    """A network that gets further arrays joined to raw's channels.

    They come as they are stored, so a batch norm standardises them first.
    """

    def __init__(self, network: nn.Module, further_channels: int, ndim: int) -> None:
        super().__init__()
        self.network = network
        self.step = network.step
        self.context = network.context
        self.standardise = (nn.BatchNorm2d if ndim == 2 else nn.BatchNorm3d)(further_channels, affine=False)

    def forward(self, raw: Tensor, *further: Tensor) -> Tensor:
        """Return the network's output for raw and the standardised further arrays."""
        return self.network(torch.cat([raw, self.standardise(torch.cat(further, dim=1))], dim=1))
