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
    """Refuse a model whose output changes when the lists of one of those inputs get more padding."""
    for name in hit_inputs:
        arrays = HitArrays.of(name)
        lists = (arrays.features, arrays.mask, arrays.coordinates)
        # A maximum over all slots changes only when an event gets its first padding. So a second batch has none: each
        # slot of an event holds that event's first hit.
        filled = {**tensors, **{array: tensors[array][:, :1].expand_as(tensors[array]) for array in lists}}
        for batch in (tensors, filled):
            padded = {array: torch.cat([batch[array], torch.zeros_like(batch[array])], dim=1) for array in lists}
            with error_prefix(f"with more padding in {name}, as another batch will have"):
                expected = _output(model, batch)
                output = _output(model, {**batch, **padded})
            if ((output - expected).abs() > TOLERANCE * expected.nan_to_num(0, 0, 0).abs().max()).any():
                raise UserError(
                    f"its output changes with the padding of {name}, and so with the other events of a batch. "
                    f"Give its `forward` the parameter {arrays.mask}, and leave out the slots where that is false.",
                    key="model",
                )


def _output(model: BoundModel, batch: Mapping[str, Tensor]) -> Tensor:
    """Return a model's output for a copy of a batch, since it may work in place."""
    with evaluating(model.model):
        return model({name: tensor.clone() for name, tensor in batch.items()})["output"]
