"""The check that a user's own model ignores the padding of lists of hits."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from voxmill.errors import UserError, error_prefix
from voxmill.models.binding import BoundModel, evaluating
from voxmill.sampling.hit_lists import HitArrays

# What rounding may change an output by, as a share of the largest. A GPU may compute with 10 bits.
TOLERANCE = 2e-3


def check_padding(model: BoundModel, tensors: Mapping[str, Tensor], hit_inputs: Collection[str]) -> None:
    """Refuse a model whose output for a batch changes when the lists of one of those inputs get twice the slots."""
    for name in hit_inputs:
        arrays = HitArrays.of(name)
        # A model may work in place.
        usual = {array: tensor.clone() for array, tensor in tensors.items()}
        padded = {array: tensor.clone() for array, tensor in tensors.items()}
        for array in (arrays.features, arrays.mask, arrays.coordinates):
            padded[array] = torch.cat([tensors[array], torch.zeros_like(tensors[array])], dim=1)
        with evaluating(model.model), error_prefix(f"with more padding in {name}, as another batch will have"):
            expected = model(usual)["output"]
            output = model(padded)["output"]
        if (output - expected).abs().max() > TOLERANCE * expected.abs().max():
            raise UserError(
                f"its output changes with the padding of {name}, and so with the other events of a batch. "
                f"Give its `forward` the parameter {arrays.mask}, and leave out the slots where that is false.",
                key="model",
            )
