"""What all targets do with labels."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from voxmill.volumes.box import edge_ends
from voxmill.volumes.ids import run_starts


def single_channel(labels: np.ndarray, ndim: int) -> np.ndarray:
    labels = np.asarray(labels)
    if labels.ndim == ndim + 1 and len(labels) == 1:
        return labels[0]
    if labels.ndim != ndim:
        raise ValueError(f"Labels need {ndim} axes and one channel, but have the shape {labels.shape}.")
    return labels


def is_among(values: np.ndarray, numbers: Sequence[int]) -> np.ndarray:
    """`np.isin` would pass large ids through floats."""
    found = np.zeros(values.shape, bool)
    for number in numbers:
        found |= (values.view(np.uint8) if values.dtype == bool else values) == number
    return found


def labelled_voxels(values: np.ndarray, options: Mapping[str, Any]) -> np.ndarray:
    """Return where a file of labels holds anything but its background and the values that it ignores."""
    return ~is_among(values, [*options.get("background", [0]), *options.get("ignore", [])])


def interior(labels: np.ndarray, mask: np.ndarray, steps: int, axes: Sequence[bool]) -> np.ndarray:
    """The voxels in the mask that are more than `steps` steps along the given axes from another label.

    Nothing is known outside the mask and the array, so objects do not shrink away from there.
    """
    inside = mask.copy()
    neighbours = [edge_ends(labels.shape, step) for step in np.eye(labels.ndim, dtype=int)[list(axes)]]
    for _ in range(steps):
        before = inside.copy()
        for here, there in neighbours:
            differ = labels[here] != labels[there]
            inside[here] &= ~(mask[there] & (differ | ~before[there]))
            inside[there] &= ~(mask[here] & (differ | ~before[here]))
    return inside


# Labels as they come, to an id for each object.


def connected_pieces(labels: np.ndarray) -> np.ndarray:
    """An id for each set of voxels of one id that share faces.

    >>> connected_pieces(np.array([[7, 0, 7], [7, 9, 0]], np.uint64)).tolist()
    [[1, 0, 2], [1, 3, 0]]
    """
    from skimage.measure import label

    return label(labels.astype(np.int64), connectivity=1).astype(np.uint64)


def open_gaps(labels: np.ndarray, steps: int, axes: Sequence[bool]) -> np.ndarray:
    """Where objects touch along those axes, take `steps` voxels off each. They keep their borders with background.

    >>> open_gaps(np.array([0, 1, 1, 1, 2, 2, 2, 0]), 2, [True]).tolist()
    [0, 1, 0, 0, 0, 0, 2, 0]
    """
    gap = np.zeros(labels.shape, bool)
    neighbours = [edge_ends(labels.shape, step) for step in np.eye(labels.ndim, dtype=int)[list(axes)]]
    for _ in range(steps):
        before = gap.copy()
        for here, there in neighbours:
            both = (labels[here] != 0) & (labels[there] != 0)
            differ = labels[here] != labels[there]
            gap[here] |= both & (differ | before[there])
            gap[there] |= both & (differ | before[here])
    return np.where(gap, 0, labels)


# What a set of labels holds. The counts of blocks add up.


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
        background = labels == 0
        values = labels[known]
        wide = np.count_nonzero(interior(background, known, MEMBRANE_STEPS, axes) & background)
        runs = values[starts := run_starts(values)]
        present, rank = np.unique(runs, return_inverse=True)
        each = present, np.bincount(rank, np.diff(starts, append=len(values))).astype(int), np.bincount(rank)
        objects = (int(np.count_nonzero(own)) for own in (values, runs))
        lowest, sizes, entries = (own[:MOST_VALUES].tolist() for own in each)
        return LabelStatistics(len(values), int(wide), lowest, sizes, entries, *objects)

    @staticmethod
    def merge(parts: Iterable["LabelStatistics"]) -> "LabelStatistics":
        counts = np.zeros(4, np.int64)
        sizes = Counter[int]()
        entries = Counter[int]()
        for part in parts:
            counts += part.voxels, part.open_background, part.foreground, part.runs
            sizes.update(dict(zip(part.values, part.sizes)))
            entries.update(dict(zip(part.values, part.entries)))
            for value in sorted(sizes)[MOST_VALUES:] if len(sizes) > 2 * MOST_VALUES else ():
                del sizes[value], entries[value]
        voxels, open_background, *objects = counts.tolist()
        values = sorted(sizes)[:MOST_VALUES]
        each = [sizes[value] for value in values], [entries[value] for value in values]
        return LabelStatistics(voxels, open_background, values, *each, *objects)

    def lacks(self, value: int) -> bool:
        return value not in self.values and (len(self.values) < MOST_VALUES or value < self.values[-1])
