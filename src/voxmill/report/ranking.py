"""The ranking of a plan's runs, best first, with the seeds and folds of a point together."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

from voxmill.files import read_json
from voxmill.metrics.scorer import Scores, common_ranking, cost
from voxmill.pipeline import markers
from voxmill.pipeline.folders import RunFolder
from voxmill.pipeline.halving import read_outcome
from voxmill.pipeline.plan import Plan
from voxmill.pipeline.planned_run import PlannedRun
from voxmill.pipeline.sweep import FOLD, as_text, point_of, without_repeats

STATES = ("scored", "unfinished", "dropped", "failed", "diverged")
# A run has failed if it was scored, and had learnt nothing.
WITH_SCORES = ("scored", "failed")
TRAINING = ("training", "validation", "scoring")


@dataclass(frozen=True)
class RankedRun:
    """A run with its state and its scores."""

    run: PlannedRun
    folder: RunFolder
    state: str
    scores: Scores
    """The scores, by "<dataset>/<metric>"."""
    ranking: str
    rungs: dict[int, float | None]
    """The score at each rung of halving that the run reached, by the rung's iteration."""
    first_ranking: str
    """The metric that ranked the first rung."""
    validation: int = 0
    """The number of its validation data, in the order of the sweep. Only runs with the same are compared."""

    @property
    def contest(self) -> tuple[int, str]:
        """A value that is the same for all runs whose scores can be compared."""
        return self.validation, self.ranking

    @cached_property
    def score(self) -> float | None:
        """The mean score on the validation data, or for a run that was dropped, the score at its last rung."""
        if self.state == "dropped":
            return self.rungs[max(self.rungs)]
        values = [value for value in self.headline("validation").values() if value is not None]
        return statistics.fmean(values) if values else None

    @cached_property
    def minutes(self) -> float:
        """The minutes spent on training, with its validation and scoring."""
        return sum(figures["seconds"] for work, figures in self.folder.timing().items() if work in TRAINING) / 60

    def headline(self, *splits: str) -> Scores:
        """Return the score that ranks runs, on each dataset of those splits."""
        datasets = [dataset for split in splits for dataset in self.run.datasets.values() if dataset.split == split]
        names = [f"{dataset.name}/{self.ranking}" for dataset in datasets]
        return {name: self.scores[name] for name in names if name in self.scores}


@dataclass(frozen=True)
class RankedPoint:
    """The runs that differ only in their seed and their fold, best first."""

    entries: list[RankedRun]
    ensemble: RankedRun | None = None
    """Their ensemble, if they are the best point and it has been scored."""

    @property
    def model(self) -> RankedRun:
        """What stands for the point when it is applied: its ensemble, or else its best run."""
        return self.ensemble or self.best

    @property
    def best(self) -> RankedRun:
        """The best run of the group."""
        return self.entries[0]

    @property
    def name(self) -> str:
        """The group's swept values, or the name of its run if it has only one."""
        point = without_repeats(self.best.run.swept)
        named = ", ".join(f"{name} {as_text(value)}" for name, value in point.items())
        return named if self.entries[1:] else self.best.run.name

    @property
    def has_diverged(self) -> bool:
        """Whether any of the runs has diverged."""
        return any(entry.state == "diverged" for entry in self.entries)

    @property
    def counted(self) -> list[RankedRun]:
        """The runs that got as far as the best. A seed that learnt nothing counts too, or the mean would flatter."""
        states = WITH_SCORES if self.best.state in WITH_SCORES else (self.best.state,)
        return [entry for entry in self.entries if entry.state in states and entry.score is not None]

    @property
    def by_fold(self) -> dict[int, float]:
        """The validation score of each fold, as a mean over its seeds. Without folds, it is empty."""
        scores = defaultdict(list)
        for entry in self.counted:
            if FOLD in entry.run.swept and entry.score is not None:
                scores[entry.run.swept[FOLD]].append(entry.score)
        return {fold: statistics.fmean(of_seeds) for fold, of_seeds in sorted(scores.items())}

    @property
    def repeats(self) -> str:
        """The name of what `values` has one score for."""
        return "folds" if FOLD in self.best.run.swept else "seeds"

    @property
    def values(self) -> list[float]:
        """The validation score of each fold, or without folds, of each run that counts."""
        return list(self.by_fold.values()) or [entry.score for entry in self.counted if entry.score is not None]

    @property
    def mean(self) -> float | None:
        """The mean validation score of the runs that count, if there are any."""
        return statistics.fmean(self.values) if self.values else None


