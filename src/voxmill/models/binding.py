"""Which named tensor, or which constant, each parameter of a model's or loss's `forward` gets."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from voxmill.errors import UserError, wrap_user_errors

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Binding:
    """`wired` maps parameters, by name or as "0", "1", …, to sources. The others get the tensor of their own name.

    A source is a tensor's name, or else a constant. A list becomes a tensor, and `{"constant": value}` is that value.

    >>> def forward(x, scale, weight=None): return x * scale
    >>> Binding("model", forward, {"0": "raw", "scale": 2})({"raw": torch.ones(1)})
    tensor([2.])
    """

    def __init__(self, section: str, function: Callable, wired: Mapping[str, Any]) -> None:
        self.section, self.function, self.wired = section, function, wired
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
