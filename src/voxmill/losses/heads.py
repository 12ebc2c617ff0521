"""The losses of the heads on events.

Each function gives an error for each event, and each head's term is the mean of the weight times that error.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize, smooth_l1_loss, softplus

# Below this, an absolute error is rounded off. It is in standard deviations of the truth, or in radians.
ROUNDED = 0.05
# The uncertainty's gradient grows as it shrinks, and must not drown those of the heads.
LEAST_SIGMA = 1e-3
SIGMA_FACTOR = 0.2
# The share of the events whose true direction should lie within the predicted radius.
COVERED = math.erf(0.5**0.5)


def class_error(output: Tensor, target: Tensor) -> Tensor:
    """Return each event's cross-entropy, from logits and a column of class numbers."""
    return cross_entropy(output, target[:, 0].long(), reduction="none")


def sigma_of(output: Tensor) -> Tensor:
    """Turn a channel of the output into a standard deviation of at least `LEAST_SIGMA`."""
    return softplus(output) + LEAST_SIGMA


def value_error(output: Tensor, target: Tensor) -> Tensor:
    """Return each event's smoothed absolute error, plus a term for the uncertainty if there is a second channel.

    That channel learns the error's standard deviation, without letting the first neglect hard events.
    """
    error = smooth_l1_loss(output[:, 0], target[:, 0], reduction="none", beta=ROUNDED)
    if output.shape[1] == 1:
        return error
    sigma = sigma_of(output[:, 1])
    miss = (output[:, 0] - target[:, 0]).detach()
    return error + SIGMA_FACTOR * ((miss / sigma).square() / 2 + sigma.log())


def direction_error(output: Tensor, target: Tensor) -> Tensor:
    """Return the chord between each event's two directions. Unlike the cosine's, its gradient lasts at small angles.

    A further channel learns the 68% quantile of the angle, in radians, by the pinball loss on its logarithm. That
    assumes no shape for the errors, whose tails are long, and does not move the direction.
    """
    axes = target.shape[1]
    squared_chord = (normalize(output[:, :axes], dim=1) - target).square().sum(dim=1)
    error = (squared_chord + ROUNDED**2).sqrt() - ROUNDED
    if output.shape[1] == axes:
        return error
    angle = 2 * (squared_chord.detach().sqrt() / 2).clamp(LEAST_SIGMA / 2, 1).asin()
    excess = (angle / sigma_of(output[:, axes])).log()
    return error + SIGMA_FACTOR * (COVERED * excess).maximum((COVERED - 1) * excess)


class Term(NamedTuple):
    """One head's error function, its slices of the output and the target, and the factor on its term."""

    error: Callable[[Tensor, Tensor], Tensor]
    outputs: slice
    targets: slice
    factor: float


class HeadsLoss(nn.Module):
    """The sum of a weighted term for each head."""

    def __init__(self, heads: Mapping[str, Term]) -> None:
        super().__init__()
        self.heads = heads

    def forward(self, output: Tensor, target: Tensor, weight: Tensor) -> dict[str, Tensor]:
        """Return `loss`, and each head's term under its name. `weight` has a value for each event."""
        terms = {
            name: head.factor * (weight * head.error(output[:, head.outputs], target[:, head.targets])).mean()
            for name, head in self.heads.items()
        }
        return {"loss": sum(terms.values(), output.new_zeros(()))} | terms
