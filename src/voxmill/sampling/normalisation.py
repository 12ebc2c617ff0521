"""Intensities to zero mean and unit variance over the training data, after any scaling of each image on its own."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from voxmill.sampling.image_scaling import ImageScaling
from voxmill.sampling.intensity_range import IntensityRange


@dataclass(frozen=True)
class Normalisation:
    """The mean and standard deviation of each channel over that many voxels."""

    voxels: int
    mean: list[float]
    std: list[float]
    scaling: ImageScaling | None = None
    """With it, each image is scaled by its own range first, and the mean and deviation are of the scaled values."""

    @staticmethod
    def from_stored(stored: Mapping[str, Any]) -> "Normalisation":
        """Read what `dataclasses.asdict` made of one. Models of format 1 have no scaling."""
        scaling = ImageScaling(**stored["scaling"]) if stored.get("scaling") else None
        return Normalisation(stored["voxels"], stored["mean"], stored["std"], scaling)

    @staticmethod
    def by_image(images: Sequence[Sequence[IntensityRange]], backgrounds: Sequence[Sequence[float]]) -> "Normalisation":
        """Fit one that scales each image, from what `ImageScaling.fit` takes. Each training image counts once."""
        scaling, parts = ImageScaling.fit(images, backgrounds), []
        for channels in images:
            low, span = scaling.bounds(channels)
            mean, std = np.transpose([(channel.mean, channel.std) for channel in channels])
            parts.append(Normalisation(1, ((mean - low) / span).tolist(), (std / span).tolist()))
        return replace(Normalisation.merge(parts), scaling=scaling)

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
        """Return float32 with a channel axis. `raw` must be scaled already. A constant channel becomes 0."""
        mean, std = (np.array(values, np.float32).reshape(-1, *[1] * ndim) for values in (self.mean, self.std))
        return (with_channels(raw, ndim).astype(np.float32) - mean) / np.where(std > 0, std, 1)


def with_channels(raw: np.ndarray, ndim: int) -> np.ndarray:
    return raw.reshape(-1, *raw.shape[-ndim:])
