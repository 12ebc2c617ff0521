"""Networks that are made of several: an ensemble, and a second network on top of a first (auto-context).

Each is one module with one set of weights, so it is saved, applied and exported like any single network.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from voxmill.models.binding import BoundModel

# The prefix of the names of a member's weights within those of an ensemble.
MEMBER = "members.{}."


class AutoContext(nn.Module):
    """A network that gets the prediction of a first, frozen one as further channels of raw (Tu and Bai, 2010).

    The first network sees the same augmented patch as the second. So channels that stand for directions, such as
    affinities and shape descriptors, fit raw after any flip, rotation or warp, and need no rule for turning them.
    """

    def __init__(self, first: Any, second: Any, activate: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.first = first.requires_grad_(False).eval()
        self.second = second
        self.activate = activate
        self.step = second.step
        self.context = tuple(one + other for one, other in zip(first.context, second.context))

    def train(self, mode: bool = True) -> Self:
        """Set the second network's mode. The first keeps the statistics that it was trained with."""
        super().train(mode)
        self.first.eval()
        return self

    def forward(self, raw: Tensor, *further: Tensor) -> Tensor:
        """Return the second network's output."""
        prediction = self.activate(self.first(raw, *further).to(raw.dtype))
        return self.second(torch.cat([raw, prediction], dim=1), *further)


class Ensemble(BoundModel):
    """Models that take the same tensors. Its `output` is the mean of their predictions, and so is activated already."""

    def __init__(self, members: Sequence[BoundModel], activate: Callable[[Tensor], Tensor]) -> None:
        self.members = members
        self.activate = activate
        self.model = nn.ModuleDict({"members": nn.ModuleList(member.model for member in members)})
        self.binding = members[0].binding

    def __call__(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Run each member in turn, and return the mean of their predictions."""
        first, *others = self.members
        total = self._predict(first, tensors)
        for member in others:
            total = total + self._predict(member, tensors)
        return {"output": total / len(self.members)}

    def _predict(self, member: BoundModel, tensors: Mapping[str, Tensor]) -> Tensor:
        # A model may change its input in place.
        copies = {name: tensor.clone() for name, tensor in tensors.items()}
        return self.activate(member(copies)["output"].float())


def joined_weights(members: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the weights of an ensemble, given those of its members."""
    return {
        MEMBER.format(number) + name: value for number, weights in enumerate(members) for name, value in weights.items()
    }


def member_weights(weights: Mapping[str, Any], number: int) -> dict[str, Any]:
    """Return the weights of one member of an ensemble, counted from 0.

    >>> member_weights(joined_weights([{"bias": 1}, {"bias": 2}]), 1)
    {'bias': 2}
    """
    prefix = MEMBER.format(number)
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
