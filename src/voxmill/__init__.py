"""Train, compare and apply neural networks on scientific images."""

from os import PathLike
from typing import Any


def load(model: str | PathLike, device: str = "auto", trust_code: bool = False) -> Any:
    """Load a trained model, whose `predict` segments arrays.

    Args:
        model: An experiment's `model` folder, a run's folder, or a `model.pt`.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        trust_code: Whether a model that needs code of its own may run it.
    """
    # Every job and command imports this package, and few need torch.
    from voxmill.loading import load_model

    return load_model(model, device, trust_code)
