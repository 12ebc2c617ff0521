"""The scores of a dataset, from its images."""

import statistics
from collections.abc import Mapping, Sequence

import numpy as np

from voxmill.metrics.pair import NO_LINEAGES, Lineages, Measure, Pair

Scores = dict[str, float | None]
Layers = Mapping[str, np.ndarray]
"""By the class's name, which is empty where a task has no classes."""

ERRORS = ("voi", "median_absolute_error", "angular_error")


def cost(ranking: str, score: float) -> float:
    """The score, or its negative where higher is better."""
    return score if ranking.partition("/")[0] in ERRORS else -score


class Scorer:
    """Each score is given for each class, as `name/class`, and as their mean. A class that no image has gets `None`."""

    def __init__(self, measures: Sequence[Measure], classes: Sequence[str], voxel_size: Sequence[float]) -> None:
        self.measures, self.voxel_size = measures, voxel_size
        self.parts: dict[str, list[list]] = {name: [] for name in classes}
        self.present: set[str] = set()

    def add(self, truth: Layers, found: Layers, known: np.ndarray, parents: Lineages = NO_LINEAGES) -> None:
        """Classes that the truth leaves out are not annotated there."""
        for name, layer in truth.items():
            pair = Pair(layer, found[name], known, self.voxel_size, parents)
            self.parts[name].append([measure.take(pair) for measure in self.measures])
            if name not in self.present and layer[known].any():
                self.present.add(name)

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
