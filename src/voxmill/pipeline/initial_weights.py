"""Finding the weights that a run starts from: those of another run, a file, or a model on the Hugging Face hub."""

import csv
import re
from dataclasses import dataclass
from pathlib import Path

from voxmill.errors import UserError
from voxmill.pipeline.downloads import HUB_FILES, fetch_from_hub
from voxmill.pipeline.folders import Paths, RunFolder
from voxmill.pipeline.hashing import HashCache, digest, file_stamp

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")


@dataclass(frozen=True)
class InitialWeights:
    """A file of weights, as planning has found it."""

    identity: str
    """A hash of the weights, which goes into the run's key."""
    file: Path | None = None
    """The file, or `None` if it is gone and only runs that have started from it remain."""
    stamp: str = ""

    def checked_file(self) -> Path:
        """Return the file, or raise a `UserError` if it is gone or has changed since the plan was made."""
        if self.file is None or not self.file.exists() or _stamp(self.file) != self.stamp:
            raise UserError(f"{self.file or 'the file'} is gone, or changed after planning. Call snakemake again.")
        return self.file


def find_pretrained(given: str, hashes: HashCache) -> InitialWeights:
    """Find the weights of `model.pretrained`: a file, a copy of a model's folder on the hub, or its name there."""
    path = Path(given).expanduser()
    file = next((file for file in (path, *(path / name for name in HUB_FILES)) if file.is_file()), None)
    if file is None and (path.exists() or path.suffix in WEIGHT_SUFFIXES or not HUB_NAME.fullmatch(given)):
        cause = f"holds no {' or '.join(HUB_FILES)}" if path.exists() else "does not exist"
        raise UserError(f"{path} {cause}. Give a file of weights, or a model on the hub, like timm/resnet18.a1_in1k.")
    file = file or fetch_from_hub(given)
    return InitialWeights(hashes.sha256(file), file, _stamp(file))


def find_weights(given: str, paths: Paths, hashes: HashCache) -> InitialWeights:
    """Find the weights of `training.init_from`: a file, a run's folder, or the best run of an experiment."""
    try:
        file = locate_weights(Path(given).expanduser(), paths)
    except UserError:
        # A run that has started has its own checkpoint, and so does not need them again.
        records = sorted(paths.runs.glob("*/run.json"), key=lambda record: record.stat().st_mtime_ns, reverse=True)
        for record in records:
            origin = RunFolder(record.parent).record().init_from
            if origin and origin["path"] == given:
                return InitialWeights(origin["identity"])
        raise
    return InitialWeights(_identity_in_run(file) or hashes.sha256(file), file, _stamp(file))


def _identity_in_run(file: Path) -> str | None:
    """Return the identity of a run's `model.pt`. Tuning a decoder rewrites that file, but not its weights."""
    folder = RunFolder(file.parent)
    if file != folder.model_file:
        return None
    record = folder.record()
    return None if record.best_iteration is None else digest(record.id, record.best_iteration)


def _stamp(file: Path) -> str:
    return _identity_in_run(file) or file_stamp([file])


def locate_weights(path: Path, paths: Paths) -> Path:
    """Return the file of weights that a path stands for, here or among the results."""
    place = next((candidate for candidate in (path, paths.root / path) if candidate.exists()), None)
    if place is None:
        raise UserError(
            f"{path} does not exist, neither here nor in {paths.root}. "
            "Give a file of weights, a run's folder, or the name of an experiment that has finished."
        )
    if place.is_file():
        return place
    if place.resolve() == paths.experiment.resolve():
        raise UserError(f"{path} is this experiment, whose best run would change. Give a run's folder.")
    file = RunFolder(best_run(place) if (place / "runs").is_dir() else place).model_file
    if not file.exists():
        raise UserError(f"{file.parent} has no {file.name}. Let that run finish, or give one of its checkpoints.")
    return file


def best_run(experiment: Path) -> Path:
    """Return the folder of an experiment's best run, or of its only one."""
    leaderboard = experiment / "leaderboard.csv"
    runs = sorted(experiment.glob("runs/*/"))
    rows = list(csv.DictReader(leaderboard.read_text(encoding="utf-8").splitlines())) if leaderboard.exists() else []
    if rows and rows[0].get("state") == "scored":
        return experiment / "runs" / rows[0]["run"]
    if len(runs) != 1:
        raise UserError(f"{experiment} has no best run yet. Let it finish, or give a run's folder.")
    return runs[0]
