"""Further arrays as more input channels of a built-in network."""

import torch
from torch import Tensor, nn


class WithFurtherInputs(nn.Module):
    """Join further arrays to raw's channels. They come as they are stored, so a batch norm standardises them first."""

    def __init__(self, network: nn.Module, further_channels: int, ndim: int) -> None:
        super().__init__()
        self.network = network
        self.step, self.context = network.step, network.context
        self.standardise = (nn.BatchNorm2d if ndim == 2 else nn.BatchNorm3d)(further_channels, affine=False)

    def forward(self, raw: Tensor, *further: Tensor) -> Tensor:
        return self.network(torch.cat([raw, self.standardise(torch.cat(further, dim=1))], dim=1))
