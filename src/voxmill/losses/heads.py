"""The losses of heads on events. Each gives an error for each event, and each term is the mean of weight times that."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize, smooth_l1_loss, softplus

# In standard deviations of the truth, and in radians: where an absolute error is rounded off.
ROUNDED = 0.05
# The uncertainty's gradient grows as it shrinks, and must not drown those of the heads.
LEAST_SIGMA = 1e-3
SIGMA_FACTOR = 0.2


def class_error(output: Tensor, target: Tensor) -> Tensor:
    return cross_entropy(output, target[:, 0].long(), reduction="none")


def sigma_of(output: Tensor) -> Tensor:
    return softplus(output) + LEAST_SIGMA


def value_error(output: Tensor, target: Tensor) -> Tensor:
    """A second channel learns the error's standard deviation, without letting the first neglect hard events."""
    error = smooth_l1_loss(output[:, 0], target[:, 0], reduction="none", beta=ROUNDED)
    if output.shape[1] == 1:
        return error
    sigma = sigma_of(output[:, 1])
    miss = (output[:, 0] - target[:, 0]).detach()
    return error + SIGMA_FACTOR * ((miss / sigma).square() / 2 + sigma.log())


def direction_error(output: Tensor, target: Tensor) -> Tensor:
    """The chord, whose gradient does not fade at small angles as the cosine's does."""
    return ((normalize(output, dim=1) - target).square().sum(dim=1) + ROUNDED**2).sqrt() - ROUNDED


class Term(NamedTuple):
    error: Callable[[Tensor, Tensor], Tensor]
    outputs: slice
    targets: slice
    factor: float


class HeadsLoss(nn.Module):
    def __init__(self, heads: Mapping[str, Term]) -> None:
        super().__init__()
        self.heads = heads

    def forward(self, output: Tensor, target: Tensor, weight: Tensor) -> dict[str, Tensor]:
        terms = {
            name: head.factor * (weight * head.error(output[:, head.outputs], target[:, head.targets])).mean()
            for name, head in self.heads.items()
        }
        return {"loss": sum(terms.values(), output.new_zeros(()))} | terms
