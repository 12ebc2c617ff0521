"""What every run has in a plan, and how it gets its key and its name."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from voxmill.config.schema import Experiment
from voxmill.errors import UserError, about
from voxmill.planning import sweep
from voxmill.planning.code import Code, find_code
from voxmill.planning.identity import Identities
from voxmill.planning.initial import InitialWeights, find_weights
from voxmill.planning.keys import key
from voxmill.planning.paths import Paths
from voxmill.runs import RunFolder, by_iteration
from voxmill.settings import lies_under

SHORT_KEY = 8


@dataclass(frozen=True)
class PlannedRun:
    name: str
    key: str
    settings: Experiment
    swept: dict[str, Any]
    until: int
    code: Code
    initial: InitialWeights | None
    configuration: str
    """The key of its derived settings."""
    sums: dict[str, list[str]]
    """For each input whose mean image it subtracts, the keys of the sums that make that."""
    datasets: Mapping[str, Any]

    @property
    def mean_key(self) -> str:
        return key("centre", self.sums)


@dataclass
class Namer:
    paths: Paths
    identities: Identities
    halves: bool

    @cached_property
    def existing(self) -> dict[str, str]:
        return {folder.name[-SHORT_KEY:]: folder.name for folder in self.paths.runs.glob("*")}

    def fields(self, point: sweep.Point, also: Mapping[str, Any], *data: Any) -> dict[str, Any]:
        """Those of a run up to `initial`. Its key holds `also` and `data` besides its settings."""
        (settings, swept, changed), training, also = point, point.settings.training, dict(also)
        # Each point of a sweep is a run of its own, also where its setting is otherwise left out of the key.
        unkeyed = list(settings.unkeyed())
        also |= {name: value for name, value in changed.items() if lies_under(name, unkeyed)}
        if training.schedule.kind == "cosine":
            also["training.iterations"] = training.iterations
        code, initial = find_code(settings, self.identities), None
        if code.files:
            also["code"] = code.key()
        if training.init_from:
            with about("training.init_from"):
                initial = find_weights(training.init_from.path, self.paths, self.identities)
            also["weights"] = initial.identity
        run_key = key("train", settings.keyed(), also, *data)

        name = self.existing.get(run_key[:SHORT_KEY], f"{sweep.readable_name(swept)}_{run_key[:SHORT_KEY]}")
        until = _until(self.paths.run(name), training.iterations, self.halves)
        if initial and not initial.file and not self.paths.run(name).record():
            raise UserError(f"training.init_from: {name} has not started, and those weights are gone. Put them back.")
        named = {"name": name, "key": run_key, "settings": settings, "swept": swept}
        return named | {"until": until, "code": code, "initial": initial}


def _until(folder: RunFolder, wanted: int, halves: bool) -> int:
    """Training is never undone, and never done again over a finished one. In halving, a run may not have to go on."""
    saved, finished = by_iteration(folder.checkpoints, ".pt"), folder.record().get("iterations", 0)
    if finished and not saved and not halves and (wanted > finished or not folder.model_file.exists()):
        raise UserError(
            f"{folder.path} was trained to iteration {finished}, but has no checkpoint to go on from. "
            "Put one back, or start afresh with `voxmill set-aside`."
        )
    return max(wanted, finished, *saved)
