"""Which named tensor, or which constant, each parameter of a model's or loss's `forward` gets."""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from voxmill.errors import UserError, suggest, wrap_user_errors

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Binding:
    """`wired` maps parameters, by name or as "0", "1", …, to sources. The others get the tensor of their own name.

    A source is a tensor's name, or else a constant. A list becomes a tensor, and `{"constant": value}` is that value.

    >>> def forward(x, scale, weight=None): return x * scale
    >>> Binding("model", forward, {"0": "raw", "scale": 2})({"raw": torch.ones(1)})
    tensor([2.])
    """

    def __init__(self, section: str, function: Callable, wired: Mapping[str, Any]) -> None:
        self.section = section
        self.function = function
        self.wired = wired
        self.signature = inspect.signature(getattr(function, "forward", function))
        self.parameters = {name: p for name, p in self.signature.parameters.items() if p.kind not in _VARIADIC}
        try:
            positional = [wired[str(place)] for place in range(sum(map(str.isdecimal, wired)))]
            given = self.signature.bind_partial(*positional, **{n: s for n, s in wired.items() if not n.isdecimal()})
        except (KeyError, TypeError) as error:
            cause = f"position {error.args[0]} is left out" if isinstance(error, KeyError) else error
            raise UserError(f"{section}.inputs: {cause}. The {section} takes {', '.join(self.parameters)}.") from None
        self.sources: dict[str, Any] = {name: name for name in self.parameters} | given.arguments

    @property
    def names(self) -> set[str]:
        """Of the tensors that it would take."""
        return {s for s in [*self.sources.values(), *self.wired.values()] if isinstance(s, str)}

    @property
    def required(self) -> list[str]:
        return [name for name, parameter in self.parameters.items() if parameter.default is parameter.empty]

    def check(self, provided: Collection[str]) -> None:
        """A parameter with a default can do without its tensor, unless it was wired to it."""
        for source in [*(self.sources[name] for name in self.required), *self.wired.values()]:
            if isinstance(source, str) and source not in provided:
                raise UserError(
                    f'{self.section}.inputs: the {self.section} asks for "{source}", which nothing provides. '
                    f"Say there which of these it gets: {', '.join(sorted(provided))}."
                )

    def __call__(self, tensors: Mapping[str, Tensor]) -> Any:
        def value(source: Any) -> Any:
            if isinstance(source, list):
                return torch.tensor(source, device=next(iter(tensors.values())).device)
            if isinstance(source, dict):
                return source["constant"]
            return tensors[source] if isinstance(source, str) else source

        call = self.signature.bind_partial()
        for name, source in self.sources.items():
            if name not in self.parameters:
                many = isinstance(source, tuple)
                call.arguments[name] = tuple(map(value, source)) if many else {n: value(s) for n, s in source.items()}
            elif not isinstance(source, str) or source in tensors:
                call.arguments[name] = value(source)
        with wrap_user_errors(f"the {self.section}"):
            return self.function(*call.args, **call.kwargs)


# Any model as a map from named tensors to named tensors.


LAYER = "model."


class BoundModel:
    """Its results are `output.0`, `output.1`, …, the same under any names that they have, and watched layers.

    `output` is the one that the task reads: that named by `main`, or "output", or else the first. Results that are
    named like all its `parts` are joined to make it. A model that does not name the `sole` array gets that first.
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
        is_many = isinstance(returned, tuple | list)
        values = list(returned.values() if is_named else returned if is_many else [returned])
        if not values or not all(isinstance(value, Tensor) for value in values):
            found = ", ".join(type(value).__name__ for value in values) or "nothing"
            raise UserError(f"it returns {found}. Return a tensor, or a tuple or dict of tensors.", key="model")
        if self.outputs and len(self.outputs) != len(values):
            raise UserError(f"the model returns {len(values)}. Give as many names.", key="model.outputs")
        names = self.outputs or (map(str, returned) if is_named else [])
        return {f"output.{place}": value for place, value in enumerate(values)} | dict(zip(names, values))

    def _keep(self, name: str, layer: nn.Module, given: Any, result: Any) -> Tensor | None:
        """The model goes on with a copy, since the next layer may work in place."""
        if not isinstance(result, Tensor):
            raise UserError(f"{name} returns a {type(result).__name__}. Name a layer that returns one tensor.")
        if torch.is_grad_enabled() and result.is_floating_point() and not result.requires_grad:
            # A frozen layer has a gradient too.
            result = result.detach().requires_grad_()
        self.layers[name] = result
        return result.clone()


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Afterwards each part has the mode that it had, so that frozen statistics stay frozen."""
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
