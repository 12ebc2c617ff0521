"""What a set of labels holds. The counts of blocks add up."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from voxmill.targets.labels import interior
from voxmill.volumes.ids import run_starts

MOST_VALUES = 65_536
# Label 0 that is further than this from any object is no membrane between two.
MEMBRANE_STEPS = 4
# From this share of the voxels on, such label 0 is more than slips of the annotator.
REAL_BACKGROUND = 0.1


@dataclass(frozen=True)
class LabelStatistics:
    voxels: int
    """Those that are known."""
    open_background: int
    values: list[int]
    """In order, and only the lowest `MOST_VALUES`."""
    sizes: list[int]
    entries: list[int]
    """For each of those values, its voxels, and how often a row enters it."""
    foreground: int = 0
    runs: int = 0
    """How often a row enters an object."""

    @staticmethod
    def of(labels: np.ndarray, known: np.ndarray, axes: Sequence[bool]) -> "LabelStatistics":
        background, values = labels == 0, labels[known]
        wide = np.count_nonzero(interior(background, known, MEMBRANE_STEPS, axes) & background)
        runs = values[starts := run_starts(values)]
        present, rank = np.unique(runs, return_inverse=True)
        each = present, np.bincount(rank, np.diff(starts, append=len(values))).astype(int), np.bincount(rank)
        objects = (int(np.count_nonzero(own)) for own in (values, runs))
        lowest, sizes, entries = (own[:MOST_VALUES].tolist() for own in each)
        return LabelStatistics(len(values), int(wide), lowest, sizes, entries, *objects)

    @staticmethod
    def merge(parts: Iterable["LabelStatistics"]) -> "LabelStatistics":
        counts, sizes, entries = np.zeros(4, np.int64), Counter[int](), Counter[int]()
        for part in parts:
            counts += part.voxels, part.open_background, part.foreground, part.runs
            sizes.update(dict(zip(part.values, part.sizes)))
            entries.update(dict(zip(part.values, part.entries)))
            for value in sorted(sizes)[MOST_VALUES:] if len(sizes) > 2 * MOST_VALUES else ():
                del sizes[value], entries[value]
        (voxels, open_background, *objects), values = counts.tolist(), sorted(sizes)[:MOST_VALUES]
        each = [sizes[value] for value in values], [entries[value] for value in values]
        return LabelStatistics(voxels, open_background, values, *each, *objects)

    def lacks(self, value: int) -> bool:
        return value not in self.values and (len(self.values) < MOST_VALUES or value < self.values[-1])
