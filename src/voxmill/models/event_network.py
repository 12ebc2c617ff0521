"""The built-in network for detector events, which joins the features of all its inputs, be they images or hits."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


class EventNetwork(nn.Module):
    """A network with a branch for each input. Dense layers join the branches.

    A branch turns as many arrays as its `array_count` says into that many `features` for each event.
    """

    def __init__(self, branches: Sequence[nn.Module], outputs: int, features: int, dropout: float) -> None:
        super().__init__()
        self.branches: Any = nn.ModuleList(branches)
        self.trunk = nn.Sequential(nn.Dropout(dropout), nn.Linear(features * len(branches), features), nn.SiLU())
        self.head = nn.Linear(features, outputs)

    def forward(self, *arrays: Tensor) -> Tensor:
        """Return outputs of shape `(events, outputs)`, given the arrays of all branches in their order."""
        remaining = iter(arrays)
        features = [branch(*itertools.islice(remaining, branch.array_count)) for branch in self.branches]
        return self.head(self.trunk(torch.cat(features, dim=1)))
