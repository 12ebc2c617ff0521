"""What a set of labels holds. The counts of blocks add up."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from voxmill.targets.labels import interior
from voxmill.volumes.ids import run_starts

MOST_VALUES = 65_536
# Label 0 that is further than this from any object is no membrane between two.
MEMBRANE_STEPS = 4


@dataclass(frozen=True)
class Census:
    voxels: int
    """Those that are known."""
    open_background: int
    values: list[int]
    """In order, and only the lowest `MOST_VALUES`."""

    @staticmethod
    def of(labels: np.ndarray, known: np.ndarray, axes: Sequence[bool]) -> "Census":
        background, values = labels == 0, labels[known]
        wide = np.count_nonzero(interior(background, known, MEMBRANE_STEPS, axes) & background)
        return Census(len(values), int(wide), np.unique(values[run_starts(values)])[:MOST_VALUES].tolist())

    @staticmethod
    def merge(parts: Iterable["Census"]) -> "Census":
        voxels, open_background, values = 0, 0, set[int]()
        for part in parts:
            voxels, open_background = voxels + part.voxels, open_background + part.open_background
            values.update(part.values)
        return Census(voxels, open_background, sorted(values)[:MOST_VALUES])

    def lacks(self, value: int) -> bool:
        return value not in self.values and (len(self.values) < MOST_VALUES or value < self.values[-1])
