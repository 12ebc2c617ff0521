"""What every run has in a plan: its key, its name, and the split of its datasets for validation."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol, TypeVar

from voxmill.config.experiment import Experiment
from voxmill.errors import UserError, error_prefix
from voxmill.pipeline import sweep
from voxmill.pipeline.folders import Paths, RunFolder, by_iteration
from voxmill.pipeline.hashing import HashCache, digest
from voxmill.pipeline.initial_weights import InitialWeights, find_weights
from voxmill.pipeline.model_files import AppliedModel
from voxmill.pipeline.stage import Stage
from voxmill.pipeline.user_code import UserCode, find_code
from voxmill.settings import lies_under

SHORT_KEY = 8
# Without a dataset for validation, this share of each training dataset is held back, under its name with this suffix.
HELD_BACK = 1 / 5
HELD_BACK_SUFFIX = "_validation"


class Dataset(Protocol):
    """What a planned dataset of any kind has."""

    @property
    def name(self) -> str:
        """Its name in the config, or that of a held-back part."""

    @property
    def split(self) -> str:
        """One of `train`, `validation`, `test` and `predict`."""

    def key(self) -> str:
        """Return a hash of the data that it holds."""

    def truth_key(self) -> str:
        """Return a hash of what its scores are taken against."""


D = TypeVar("D", bound=Dataset)


@dataclass(frozen=True)
class PlannedRun:
    """One training, with all that follows from its weights. Each kind of data has a subclass."""

    name: str
    key: str
    settings: Experiment
    """The settings as the config gives them. `JobContext.settings` has the derived ones filled in."""
    swept: dict[str, Any]
    until: int
    """The iteration that it is to be trained to."""
    code: UserCode
    initial: InitialWeights | None
    configuration: str
    """The key of its derived settings."""
    sums: dict[str, list[str]]
    """For each input whose mean image it subtracts, the keys of the sums that make that."""
    datasets: Mapping[str, Any]
    applied: AppliedModel | None
    """The finished model that it applies, if it trains none."""
    members: dict[str, int] = field(default_factory=dict, kw_only=True)
    """If it is an ensemble, the runs that it averages, each with the number of the fold that it never saw, or 0."""
    folds_key: str = field(default="", kw_only=True)
    """If it is one fold of a cross-validation, a hash of the validation data of all folds."""

    @cached_property
    def validation_key(self) -> str:
        """A hash that is the same for all runs whose points are scored against the same validation data."""
        validation = (dataset for dataset in self.datasets.values() if dataset.split == "validation")
        return self.folds_key or digest(sorted(dataset.truth_key() for dataset in validation))

    @property
    def can_be_averaged(self) -> bool:
        """Whether the mean of several such runs' predictions means what each of them does."""
        return False


R = TypeVar("R", bound=PlannedRun)


