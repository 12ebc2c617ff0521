"""Where results go."""

import re
from dataclasses import dataclass
from pathlib import Path

from voxmill.config.schema import Experiment
from voxmill.delivery import KEPT, Delivery
from voxmill.runs import RunFolder


@dataclass(frozen=True)
class Paths:
    root: Path
    name: str

    @staticmethod
    def of(settings: Experiment) -> "Paths":
        return Paths(Path(settings.results).expanduser(), settings.name)

    def prepared(self, role: str, key: str) -> Path:
        return self.root / "data" / f"{role}-{key}.zarr"

    def statistics(self, key: str) -> Path:
        return self.root / "data" / f"statistics-{key}.json"

    def toy(self, key: str) -> Path:
        return self.root / "data" / f"toy-{key}.h5"

    def sums(self, key: str) -> Path:
        return self.root / "data" / "sums" / f"{key}.npz"

    def mean(self, key: str) -> Path:
        return self.root / "data" / f"mean-{key}.npz"

    def configuration(self, key: str) -> Path:
        return self.root / "data" / f"configuration-{key}.json"

    def targets(self, key: str) -> Path:
        return self.root / "targets" / f"{key}.zarr"

    @property
    def downloads(self) -> Path:
        return self.root / "downloads"

    @property
    def shared_state(self) -> Path:
        return self.root / ".state"

    @property
    def experiment(self) -> Path:
        return self.root / self.name

    @property
    def runs(self) -> Path:
        return self.experiment / "runs"

    def run(self, name: str) -> RunFolder:
        return RunFolder(self.runs / name)

    def preview(self, run: str) -> Path:
        return self.experiment / "previews" / f"{run}.png"

    @property
    def set_aside(self) -> Path:
        return self.experiment / "set-aside"

    def rung(self, iteration: int) -> Path:
        return self.experiment / "halving" / f"{iteration}.json"

    @property
    def model(self) -> Path:
        return self.experiment / "model"

    @property
    def model_delivery(self) -> Delivery:
        return Delivery(self.experiment, "model")

    def kept_folders(self) -> list[Path]:
        """Return the folders with files that were in the way of a result, and may be the user's."""
        places = [self.root / "data", self.root / "targets", self.experiment, *sorted(self.runs.glob("*"))]
        return [place / KEPT for place in places if (place / KEPT).is_dir()]

    @property
    def leaderboard(self) -> Path:
        return self.experiment / "leaderboard.csv"

    @property
    def report(self) -> Path:
        return self.experiment / "report.html"

    @property
    def state(self) -> Path:
        return self.experiment / ".state"

    @property
    def lock(self) -> Path:
        return self.state / "lock"

    @property
    def plans(self) -> Path:
        return self.state / "plans"

    def stored_plans(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.plans.glob("[!.]*.json"), key=lambda file: file.stat().st_mtime_ns)

    def marker(self, job: str) -> Path:
        return self.state / f"{job}.json"

    @property
    def logs(self) -> Path:
        return self.experiment / "logs"

    def log(self, job: str) -> Path:
        return self.logs / f"{job}.log"

    def logged_error(self, job: str) -> str | None:
        """The first in that job's log."""
        text = self.log(job).read_text("utf-8", "replace") if self.log(job).exists() else ""
        return found[1] if (found := re.search(r"^[\d :,-]+ ERROR (.*)", text, re.MULTILINE)) else None
