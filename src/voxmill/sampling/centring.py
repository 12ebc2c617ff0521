"""Zero-centring: subtracting the mean of all training samples, value by value."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from voxmill.volumes.box import Box, Point
from voxmill.volumes.volume import Volume


@dataclass(frozen=True)
class Sum:
    """The sum of samples with their number, so that parts of unequal size weigh what they hold."""

    total: np.ndarray
    samples: Any

    @staticmethod
    def of(samples: np.ndarray) -> "Sum":
        """Return the sum of the samples along an array's first axis.

        >>> Sum.merge([Sum.of(np.array([[255, 1], [255, 2]], np.uint8)), Sum.of(np.array([[0, 0.3]]))]).mean
        array([170. ,   1.1])
        """
        return Sum(samples.sum(axis=0, dtype=_narrowest_exact(samples)), len(samples))

    @staticmethod
    def merge(parts: Iterable["Sum"]) -> "Sum":
        """Return the sum of several sums, in 64-bit floats."""
        total = np.zeros(0)
        samples = 0
        for part in parts:
            total = np.add(total, part.total, out=total) if samples else part.total.astype(np.float64)
            samples += int(part.samples)
        return Sum(total, samples)

    @property
    def mean(self) -> np.ndarray:
        """The mean sample."""
        return self.total / self.samples


def _narrowest_exact(samples: np.ndarray) -> type:
    """Return the narrowest type that holds the samples' sum. Small integers add up several times as fast in one."""
    if samples.dtype.kind in "iu" and samples.dtype.itemsize <= 2:
        low, high = (len(samples) * bound for bound in (np.iinfo(samples.dtype).min, np.iinfo(samples.dtype).max))
        for kind in (np.uint16, np.int16, np.int32):
            if np.iinfo(kind).min <= low and high <= np.iinfo(kind).max:
                return kind
    return np.float64


@dataclass(frozen=True)
class _Centred:
    """An array that subtracts a mean from raw as it is read."""

    shape: Point
    dtype: np.dtype
    raw: Volume
    mean: np.ndarray

    def __getitem__(self, index: tuple) -> np.ndarray:
        box = Box(tuple(span.start for span in index[1:]), tuple(span.stop for span in index[1:]))
        return (self.raw.read(box) - self.mean[index]).astype(self.dtype)


def centred(raw: Volume, mean: np.ndarray | None) -> Volume:
    """Return raw's window alone, less a mean of the same shape, or raw itself if there is no mean."""
    return raw if mean is None else Volume.of(_Centred(mean.shape, np.dtype(np.float32), raw, mean), raw.geometry)
