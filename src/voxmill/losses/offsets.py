"""The loss of the embedding task, on what a network puts out."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from voxmill.losses.classes import SoftmaxLoss
from voxmill.losses.embedding import SpatialEmbeddingLoss


class OffsetLoss(nn.Module):
    """The output has the channels that `spatial` takes, but offsets for embeddings and a logit for the seediness.

    Then come the logits of the target: the foreground, and any classes. `steps` is a voxel's length in coordinates.
    """

    def __init__(
        self, spatial: SpatialEmbeddingLoss, steps: Sequence[float], foreground: float, classes: float
    ) -> None:
        super().__init__()
        self.spatial, self.steps, self.factors = spatial, steps, {"foreground": foreground, "classes": classes}

    def forward(self, output: Tensor, gt: Tensor, target: Tensor, weight: Tensor) -> dict[str, Tensor]:
        ndim, heads = len(self.steps), target.shape[1]
        sections = [ndim, output.shape[1] - ndim - heads - 1, 1, 1, heads - 1]
        offsets, others, seediness, foreground, classes = output.contiguous().split(sections, dim=1)
        axes = (step * torch.arange(side, device=output.device) for step, side in zip(self.steps, output.shape[2:]))
        embeddings = offsets + torch.stack(torch.meshgrid(*axes, indexing="ij"))
        terms = self.spatial(torch.cat([embeddings, others, seediness.sigmoid()], dim=1), gt, weight[:, 0] == 0)

        added = {"foreground": binary_cross_entropy_with_logits(foreground, target[:, :1], weight[:, :1])}
        if heads > 1:
            added["classes"] = SoftmaxLoss()(classes, target[:, 1:], weight[:, 1:])
        return terms | added | {"loss": terms["loss"] + sum(self.factors[name] * added[name] for name in added)}
