"""Where MLflow keeps an experiment."""

from dataclasses import dataclass
from pathlib import Path

from voxmill.config.schema import Experiment
from voxmill.planning.paths import Paths

ID_TAG, SWEEP = "voxmill.id", "sweep"
TRAININGS = f"tags.`{ID_TAG}` != '{SWEEP}'"
"""A filter for all runs but a sweep's parent."""


@dataclass(frozen=True)
class Store:
    uri: str
    paths: Paths

    @staticmethod
    def of(settings: Experiment) -> "Store":
        paths = Paths.of(settings)
        return Store(settings.tracking.uri or f"sqlite:///{paths.root / 'mlflow.db'}", paths)

    @property
    def is_server(self) -> bool:
        return self.uri.startswith(("http://", "https://", "databricks"))

    @property
    def artifacts(self) -> Path:
        """What `mlflow-artifacts:/` means without a server. No path is stored, so the results can move."""
        return self.paths.root / "mlartifacts"
