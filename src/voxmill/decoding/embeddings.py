"""What the channels of an embedding prediction mean."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

LARGEST_BANDWIDTH = 30
# The colours' waves along y and x, in radians for a unit of the embedding. No two nearby places get the same colour.
WAVES = np.array([[2.3, 0.4], [-0.9, 1.9], [-1.1, -1.5]], np.float32)


class Channels(NamedTuple):
    """The channels of an embedding prediction, by their meaning. `seediness` and `foreground` have no channel axis."""

    offsets: np.ndarray
    free: np.ndarray
    bandwidths: np.ndarray
    seediness: np.ndarray
    foreground: np.ndarray
    classes: np.ndarray


@dataclass(frozen=True)
class EmbeddingSpace:
    """The space of the embeddings: a dimension for each axis, and free ones with fixed standard deviations."""

    steps: Sequence[float]
    """A voxel's length along each axis, in coordinates."""
    free_stds: Sequence[float] = ()

    def split(self, prediction: np.ndarray) -> Channels:
        """Split a prediction of shape `(channels, ...)` by the meaning of its channels."""
        ends = np.cumsum([len(self.steps), len(self.free_stds), len(self.steps), 1, 1])
        offsets, free, bandwidths, seediness, foreground, classes = np.split(prediction, ends)
        return Channels(offsets, free, bandwidths, seediness[0], foreground[0], classes)

    def gaussians(self, channels: Channels, places: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return the embeddings and precisions, each `(dimensions, voxels)`, of a list of voxels at those places."""
        coordinates = np.array([place * length for place, length in zip(places, self.steps)], np.float32)
        fixed = np.broadcast_to(np.array(self.free_stds, np.float32)[:, None] ** -2, channels.free.shape)
        learnt = 10 * np.exp(channels.bandwidths.clip(-LARGEST_BANDWIDTH, LARGEST_BANDWIDTH))
        return np.concatenate([channels.offsets + coordinates, channels.free]), np.concatenate([learnt, fixed])

    def colours(self, section: np.ndarray) -> np.ndarray:
        """Return red, green and blue for one section of a prediction. Voxels with the same embedding look the same."""
        channels = self.split(section)
        within = channels.offsets[-2:] + np.indices(section.shape[1:]) * np.reshape(self.steps[-2:], (2, 1, 1))
        phases = np.tensordot(WAVES, within, 1)
        for number, other in enumerate([*channels.offsets[:-2], *channels.free]):
            phases[number % 3] += 2 * other
        return (0.6 + 0.4 * np.sin(phases)) * channels.foreground
