"""Weights that give rare and common classes the same say in the loss."""

from typing import Literal, NamedTuple

import numpy as np

SHARE_LIMITS = (0.05, 0.95)
Balance = Literal["dataset", "batch", "none"]


class Weights(NamedTuple):
    """The loss weights of a batch, as two factors that take much less memory than their product."""

    voxels: np.ndarray
    """A weight for each voxel, with all channels or one for all. Usually it is only a mask of the known targets."""
    by_class: np.ndarray | None = None
    """The factors where the target is up to 0 and where it is above, in a shape that broadcasts to
    `(batch, channels, 2)`."""


def class_counts(target: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Count the known voxels that are 0 and that are 1 in each channel of a binary target, as `(channels, 2)`."""
    ones = [np.count_nonzero(values[valid != 0]) for values, valid in zip(target, known)]
    return np.array([[np.count_nonzero(valid) - count, count] for count, valid in zip(ones, known)], np.int64)


def balanced(target: np.ndarray, known: np.ndarray, counts: np.ndarray, balance: Balance) -> Weights:
    """Return the weights of a batch, which balance the targets above 0 against the others in each channel.

    `counts` are the training set's. Any further channels of `target` and `known` weigh 1.
    """
    if balance == "none":
        return Weights(known)
    channels = len(counts)
    if balance == "batch":
        counts = class_counts(target[:, :channels].swapaxes(0, 1) > 0, known[:, :channels].swapaxes(0, 1))
    by_class = np.ones((known.shape[1], 2), np.float32)
    by_class[:channels] = class_weights(counts)
    return Weights(known, by_class)


def class_weights(counts: np.ndarray) -> np.ndarray:
    """Return `1/(classes·share)` for the counts along the last axis, with each share held within `SHARE_LIMITS`.

    >>> class_weights(np.array([[20, 80], [0, 7]])).round(2)
    array([[ 2.5 ,  0.62],
           [10.  ,  0.53]])
    """
    shares = counts / np.maximum(counts.sum(-1, keepdims=True), 1)
    return 1 / (counts.shape[-1] * shares.clip(*SHARE_LIMITS))
