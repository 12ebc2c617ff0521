"""Warnings about what is allowed in a model or loss, but rarely meant."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from voxmill.models.binding import Binding, BoundModel, evaluating
from voxmill.models.exported import operations


def check_train_mode(model: nn.Module) -> Iterator[str]:
    """Yield a warning if any part of a model that is about to train is in eval mode."""
    if in_eval_mode := [name for name, part in model.named_modules() if not part.training]:
        what = in_eval_mode[0] or "all of it"
        yield (
            f"The model trains in eval mode ({what}), so dropout is off and norms keep their statistics there. "
            "If that is not meant, call `train()` on it; training.freeze is the way to hold a part still."
        )


def check_activations(
    network: BoundModel, loss: Binding, tensors: Mapping[str, Tensor], activated: bool
) -> Iterator[str]:
    """Yield warnings on a doubled activation, a loss that ignores the mask, and norms that will leave seams."""
    model = network.model
    if not activated and is_activated(network, tensors, "output"):
        yield (
            "The model ends in a sigmoid or softmax, but its output is taken for logits, and gets another. "
            "Remove the model's, or write `model.activated: true`."
        )
    if activated and "logit" in f"{getattr(loss.function, '__name__', type(loss.function).__name__)}".lower():
        yield "The loss takes logits, but with model.activated it gets the model's output after its own sigmoid."
    if not loss.names & {"weight", "mask"}:
        yield (
            "The loss takes neither `weight` nor `mask`, so it also learns from what is not labelled: "
            "padding, voxels outside the mask, and edges that leave the data."
        )
    if norms := [name for name, part in model.named_modules() if _measures_its_input(part)]:
        more = " and more" if len(norms) > 3 else ""
        yield (
            f"The model's {', '.join(norms[:3])}{more} take statistics of the block at "
            "hand, so predictions will show seams between blocks. Batch norm with running statistics does not."
        )


def is_activated(network: BoundModel, tensors: Mapping[str, Tensor], result: str) -> bool:
    """Return whether the last operation that makes a result is a sigmoid or a softmax."""
    with evaluating(network.model), torch.enable_grad():
        return type(network(tensors)[result].grad_fn).__name__.startswith(("Sigmoid", "Softmax"))


def _measures_its_input(part: nn.Module) -> bool:
    """Return whether a layer normalises by the statistics of its input over space, even in eval mode."""
    if isinstance(part, nn.modules.batchnorm._NormBase):
        return not part.track_running_stats
    if isinstance(part, nn.LayerNorm):
        return len(part.normalized_shape) > 1
    return isinstance(part, nn.GroupNorm) or any(
        "num_groups" in arguments
        or arguments.get("running_mean", ...) is None
        or len(arguments.get("normalized_shape", ())) > 1
        for _, arguments in operations(part)
    )
