"""What all targets do with labels: selecting values, making an id for each object, and counting what they hold."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from voxmill.volumes.box import edge_ends
from voxmill.volumes.ids import run_starts

MOST_VALUES = 65_536
# Label 0 that is further than this from any object is no membrane between two.
MEMBRANE_STEPS = 4
# From this share of the voxels on, such label 0 is more than slips of the annotator.
REAL_BACKGROUND = 0.1


def single_channel(labels: np.ndarray, ndim: int) -> np.ndarray:
    """Return labels with `ndim` axes, without a channel axis of length 1. Any other shape raises a `ValueError`."""
    labels = np.asarray(labels)
    if labels.ndim == ndim + 1 and len(labels) == 1:
        return labels[0]
    if labels.ndim != ndim:
        raise ValueError(f"Labels need {ndim} axes and one channel, but have the shape {labels.shape}.")
    return labels


def is_among(values: np.ndarray, numbers: Sequence[int]) -> np.ndarray:
    """Return where the values are among those numbers. `np.isin` would pass large ids through floats."""
    matches = np.zeros(values.shape, bool)
    for number in numbers:
        matches |= (values.view(np.uint8) if values.dtype == bool else values) == number
    return matches


def labelled_voxels(values: np.ndarray, options: Mapping[str, Any]) -> np.ndarray:
    """Return where a file of labels holds anything but its background and the values that it ignores."""
    return ~is_among(values, [*options.get("background", [0]), *options.get("ignore", [])])


def interior(labels: np.ndarray, mask: np.ndarray, depth: int, axes: Sequence[bool]) -> np.ndarray:
    """Return the voxels in the mask that are more than `depth` voxels along the given axes from another label.

    Nothing is known outside the mask and the array, so objects do not shrink away from there.
    """
    inside = mask.copy()
    neighbours = [edge_ends(labels.shape, unit) for unit in np.eye(labels.ndim, dtype=int)[list(axes)]]
    for _ in range(depth):
        before = inside.copy()
        for here, there in neighbours:
            differ = labels[here] != labels[there]
            inside[here] &= ~(mask[there] & (differ | ~before[there]))
            inside[there] &= ~(mask[here] & (differ | ~before[here]))
    return inside


def connected_pieces(labels: np.ndarray) -> np.ndarray:
    """Give a new id to each set of voxels of one id that share faces.

    >>> connected_pieces(np.array([[7, 0, 7], [7, 9, 0]], np.uint64)).tolist()
    [[1, 0, 2], [1, 3, 0]]
    """
    from skimage.measure import label

    return label(labels.astype(np.int64), connectivity=1).astype(np.uint64)


def open_gaps(labels: np.ndarray, depth: int, axes: Sequence[bool]) -> np.ndarray:
    """Take `depth` voxels off objects where they touch along those axes. Their borders with background stay.

    >>> open_gaps(np.array([0, 1, 1, 1, 2, 2, 2, 0]), 2, [True]).tolist()
    [0, 1, 0, 0, 0, 0, 2, 0]
    """
    gap = np.zeros(labels.shape, bool)
    neighbours = [edge_ends(labels.shape, unit) for unit in np.eye(labels.ndim, dtype=int)[list(axes)]]
    for _ in range(depth):
        before = gap.copy()
        for here, there in neighbours:
            both = (labels[here] != 0) & (labels[there] != 0)
            differ = labels[here] != labels[there]
            gap[here] |= both & (differ | before[there])
            gap[there] |= both & (differ | before[here])
    return np.where(gap, 0, labels)


@dataclass(frozen=True)
class LabelStatistics:
    """The counts of what a set of labels holds. Those of blocks add up."""

    voxels: int
    """The number of known voxels."""
    open_background: int
    """The known voxels of label 0 that are far from any object."""
    values: list[int]
    """The distinct values in rising order, but only the lowest `MOST_VALUES`."""
    sizes: list[int]
    """The voxels of each of those values."""
    entries: list[int]
    """How often a row enters each of those values."""
    foreground: int = 0
    runs: int = 0
    """How often a row enters an object."""

    @staticmethod
    def of(labels: np.ndarray, known: np.ndarray, axes: Sequence[bool]) -> "LabelStatistics":
        """Count the known voxels of one block. The distance of background from objects is taken along `axes`."""
        background = labels == 0
        values = labels[known]
        open_background = np.count_nonzero(interior(background, known, MEMBRANE_STEPS, axes) & background)
        starts = run_starts(values)
        runs = values[starts]
        present, rank = np.unique(runs, return_inverse=True)
        sizes = np.bincount(rank, np.diff(starts, append=len(values))).astype(int)
        return LabelStatistics(
            voxels=len(values),
            open_background=int(open_background),
            values=present[:MOST_VALUES].tolist(),
            sizes=sizes[:MOST_VALUES].tolist(),
            entries=np.bincount(rank)[:MOST_VALUES].tolist(),
            foreground=int(np.count_nonzero(values)),
            runs=int(np.count_nonzero(runs)),
        )

    @staticmethod
    def merge(parts: Iterable["LabelStatistics"]) -> "LabelStatistics":
        """Return the counts of several blocks or datasets together."""
        counts = np.zeros(4, np.int64)
        sizes = Counter[int]()
        entries = Counter[int]()
        for part in parts:
            counts += part.voxels, part.open_background, part.foreground, part.runs
            sizes.update(dict(zip(part.values, part.sizes)))
            entries.update(dict(zip(part.values, part.entries)))
            if len(sizes) > 2 * MOST_VALUES:
                for value in sorted(sizes)[MOST_VALUES:]:
                    del sizes[value], entries[value]
        voxels, open_background, foreground, runs = counts.tolist()
        values = sorted(sizes)[:MOST_VALUES]
        kept_sizes = [sizes[value] for value in values]
        kept_entries = [entries[value] for value in values]
        return LabelStatistics(voxels, open_background, values, kept_sizes, kept_entries, foreground, runs)

    def lacks(self, value: int) -> bool:
        """Return whether a value is certainly absent. One above all that were counted may be present."""
        return value not in self.values and (len(self.values) < MOST_VALUES or value < self.values[-1])
