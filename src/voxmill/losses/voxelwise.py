"""The loss of the affinities task."""

from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits


class AffinityLoss(nn.Module):
    """Cross-entropy on the first `edges` channels; squared error, after a sigmoid, on any descriptors.

    Each term is the mean of weight times error over all its elements.
    """

    def __init__(self, edges: int, descriptor_weight: float = 1.0) -> None:
        super().__init__()
        self.edges = edges
        self.descriptor_weight = descriptor_weight

    def forward(self, output: Tensor, target: Tensor, weight: Tensor) -> dict[str, Tensor]:
        n = self.edges
        edges = binary_cross_entropy_with_logits(output[:, :n], target[:, :n], weight[:, :n])
        if output.shape[1] == n:
            return {"loss": edges}
        descriptors = (weight[:, n:] * (output[:, n:].sigmoid() - target[:, n:]).square()).mean()
        return {"loss": edges + self.descriptor_weight * descriptors, "affinities": edges, "lsds": descriptors}


# The losses of the tasks that predict classes. Each term is the mean of weight times error.


# Not infinite, so that a voxel of no class and no weight still gives a number.
RULED_OUT = -1e4


class SquaredError(nn.Module):
    def forward(self, output: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        return (weight * (output - target).square()).mean()


class SoftmaxLoss(nn.Module):
    """Cross-entropy. A voxel whose target allows several classes is right if it is given any of them."""

    def forward(self, output: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        allowed = (output + RULED_OUT * (1 - target)).logsumexp(1)
        return (weight[:, 0] * (output.logsumexp(1) - allowed)).mean()


class HotDistanceLoss(nn.Module):
    """Binary cross-entropy on the first half of the channels, and squared error on the second."""

    def forward(self, output: Tensor, target: Tensor, weight: Tensor) -> dict[str, Tensor]:
        hot, far = zip(*(tensor.chunk(2, dim=1) for tensor in (output, target, weight)))
        classes = binary_cross_entropy_with_logits(hot[0], hot[1], hot[2])
        distances = SquaredError()(*far)
        return {"loss": classes + distances, "classes": classes, "distances": distances}
