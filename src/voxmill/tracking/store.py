"""Where MLflow keeps an experiment."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from voxmill.config.schema import Experiment
from voxmill.credentials import masked, revealed
from voxmill.errors import error_prefix
from voxmill.planning.paths import Paths

URI_VARIABLE = "MLFLOW_TRACKING_URI"
ID_TAG, SWEEP = "voxmill.id", "sweep"
TRAININGS = f"tags.`{ID_TAG}` != '{SWEEP}'"
"""A filter for all runs but a sweep's parent."""


@dataclass(frozen=True)
class Store:
    uri: str = field(repr=False)
    """It may hold a password. Other processes get it in their environment, and never on a command line."""
    paths: Paths

    @staticmethod
    def of(settings: Experiment) -> "Store":
        paths = Paths.of(settings)
        # Masking notes the variable's password, so that it is kept out of messages too.
        named = settings.tracking.uri or masked(os.environ.get(URI_VARIABLE, ""))
        with error_prefix("tracking.uri"):
            return Store(revealed(named) or f"sqlite:///{paths.root / 'mlflow.db'}", paths)

    @property
    def is_server(self) -> bool:
        return self.uri.startswith(("http://", "https://", "databricks"))

    @property
    def artifacts(self) -> Path:
        """What `mlflow-artifacts:/` means without a server. No path is stored, so the results can move."""
        return self.paths.root / "mlartifacts"
