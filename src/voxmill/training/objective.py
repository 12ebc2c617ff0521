"""Model and loss as one module, so that both are trained, and shared between processes, alike."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from voxmill.errors import UserError
from voxmill.metrics.scorer import RESERVED_COLUMNS
from voxmill.models.binding import Binding, BoundModel
from voxmill.models.receptive_field import Scale, on_data_grid
from voxmill.sampling.batch import Batch
from voxmill.training.expansion import batch_on_device
from voxmill.training.precision import autocast
from voxmill.volumes.box import Box


@dataclass
class MicroBatch:
    """The samples of one pass through the network. The pass fills in its results by name, and the terms of the loss."""

    batch: Batch
    results: dict[str, Tensor] = field(default_factory=dict)
    terms: dict[str, Tensor] = field(default_factory=dict)


class Objective(nn.Module):
    """The network and its loss, as one module that maps a micro-batch to the loss's value.

    The loss gets float32 at any precision of the network. It gets the batch's arrays cropped to what the output covers.
    """

    def __init__(
        self,
        network: BoundModel,
        loss: Binding,
        activate: Callable[[Tensor], Tensor],
        scale: Scale,
        device: torch.device,
        precision: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.network = network
        self.binding = loss
        self.activate = activate
        self.scale = scale
        self.device = device
        self.model = network.model
        self.loss = loss.function if isinstance(loss.function, nn.Module) else nn.Module()
        self.precision = precision

    def forward(self, micro_batch: MicroBatch) -> Tensor:
        """Return the total loss of a micro-batch, and record the network's results and the loss's terms in it."""
        wanted = self.network.binding.names | self.binding.names
        arrays = batch_on_device(micro_batch.batch, self.device, wanted)
        with autocast(self.device, self.precision):
            results = self.network(arrays)
        output = results["output"] = on_data_grid(results["output"], self.scale)
        for value in results.values():
            if value.requires_grad:
                value.retain_grad()

        shape = output.shape[2:]
        covered = {}
        for name, array in arrays.items():
            extent = Box.of(array.shape[array.ndim - len(shape) :])
            covered[name] = array[extent.centre(shape).index]
        # torch's own losses call the output `input`.
        tensors = {"input": output} | covered | results
        tensors = {name: value.float() if value.is_floating_point() else value for name, value in tensors.items()}
        if "prediction" in self.binding.names:
            tensors.setdefault("prediction", self.activate(tensors["output"]))
        self.binding.check({*tensors, *micro_batch.batch.names, "prediction"})
        terms = _as_terms(self.binding(tensors))
        micro_batch.results = results
        micro_batch.terms = {name: term.detach() for name, term in terms.items()}
        return terms["loss"]


def _as_terms(returned: Any) -> dict[str, Tensor]:
    """Return what a loss returned as scalar tensors by name. "loss" comes first, and by default is the sum of all."""
    terms = dict(returned) if isinstance(returned, Mapping) and returned else {"loss": returned}
    for name, term in terms.items():
        if not isinstance(name, str) or not re.fullmatch(r"\w+([ ./-]\w+)*", name) or RESERVED_COLUMNS.fullmatch(name):
            raise UserError(f'history.csv and MLflow cannot take a term named "{name}". Rename it.', key="loss")
        if not isinstance(term, Tensor | float | int) or torch.as_tensor(term).numel() != 1:
            cause = f"has the shape {list(term.shape)}" if isinstance(term, Tensor) else f"is a {type(term).__name__}"
            raise UserError(
                f'its "{name}" {cause}. Return one number as a tensor, or a dict of such terms.', key="loss"
            )
        terms[name] = torch.as_tensor(term).reshape(())
    return {"loss": terms["loss"] if "loss" in terms else functools.reduce(torch.add, terms.values())} | terms