def rank(plan: Plan) -> list[RankedPoint]:
    """Return the plan's points, ranked by the mean validation score of their runs. Test data choose nothing."""
    runs_by_point: dict[str, list[RankedRun]] = {}
    entries = _by_one_score(_entries(plan))
    for entry in sorted(entries, key=lambda entry: _place(entry, entry.score)):
        if not entry.run.members:
            runs_by_point.setdefault(point_of(entry.run.swept), []).append(entry)
    points = map(RankedPoint, runs_by_point.values())
    leader, *others = sorted(points, key=lambda point: _place(point.best, point.mean, point.has_diverged))
    ensembles = (entry for entry in entries if leader.best.run.name in entry.run.members and entry.state == "scored")
    is_whole = all(entry.state == "scored" for entry in leader.entries)
    return [replace(leader, ensemble=next(ensembles, None) if is_whole else None), *others]


def in_order(groups: list[RankedPoint]) -> list[RankedRun]:
    """Return the runs of all groups as one list."""
    return [entry for group in groups for entry in group.entries]


def _place(entry: RankedRun, score: float | None, has_diverged: bool = False) -> tuple:
    """Return the key by which a run or its group is sorted, the best first."""
    reached = max(entry.rungs) if entry.state == "dropped" else 0
    worth = math.inf if score is None else cost(entry.ranking, score)
    return STATES.index(entry.state), has_diverged, -reached, entry.contest, worth


def _entries(plan: Plan) -> list[RankedRun]:
    scoring = (job for job in plan.jobs.values() if job.stage == "score" and not job.shard)
    scored = {job.run for job in scoring if markers.is_marked(job, plan.paths)}
    outcomes = [read_outcome(job, plan.paths) for job in plan.promotions if markers.is_marked(job, plan.paths)]
    entries = []
    runs = plan.runs | plan.ensembles
    validations = list(dict.fromkeys(run.validation_key for run in runs.values()))
    for name, run in runs.items():
        folder = plan.paths.run(name)
        reached = [outcome for outcome in outcomes if name in outcome["scores"]]
        rungs = {outcome["iteration"]: outcome["scores"][name] for outcome in reached}
        entry = RankedRun(run, folder, "unfinished", {}, "", rungs, reached[0]["ranking"] if reached else "")
        entry = replace(entry, validation=validations.index(run.validation_key))
        if folder.diverged:
            entry = replace(entry, state="diverged")
        elif name in scored and (scores := folder.scores()):
            state = "failed" if folder.learnt_nothing else "scored"
            entry = replace(entry, state=state, scores=scores, ranking=read_json(folder.decoder_file)["ranking"])
        elif reached and name not in reached[-1]["promoted"]:
            entry = replace(entry, state="dropped", ranking=reached[-1]["ranking"])
        entries.append(entry)
    return entries


def _by_one_score(entries: list[RankedRun]) -> list[RankedRun]:
    """Return the runs with one metric to rank them by, if the scored ones have one in common."""
    by_metric = []
    for entry in entries:
        if entry.scores:
            by_metric.append({name.partition("/")[2]: score for name, score in entry.scores.items()})
    ranking = common_ranking({entry.ranking for entry in entries} - {""}, by_metric)
    return [replace(entry, ranking=ranking) if ranking and entry.scores else entry for entry in entries]
