"""What every run has in a plan, and how it gets its key and its name."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from voxmill.config.experiment import Experiment
from voxmill.errors import UserError, error_prefix
from voxmill.pipeline import sweep
from voxmill.pipeline.folders import Paths, RunFolder, by_iteration
from voxmill.pipeline.hashing import HashCache, digest, key
from voxmill.pipeline.initial_weights import InitialWeights, find_weights
from voxmill.pipeline.user_code import UserCode, find_code
from voxmill.settings import lies_under

SHORT_KEY = 8


@dataclass(frozen=True)
class PlannedRun:
    name: str
    key: str
    settings: Experiment
    swept: dict[str, Any]
    until: int
    code: UserCode
    initial: InitialWeights | None
    configuration: str
    """The key of its derived settings."""
    sums: dict[str, list[str]]
    """For each input whose mean image it subtracts, the keys of the sums that make that."""
    datasets: Mapping[str, Any]

    @cached_property
    def validation_key(self) -> str:
        """The same for all runs whose validation scores are taken against the same truth."""
        return digest(
            sorted(dataset.truth_key() for dataset in self.datasets.values() if dataset.split == "validation")
        )

    @property
    def mean_key(self) -> str:
        return key("centre", self.sums)


@dataclass
class RunFactory:
    paths: Paths
    hashes: HashCache
    halves: bool

    @cached_property
    def existing(self) -> dict[str, str]:
        return {folder.name[-SHORT_KEY:]: folder.name for folder in self.paths.runs.glob("*")}

    def key(self, point: sweep.SweepPoint, also: Mapping[str, Any], *data: Any) -> str:
        """Return a run's key, which holds `also` and `data` besides its settings."""
        settings, _, changed = point
        training = point.settings.training
        also = dict(also)
        # Each point of a sweep is a run of its own, also where its setting is otherwise left out of the key.
        unkeyed = list(settings.unkeyed())
        also |= {name: value for name, value in changed.items() if lies_under(name, unkeyed)}
        if training.schedule.kind == "cosine":
            also["training.iterations"] = training.iterations
        if (code := find_code(settings, self.hashes)).files:
            also["code"] = code.key()
        if initial := self._initial_weights(settings):
            also["weights"] = initial.identity
        return key("train", settings.keyed(), also, *data)

    def has_folder(self, run_key: str) -> bool:
        return run_key[:SHORT_KEY] in self.existing

    def fields(self, point: sweep.SweepPoint, run_key: str) -> dict[str, Any]:
        """Return the fields of a `PlannedRun` up to `initial`."""
        settings = point.settings
        swept = point.swept
        training = point.settings.training
        code = find_code(settings, self.hashes)
        initial = self._initial_weights(settings)
        name = self.existing.get(run_key[:SHORT_KEY], f"{sweep.readable_name(swept)}_{run_key[:SHORT_KEY]}")
        until = _until(self.paths.run(name), training.iterations, self.halves)
        if initial and not initial.file and not self.paths.run(name).record():
            raise UserError(
                f"{name} has not started, and those weights are gone. Put them back.", key="training.init_from"
            )
        named = {"name": name, "key": run_key, "settings": settings, "swept": swept}
        return named | {"until": until, "code": code, "initial": initial}

    def _initial_weights(self, settings: Experiment) -> InitialWeights | None:
        if not settings.training.init_from:
            return None
        with error_prefix(key="training.init_from"):
            return find_weights(settings.training.init_from.path, self.paths, self.hashes)


def _until(folder: RunFolder, wanted: int, halves: bool) -> int:
    """Training is never undone, and never done again over a finished one. In halving, a run may not have to go on."""
    saved = by_iteration(folder.checkpoints, ".pt")
    finished = folder.record().get("iterations", 0)
    if finished and not saved and not halves and (wanted > finished or not folder.model_file.exists()):
        raise UserError(
            f"{folder.path} was trained to iteration {finished}, but has no checkpoint to go on from. "
            "Put one back, or start afresh with `voxmill set-aside`."
        )
    return max(wanted, finished, *saved)
