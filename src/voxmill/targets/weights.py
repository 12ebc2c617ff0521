"""Weights that give rare and common classes the same say in the loss."""

from typing import Literal

import numpy as np

SHARE_LIMITS = (0.05, 0.95)
Balance = Literal["dataset", "batch", "none"]


def class_counts(target: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Count the known voxels that are 0 and that are 1 in each channel of a binary target, as `(channels, 2)`."""
    ones = [np.count_nonzero(values[valid != 0]) for values, valid in zip(target, known)]
    return np.array([[np.count_nonzero(valid) - count, count] for count, valid in zip(ones, known)], np.int64)


def balanced(ones: np.ndarray, known: np.ndarray, counts: np.ndarray, balance: Balance) -> np.ndarray:
    """Return the weights of a batch of binary targets, balancing each channel on its own.

    `ones` says where the target is 1, and `counts` are the training set's. Any further channels of `known` weigh 1.
    """
    weights = known.astype(np.float32)
    if balance == "none":
        return weights
    if balance == "batch":
        counts = class_counts(ones.swapaxes(0, 1), known.swapaxes(0, 1)[: ones.shape[1]])
    for channel, (weight_of_0, weight_of_1) in enumerate(class_weights(counts).astype(np.float32)):
        weights[:, channel] *= weight_of_0 + (weight_of_1 - weight_of_0) * ones[:, channel]
    return weights


def class_weights(counts: np.ndarray) -> np.ndarray:
    """Return `1/(classes·share)` for the counts along the last axis, with each share held within `SHARE_LIMITS`.

    >>> class_weights(np.array([[20, 80], [0, 7]])).round(2)
    array([[ 2.5 ,  0.62],
           [10.  ,  0.53]])
    """
    shares = counts / np.maximum(counts.sum(-1, keepdims=True), 1)
    return 1 / (counts.shape[-1] * shares.clip(*SHARE_LIMITS))
