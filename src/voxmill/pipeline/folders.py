"""A run's folder: the record of one training. MLflow and the report only mirror it."""

import csv
import io
import itertools
import re
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from voxmill.config.experiment import Experiment
from voxmill.credentials import masked_settings
from voxmill.errors import check_format
from voxmill.files import LockBusy, is_held, locked, read_json, write_json, write_text
from voxmill.pipeline.delivery import KEPT, Delivery

RECORD_FORMAT = 1


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def history_file(self) -> Path:
        return self.path / "history.csv"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def model_file(self) -> Path:
        return self.path / "model.pt"

    @property
    def snapshots(self) -> Path:
        return self.path / "snapshots.zarr"

    @property
    def pictures(self) -> Path:
        return self.path / "snapshots"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.json"

    @property
    def confusion_file(self) -> Path:
        return self.path / "confusion.json"

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def record_file(self) -> Path:
        return self.path / "run.json"

    @property
    def decoder_file(self) -> Path:
        return self.path / "decoder.json"

    @property
    def code(self) -> Path:
        return self.path / "code"

    @property
    def log_file(self) -> Path:
        return self.path / "train.log"

    @property
    def summaries(self) -> Path:
        return self.path / "tensorboard"

    def timing_file(self, dataset: str = "") -> Path:
        return self.path / "timing" / (f"prediction-{dataset}.json" if dataset else "training.json")

    def lock(self) -> AbstractContextManager[None]:
        return locked(self.path / ".lock", f"{self.path} is being trained")

    @property
    def is_training(self) -> bool:
        return self.record().get("state") == "training" and is_held(self.path / ".lock")

    def predictions(self, dataset: str) -> Path:
        return self.path / "predictions" / f"{dataset}.zarr"

    def delivery(self, stage: str, dataset: str) -> Delivery:
        """Return what a stage puts into `predictions/` for one dataset."""
        return Delivery(self.path, f"{stage}-{dataset}")

    def result(self, dataset: str, item: str, kind: str) -> Path:
        return self.predictions(dataset) / item / kind

    def overlay(self, dataset: str) -> Path:
        return self.path / "overlays" / f"{dataset}.png"

    def worst(self, dataset: str) -> Path:
        return self.path / "worst" / f"{dataset}.png"

    def animation(self, dataset: str) -> Path:
        return self.overlay(dataset).with_suffix(".webp")

    def record(self) -> dict[str, Any]:
        """The run's `id`, `state` and the like; empty before it has started."""
        if not self.record_file.exists():
            return {}
        record = read_json(self.record_file)
        check_format(record["format"], RECORD_FORMAT, self.record_file)
        return record

    def update_record(self, **values: Any) -> None:
        write_json(self.record_file, {"format": RECORD_FORMAT} | self.record() | values)

    def validation_scores(self) -> dict[int, dict[str, float | None]]:
        """The validation scores that were taken during training, in the order of their iterations."""
        return dict(sorted((int(at), scores) for at, scores in self.record().get("assessed", {}).items()))

    def set_aside(self, parent: Path) -> Path:
        parent.mkdir(exist_ok=True)
        places = (parent / f"{self.path.name}.{number}" for number in itertools.count(1))
        with self.lock():
            return self.path.rename(next(place for place in places if not place.exists()))

    def note_if_killed(self) -> None:
        """A trainer that was killed could not say so itself."""
        if self.record().get("state") == "training":
            with suppress(LockBusy), self.lock():
                if self.record()["state"] == "training":
                    self.update_record(state="interrupted", reason="its trainer was killed")

    @property
    def diverged(self) -> bool:
        return self.record().get("state") == "diverged"

    @property
    def learnt_nothing(self) -> str | None:
        """The evidence and the likely cause, if its scores are no better than those of a trivial result."""
        return self.record().get("learnt_nothing")

    def config(self) -> dict[str, Any]:
        return yaml.safe_load(self.config_file.read_bytes())

    def write_config(self, settings: dict[str, Any]) -> None:
        write_text(self.config_file, yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True))

    def remove_credentials(self) -> None:
        """Mask the URLs in a config that voxmill 0.1 wrote, before it is shown or sent anywhere."""
        config = self.config()
        if masked_settings(config) != config:
            self.write_config(masked_settings(config))

    def scores(self) -> dict[str, float | None]:
        """By "<dataset>/<metric>", with `None` for what is absent; empty before the run is scored."""
        metrics = read_json(self.metrics_file) if self.metrics_file.exists() else {}
        return {f"{dataset}/{name}": value for dataset, found in metrics.items() for name, value in found.items()}

    def timing(self) -> dict[str, dict[str, float]]:
        """By "training", "validation" and "prediction/<dataset>"."""
        files = sorted(self.path.glob("timing/[!.]*.json"), key=lambda file: (file != self.timing_file(), file))
        return {name: found for file in files for name, found in read_json(file).items()}

    def history(self) -> list[dict[str, float]]:
        """The whole rows so far, without their empty cells. The trainer may be in the middle of one."""
        text = self.history_file.read_text(encoding="utf-8") if self.history_file.exists() else ""
        rows = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1]))
        return [{name: float(cell) for name, cell in row.items() if cell} for row in rows]


def by_iteration(folder: Path, suffix: str = "") -> dict[int, Path]:
    """The entries of a folder that are named after an iteration, in order."""
    found = {path.name.removesuffix(suffix): path for path in folder.glob(f"*{suffix}")}
    return dict(sorted((int(name), path) for name, path in found.items() if name.isdecimal()))


class _Dumper(yaml.SafeDumper):
    """Sections as blocks and lists on one line, as people write them."""

    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> yaml.SequenceNode:
        return super().represent_sequence(tag, sequence, flow_style=True)


# Where results go.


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
