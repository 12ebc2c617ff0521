"""Weights that give rare and common classes the same say in the loss."""

import numpy as np

SHARE_LIMITS = (0.05, 0.95)


def class_counts(target: np.ndarray, known: np.ndarray) -> np.ndarray:
    """For each channel of a binary target, how many known voxels are 0 and how many 1: `(channels, 2)`."""
    ones = [np.count_nonzero(values[valid != 0]) for values, valid in zip(target, known)]
    return np.array([[np.count_nonzero(valid) - n, n] for n, valid in zip(ones, known)], np.int64)


def class_weights(counts: np.ndarray) -> np.ndarray:
    """`1/(classes·share)` along the last axis, with each share held within `SHARE_LIMITS`.

    >>> class_weights(np.array([[20, 80], [0, 7]])).round(2)
    array([[ 2.5 ,  0.62],
           [10.  ,  0.53]])
    """
    shares = counts / np.maximum(counts.sum(-1, keepdims=True), 1)
    return 1 / (counts.shape[-1] * shares.clip(*SHARE_LIMITS))
