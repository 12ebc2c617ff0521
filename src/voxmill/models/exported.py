"""A model that `torch.export` saved, made to behave like the module that it came from."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export.passes import move_to_device_pass
from torch.utils._pytree import tree_map_only


def load_exported(file: Path, device: torch.device) -> nn.Module:
    """Load an exported model as a module that follows `train()` and takes a batch of any size.

    The export itself fixes the mode, and usually the batch size.
    """
    with warnings.catch_warnings(action="ignore"):
        program = move_to_device_pass(torch.export.load(file), device)
        model = torch.export.unflatten(program)
    call = program.module_call_graph[0].signature
    assert call and call.forward_arg_names
    positional = call.in_spec.child(0).num_children
    parameters = []
    for place, name in enumerate(call.forward_arg_names):
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD if place < positional else inspect.Parameter.KEYWORD_ONLY
        parameters.append(inspect.Parameter(name, kind))
    signature = inspect.Signature(parameters)
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    # A batch size that was exported as dynamic is a symbol, and not an `int`.
    size = next(value.shape[0] for value in inputs if isinstance(value, Tensor) and value.shape)
    run = _in_batches_of(size, model.forward) if isinstance(size, int) else model.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        _follow_modes(model)
        return run(*args, **kwargs)

    forward.__signature__ = signature  # type: ignore[attr-defined]
    model.forward = forward  # type: ignore[method-assign]
    return model


def operations(part: nn.Module) -> Iterator[tuple[fx.Node, dict[str, Any]]]:
    """Yield the operations of one part of an exported model, with their arguments by name. Other modules have none."""
    graph = getattr(part, "graph", None)
    if not isinstance(graph, fx.Graph):
        return
    for node in graph.nodes:
        if schema := getattr(node.target, "_schema", None):
            yield node, {argument.name: value for argument, value in zip(schema.arguments, node.args)}


def _follow_modes(model: nn.Module) -> None:
    """Set the flag of each dropout and norm in an exported model to the present mode of its part."""
    for part in model.modules():
        for node, arguments in operations(part):
            has_statistics = arguments.get("running_mean") is not None
            for place, name in enumerate(arguments):
                if name == "train" or (has_statistics and name in ("training", "use_input_stats")):
                    node.update_arg(place, part.training)


def _in_batches_of(size: int, forward: Callable) -> Callable:
    """Wrap a `forward` of a fixed batch size so that it takes any, by splitting the batch and repeating samples."""

    def run(*args: Any, **kwargs: Any) -> Any:
        count = next(len(value) for value in [*args, *kwargs.values()] if isinstance(value, Tensor) and value.ndim > 2)
        if count == size:
            return forward(*args, **kwargs)

        def part(first: int) -> Any:
            rows = torch.arange(first, first + size) % count
            some_args, some_kwargs = tree_map_only(
                Tensor, lambda tensor: tensor[rows] if tensor.ndim > 2 else tensor, (args, kwargs)
            )
            return forward(*some_args, **some_kwargs)

        parts = map(part, range(0, count, size))
        return torch.utils._pytree.tree_map(
            lambda *results: torch.cat(results)[:count] if results[0].ndim else results[0], *parts
        )

    return run
