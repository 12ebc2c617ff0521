"""The loss of the affinities task."""

from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits


class AffinityLoss(nn.Module):
    """Cross-entropy on the first `edges` channels; squared error, after a sigmoid, on any descriptors.

    Each term is the mean of weight times error over all its elements.
    """

    def __init__(self, edges: int, descriptor_weight: float = 1.0) -> None:
        super().__init__()
        self.edges, self.descriptor_weight = edges, descriptor_weight

    def forward(self, output: Tensor, target: Tensor, weight: Tensor) -> dict[str, Tensor]:
        n = self.edges
        edges = binary_cross_entropy_with_logits(output[:, :n], target[:, :n], weight[:, :n])
        if output.shape[1] == n:
            return {"loss": edges}
        descriptors = (weight[:, n:] * (output[:, n:].sigmoid() - target[:, n:]).square()).mean()
        return {"loss": edges + self.descriptor_weight * descriptors, "affinities": edges, "lsds": descriptors}
