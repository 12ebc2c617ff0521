"""The scores of a dataset, from its images."""

import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from voxmill.metrics.pair import NO_LINEAGES, Lineages, Measure, Pair

Scores = dict[str, float | None]
Layers = Mapping[str, np.ndarray]
"""By the class's name, which is empty where a task has no classes."""
Block = dict[str, tuple[bool, list]]
"""For each class, whether a block has it, and what each measure took."""

ERRORS = ("voi", "median_absolute_error", "angular_error")


def cost(ranking: str, score: float) -> float:
    """The score, or its negative where higher is better."""
    return score if ranking.partition("/")[0] in ERRORS else -score


def common_ranking(rankings: Iterable[str], runs: Collection[Scores]) -> str:
    """Tasks rank by different scores. The first of those that all the runs have, if there is one."""
    return next((ranking for ranking in sorted(rankings) if all(ranking in scores for scores in runs)), "")


def mean_scores(by_dataset: Sequence[Scores]) -> Scores:
    """Return the mean of each score over the datasets that have it."""
    defined = {name: [value for own in by_dataset if (value := own[name]) is not None] for name in by_dataset[0]}
    return {name: statistics.fmean(values) if values else None for name, values in defined.items()}


class Scorer:
    """Each score is given for each class, as `name/class`, and as their mean. A class that no image has gets `None`."""

    def __init__(self, measures: Sequence[Measure], classes: Sequence[str], voxel_size: Sequence[float]) -> None:
        self.measures, self.voxel_size = measures, voxel_size
        self.parts: dict[str, list[list]] = {name: [] for name in classes}
        self.present: set[str] = set()

    def add(self, truth: Layers, found: Layers, known: np.ndarray, parents: Lineages = NO_LINEAGES) -> None:
        """A whole image. Classes that the truth leaves out are not annotated there."""
        pairs = {name: Pair(layer, found[name], known, self.voxel_size, parents) for name, layer in truth.items()}
        self.add_blocks([self.take(pairs)])

    def take(self, pairs: Mapping[str, Pair]) -> Block:
        return {
            name: (bool(pair.truth[pair.core][pair.known[pair.core]].any()), [m.take(pair) for m in self.measures])
            for name, pair in pairs.items()
        }

    def add_blocks(self, blocks: Sequence[Block]) -> None:
        """All those of an image."""
        for name in blocks[0]:
            present, parts = zip(*(block[name] for block in blocks))
            self.parts[name].append([measure.join(list(own)) for measure, own in zip(self.measures, zip(*parts))])
            self.present |= {name} if any(present) else set()

    def scores(self) -> Scores:
        by_class = {name: self._pool(name) for name in self.parts}
        result: Scores = {}
        for score in (name for measure in self.measures for name in measure.names):
            values = [found[score] for name, found in by_class.items() if name in self.present]
            # A mean that skipped a class that was never predicted would flatter.
            defined = [value for value in values if value is not None]
            result[score] = statistics.fmean(defined) if defined and defined == values else None
            result |= {f"{score}/{name}": found.get(score) for name, found in by_class.items() if name}
        return result

    def _pool(self, name: str) -> Scores:
        pooled: Scores = {}
        for measure, parts in zip(self.measures, zip(*self.parts[name]) if name in self.present else ()):
            pooled |= zip(measure.names, measure.pool(list(parts)), strict=True)
        return pooled
