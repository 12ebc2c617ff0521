"""Models and losses map named tensors to named tensors."""

import inspect
from collections.abc import Mapping

from torch import Tensor, nn


def call(module: nn.Module, tensors: Mapping[str, Tensor], result: str) -> dict[str, Tensor]:
    """Give `forward` the tensors that its parameters name. A lone tensor that it returns is named `result`."""
    names = inspect.signature(module.forward).parameters
    returned = module(**{name: tensors[name] for name in names if name in tensors})
    return {result: returned} if isinstance(returned, Tensor) else dict(returned)
