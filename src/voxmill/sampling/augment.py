"""Random changes to a patch."""

from dataclasses import dataclass

import numpy as np

from voxmill.volumes.turn import AxisGroups, Turn


@dataclass(frozen=True)
class Augmentation:
    """`scale` and `shift` bound the change of normalised intensities, drawn for each channel."""

    mirror: bool
    swappable: AxisGroups
    scale: float
    shift: float

    def draw_turn(self, ndim: int, rng: np.random.Generator) -> Turn:
        order = np.arange(ndim)
        for group in self.swappable:
            order[list(group)] = rng.permutation(order[list(group)])
        mirrored = (rng.random(ndim) < 0.5) & self.mirror
        return Turn(tuple(order.tolist()), tuple(mirrored.tolist()))

    def change_intensity(self, raw: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        scale, shift = rng.uniform(-1, 1, (2, len(raw), *[1] * (raw.ndim - 1))).astype(np.float32)
        return raw * (1 + self.scale * scale) + self.shift * shift
