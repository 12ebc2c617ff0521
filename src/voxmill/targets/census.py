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
    foreground: int = 0
    runs: int = 0
    """How often a row enters an object."""
    overlap: int = 0
    """The voxels of objects that have one in the next section or frame too."""
    continued: int = 0
    """Those of them where it is the same."""

    @property
    def object_width(self) -> float:
        """The mean length of a row within an object, in voxels: one and a half radii of a disc."""
        return self.foreground / max(self.runs, 1)

    @staticmethod
    def of(labels: np.ndarray, known: np.ndarray, axes: Sequence[bool]) -> "Census":
        background, values = labels == 0, labels[known]
        wide = np.count_nonzero(interior(background, known, MEMBRANE_STEPS, axes) & background)
        runs = values[run_starts(values)]
        overlap = ~background[:-1] & ~background[1:]
        objects = (int(np.count_nonzero(own)) for own in (values, runs, overlap, overlap & (labels[:-1] == labels[1:])))
        return Census(len(values), int(wide), np.unique(runs)[:MOST_VALUES].tolist(), *objects)

    @staticmethod
    def merge(parts: Iterable["Census"]) -> "Census":
        counts, values = np.zeros(6, np.int64), set[int]()
        for part in parts:
            counts += part.voxels, part.open_background, part.foreground, part.runs, part.overlap, part.continued
            values.update(part.values)
            if len(values) > 2 * MOST_VALUES:
                values = set(sorted(values)[:MOST_VALUES])
        voxels, open_background, *objects = counts.tolist()
        return Census(voxels, open_background, sorted(values)[:MOST_VALUES], *objects)

    def lacks(self, value: int) -> bool:
        return value not in self.values and (len(self.values) < MOST_VALUES or value < self.values[-1])