@dataclass
class RunFactory:
    """Gives the runs of a plan their keys and names, and finds those that are stored already."""

    paths: Paths
    hashes: HashCache
    halves: bool
    """Whether the sweep uses halving."""
    names: dict[str, str] = field(default_factory=dict)
    """The names of the runs that are in the plan so far, by their keys."""

    @cached_property
    def existing(self) -> dict[str, str]:
        """The names of the stored runs, by the start of their keys."""
        return {folder.name[-SHORT_KEY:]: folder.name for folder in self.paths.runs.glob("*")}

    def key(self, train: Stage, point: sweep.SweepPoint, extras: Mapping[str, Any], *data: Any) -> str:
        """Return a run's key, which holds `extras` and `data` besides its settings, its code and its first weights."""
        settings = point.settings
        # Each point of a sweep is a run of its own, also where its setting is otherwise left out of the key.
        unkeyed = list(settings.unkeyed())
        extras = dict(extras) | {name: value for name, value in point.changed.items() if lies_under(name, unkeyed)}
        if settings.training.schedule.kind == "cosine":
            extras["training.iterations"] = settings.training.iterations
        code = find_code(settings, self.hashes)
        if code.files:
            extras["code"] = code.key()
        if initial := self._initial_weights(settings):
            extras["weights"] = initial.identity
        return train.key(settings.keyed(), extras, *data)

    def has_folder(self, run_key: str) -> bool:
        """Tell whether a run of that key is stored."""
        return run_key[:SHORT_KEY] in self.existing

    def common_fields(
        self, point: sweep.SweepPoint, run_key: str, applied: AppliedModel | None = None
    ) -> dict[str, Any]:
        """Return those fields of a `PlannedRun` that do not depend on its kind of data."""
        settings = point.settings
        code = find_code(settings, self.hashes)
        initial = self._initial_weights(settings)
        short_key = run_key[:SHORT_KEY]
        name = self.existing.get(short_key, f"{sweep.readable_name(point.swept)}_{short_key}")
        folder = self.paths.run(name)
        until = _last_iteration(folder, settings.training.iterations, self.halves)
        if initial and not initial.file and not folder.record().has_started:
            raise UserError(f"{name} has not started, and those weights are gone. Put them back.", "training.init_from")
        return {
            "name": name,
            "key": run_key,
            "settings": settings,
            "swept": point.swept,
            "until": until,
            "code": code,
            "initial": initial,
            "applied": applied,
        }

    def ensemble(self, pooled: R, members: Sequence[PlannedRun]) -> R:
        """Return the ensemble of those runs. It has the data and the derived settings of the run `pooled`."""
        key = digest(sweep.ENSEMBLE, [member.key for member in members])
        point = sweep.without_repeats(members[0].swept)
        prefix = f"{sweep.readable_name(point)}_" if point else ""
        return replace(
            pooled,
            name=self.existing.get(key[:SHORT_KEY], f"{prefix}{sweep.ENSEMBLE}_{key[:SHORT_KEY]}"),
            key=key,
            swept=point | {sweep.ENSEMBLE: len(members)},
            members={member.name: member.swept.get(sweep.FOLD, 0) for member in members},
        )

    def _initial_weights(self, settings: Experiment) -> InitialWeights | None:
        if not settings.training.init_from:
            return None
        with error_prefix(key="training.init_from"):
            return find_weights(settings.training.init_from.path, self.paths, self.hashes)


def _last_iteration(folder: RunFolder, wanted: int, halves: bool) -> int:
    """Return the iteration to train to. Training is never undone, and never done again over a finished one."""
    saved = by_iteration(folder.checkpoints, ".pt")
    finished = folder.record().iterations
    # In halving, a run may not have to go on.
    if finished and not saved and not halves and (wanted > finished or not folder.model_file.exists()):
        raise UserError(
            f"{folder.path} was trained to iteration {finished}, but has no checkpoint to go on from. "
            "Put one back, or start afresh with `voxmill set-aside`."
        )
    return max(wanted, finished, *saved)


def check_training_data(splits: Iterable[str]) -> None:
    """Refuse an experiment whose datasets, of those splits, leave nothing to train on."""
    if "train" not in splits:
        raise UserError("none is for training. Give one `split: train`.", key="datasets")


def hold_back_validation(
    datasets: dict[str, D], split: Callable[[D, str], tuple[D | None, D | None, str] | None]
) -> tuple[dict[str, D], list[str]]:
    """Return the datasets with a part of each training dataset held back, if none is for validation, and notes.

    Args:
        datasets: All datasets of a run, by name.
        split: Takes a training dataset and a name. It returns what is kept, what is held back under that name, and
            the latter in words; or `None` if the dataset is too small. A part that is empty is `None`.
    """
    if any(dataset.split == "validation" for dataset in datasets.values()):
        return datasets, []
    result: dict[str, D | None] = dict(datasets)
    notes = []
    for dataset in datasets.values():
        if dataset.split != "train":
            continue
        name = dataset.name + HELD_BACK_SUFFIX
        if name in datasets:
            raise UserError("the held-back part needs this name. Rename the dataset.", key=f"datasets.{name}")
        parts = split(dataset, name)
        if not parts:
            raise UserError("it is too small to split. Add a `split: validation` dataset.", f"datasets.{dataset.name}")
        result[dataset.name], result[name], held_back = parts
        if result[name]:
            notes.append(f"No dataset is for validation, so {held_back} is held back as {name}.")
    return {name: dataset for name, dataset in result.items() if dataset}, notes
