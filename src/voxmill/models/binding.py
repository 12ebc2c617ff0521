"""Calling any model or loss with named tensors.

A `Binding` decides which tensor, or which constant, each parameter of a `forward` gets. A `BoundModel` also names what
a model returns, so that any model is a map from named tensors to named tensors.
"""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from voxmill.errors import UserError, suggest, wrap_user_errors

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
# The prefix that makes a layer's name the name of its result.
LAYER = "model."


class Binding:
    """A function or module whose parameters are filled from named tensors and constants.

    `wired` maps parameters, by name or as "0", "1", …, to sources. The others get the tensor of their own name.
    A source is a tensor's name, or else a constant. A list becomes a tensor, and `{"constant": value}` is that value.
    `section` is the section of the config that errors speak of.

    >>> def forward(x, scale, weight=None): return x * scale
    >>> Binding("model", forward, {"0": "raw", "scale": 2})({"raw": torch.ones(1)})
    tensor([2.])
    """

    def __init__(self, section: str, function: Callable, wired: Mapping[str, Any]) -> None:
        self.section = section
        self.function = function
        self.wired = wired
        self.signature = inspect.signature(getattr(function, "forward", function))
        self.parameters = {
            name: parameter for name, parameter in self.signature.parameters.items() if parameter.kind not in _VARIADIC
        }
        try:
            positional = [wired[str(place)] for place in range(sum(map(str.isdecimal, wired)))]
            by_name = {name: source for name, source in wired.items() if not name.isdecimal()}
            given = self.signature.bind_partial(*positional, **by_name)
        except (KeyError, TypeError) as error:
            cause = f"position {error.args[0]} is left out" if isinstance(error, KeyError) else error
            raise UserError(f"{section}.inputs: {cause}. The {section} takes {', '.join(self.parameters)}.") from None
        self.sources: dict[str, Any] = {name: name for name in self.parameters} | given.arguments

    @property
    def names(self) -> set[str]:
        """The names of the tensors that the function would take."""
        return {source for source in [*self.sources.values(), *self.wired.values()] if isinstance(source, str)}

    @property
    def required(self) -> list[str]:
        """The names of the parameters that have no default."""
        return [name for name, parameter in self.parameters.items() if parameter.default is parameter.empty]

    def check(self, provided: Collection[str]) -> None:
        """Raise a `UserError` if the function needs a tensor that is not provided.

        A parameter with a default can do without its tensor, unless it was wired to it.
        """
        for source in [*(self.sources[name] for name in self.required), *self.wired.values()]:
            if isinstance(source, str) and source not in provided:
                raise UserError(
                    f'{self.section}.inputs: the {self.section} asks for "{source}", which nothing provides. '
                    f"Say there which of these it gets: {', '.join(sorted(provided))}."
                )

    def __call__(self, tensors: Mapping[str, Tensor]) -> Any:
        """Call the function with its sources, taken from these tensors."""

        def value(source: Any) -> Any:
            if isinstance(source, list):
                return torch.tensor(source, device=next(iter(tensors.values())).device)
            if isinstance(source, dict):
                return source["constant"]
            return tensors[source] if isinstance(source, str) else source

        call = self.signature.bind_partial()
        for name, source in self.sources.items():
            if name not in self.parameters:
                # This is the function's `*args` or its `**kwargs`.
                if isinstance(source, tuple):
                    call.arguments[name] = tuple(map(value, source))
                else:
                    call.arguments[name] = {keyword: value(entry) for keyword, entry in source.items()}
            elif not isinstance(source, str) or source in tensors:
                call.arguments[name] = value(source)
        with wrap_user_errors(f"the {self.section}"):
            return self.function(*call.args, **call.kwargs)


class BoundModel:
    """A model as a map from named tensors to named tensors.

    Its results are `output.0`, `output.1`, …, the same under any names that they have, and the watched layers.
    `output` is the one that the task reads: that named by `main`, or "output", or else the first. Results that are
    named like all its `parts` are joined to make it. A model that does not name the `sole` array gets it as its first
    argument.
    """

    def __init__(
        self,
        model: nn.Module,
        inputs: Mapping[str, Any],
        outputs: Sequence[str],
        main: str | None,
        sole: str | None = "raw",
        parts: Sequence[str] = (),
    ) -> None:
        self.model = model
        self.outputs = outputs
        self.main = main
        self.parts = parts
        self.binding = Binding("model", model, inputs)
        if sole and not inputs and len(self.binding.required) < 2 and sole not in self.binding.parameters:
            takes_any = bool(inspect.signature(model.forward).parameters)
            self.binding = Binding("model", model, {"0": sole} if takes_any else {})
        self.watched: set[str] = set()
        self.layers: dict[str, Tensor] = {}

    def watch(self, names: Iterable[str]) -> None:
        """Add to the results each layer among these names, such as `model.down.0`."""
        layers = {LAYER + name: layer for name, layer in self.model.named_modules(remove_duplicate=False) if name}
        for name in sorted({name for name in names if name.startswith(LAYER)} - self.watched):
            if name not in layers:
                raise UserError(f'the model has no layer "{name.removeprefix(LAYER)}". {suggest(name, layers)}')
            self.watched.add(name)
            layers[name].register_forward_hook(partial(self._keep, name))

    def __call__(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Run the model, and return its results by name."""
        self.layers = {}
        results = self._named(self.binding(tensors))
        if self.parts and all(name in results for name in self.parts):
            joined = torch.cat([results[name].reshape(len(results[name]), -1) for name in self.parts], dim=1)
            results.setdefault("output", joined)
        main = self.main or ("output" if "output" in results else "output.0")
        if main not in results:
            raise UserError(f'the model returns no "{main}". {suggest(main, results)}', key="model.output")
        return results | self.layers | {"output": results[main]}

    def _named(self, returned: Any) -> dict[str, Tensor]:
        if isinstance(returned, tuple) and hasattr(returned, "_asdict"):
            returned = returned._asdict()
        is_named = isinstance(returned, Mapping)
        if is_named:
            values = list(returned.values())
        elif isinstance(returned, tuple | list):
            values = list(returned)
        else:
            values = [returned]
        if not values or not all(isinstance(value, Tensor) for value in values):
            types = ", ".join(type(value).__name__ for value in values) or "nothing"
            raise UserError(f"it returns {types}. Return a tensor, or a tuple or dict of tensors.", key="model")
        if self.outputs and len(self.outputs) != len(values):
            raise UserError(f"the model returns {len(values)}. Give as many names.", key="model.outputs")
        names = self.outputs or (map(str, returned) if is_named else [])
        return {f"output.{place}": value for place, value in enumerate(values)} | dict(zip(names, values))

    def _keep(self, name: str, layer: nn.Module, given: Any, result: Any) -> Tensor | None:
        """Keep a watched layer's result. The model goes on with a copy, since the next layer may work in place."""
        if not isinstance(result, Tensor):
            raise UserError(f"{name} returns a {type(result).__name__}. Name a layer that returns one tensor.")
        if torch.is_grad_enabled() and result.is_floating_point() and not result.requires_grad:
            # A frozen layer has a gradient too.
            result = result.detach().requires_grad_()
        self.layers[name] = result
        return result.clone()


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Run a module in eval mode and without gradients.

    Afterwards each part has the mode that it had, so that frozen statistics stay frozen.
    """
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        # A model may do more in `train` than set the flag.
        module.train(modes[0][1])
        for part, mode in modes:
            part.training = mode
