"""The losses of the tasks that predict classes. Each term is the mean of weight times error."""

from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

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
        classes, distances = binary_cross_entropy_with_logits(hot[0], hot[1], hot[2]), SquaredError()(*far)
        return {"loss": classes + distances, "classes": classes, "distances": distances}
