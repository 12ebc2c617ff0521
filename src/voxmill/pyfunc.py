"""What `mlflow.pyfunc.load_model` makes of an experiment's `model` folder. Saved models name this module."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from voxmill.loading import load_model


@dataclass(frozen=True)
class _ModelForMlflow:
    """A model whose `predict` takes its settings as MLflow passes them."""

    model: Any

    def predict(self, data: Any, params: Mapping[str, Any] | None = None) -> Any:
        """Apply the model. MLflow gives an empty value for each parameter that the caller has left out."""
        return self.model.predict(
            data, **{name: value for name, value in (params or {}).items() if np.size(value) > 1 or value}
        )


def _load_pyfunc(path: str, model_config: Mapping[str, Any] | None = None) -> object:
    """Return the object whose `predict` applies the model in that folder. MLflow calls this function by its name."""
    return _ModelForMlflow(load_model(path, "auto", (model_config or {}).get("trust_code") is True))
