"""A model, a loss and an optimizer of one's own, for own_model.yaml. None of them knows of voxmill."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits


class ValidNet(nn.Module):
    """Dilated convolutions without padding, and a second head that gives the image back."""

    def __init__(self, in_channels: int, out_channels: int, width: int = 16, dropout: float = 0.0) -> None:
        super().__init__()
        dilations = (1, 1, 2, 4)
        self.body = nn.Sequential()
        for number, dilation in enumerate(dilations):
            convolution = nn.Conv2d(width if number else in_channels, width, 3, dilation=dilation, bias=False)
            self.body.append(nn.Sequential(convolution, nn.BatchNorm2d(width), nn.ReLU()))
        self.head = nn.Sequential(nn.Dropout2d(dropout), nn.Conv2d(width, out_channels, 1))
        self.restore = nn.Conv2d(width, in_channels, 1)
        # With these two, prediction may take blocks of any size.
        self.step, self.context = (1, 1), (sum(dilations), sum(dilations))

    def forward(self, raw: Tensor) -> dict[str, Tensor]:
        features = self.body(raw)
        return {"output": self.head(features), "restored": self.restore(features)}


class TwoTasks(nn.Module):
    """Affinities, and the restored image with a weight that is learnt (Kendall et al., CVPR 2018)."""

    def __init__(self, share: float) -> None:
        super().__init__()
        self.share, self.log_variance = share, nn.Parameter(torch.zeros(()))

    def forward(self, output: Tensor, target: Tensor, weight: Tensor, restored: Tensor, raw: Tensor) -> dict:
        edges = binary_cross_entropy_with_logits(output, target, weight)
        error = (restored - raw).square().mean()
        restoring = error * torch.exp(-self.log_variance) + nn.functional.softplus(self.log_variance)
        return {"loss": edges + self.share * restoring, "edges": edges, "restoring_error": error}


def decay_only_kernels(model: nn.Module, lr: float, decay: float) -> torch.optim.Optimizer:
    kernels = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    others = [parameter for parameter in model.parameters() if parameter.ndim == 1]
    return torch.optim.AdamW([{"params": kernels, "weight_decay": decay}, {"params": others}], lr, weight_decay=0)
