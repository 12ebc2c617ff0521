"""What all targets do with labels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from voxmill.volumes.box import edge_ends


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
