"""Intensities to zero mean and unit variance, by statistics that add up over blocks and items."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Normalisation:
    """The mean and standard deviation of each channel over that many voxels."""

    voxels: int
    mean: list[float]
    std: list[float]

    @staticmethod
    def of(raw: np.ndarray, ndim: int) -> "Normalisation":
        values = with_channels(raw, ndim).astype(np.float64)
        values = values.reshape(len(values), -1)
        return Normalisation(values.shape[1], values.mean(1).tolist(), values.std(1).tolist())

    @staticmethod
    def merge(parts: Iterable["Normalisation"]) -> "Normalisation":
        voxels, means, stds = map(np.array, zip(*((part.voxels, part.mean, part.std) for part in parts)))
        mean = np.average(means, 0, voxels)
        variance = np.average(stds**2 + (means - mean) ** 2, 0, voxels)
        return Normalisation(int(voxels.sum()), mean.tolist(), np.sqrt(variance).tolist())

    def less(self, mean_image: np.ndarray, ndim: int) -> "Normalisation":
        """Of the same data, once their mean image is subtracted."""
        variance = np.square(self.std) - np.square(Normalisation.of(mean_image, ndim).std)
        return Normalisation(self.voxels, [0.0] * len(self.mean), np.sqrt(variance.clip(0)).tolist())

    def apply(self, raw: np.ndarray, ndim: int) -> np.ndarray:
        """Float32, with a channel axis whether or not `raw` has one. A constant channel becomes 0."""
        mean, std = (np.array(values, np.float32).reshape(-1, *[1] * ndim) for values in (self.mean, self.std))
        return (with_channels(raw, ndim).astype(np.float32) - mean) / np.where(std > 0, std, 1)


def with_channels(raw: np.ndarray, ndim: int) -> np.ndarray:
    return raw.reshape(-1, *raw.shape[-ndim:])
