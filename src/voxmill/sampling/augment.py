"""Random changes to a patch."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from voxmill.sampling.intensity import Intensity
from voxmill.sampling.warps import Warping
from voxmill.volumes.turn import AxisGroups, FlipTranspose


@dataclass(frozen=True)
class Augmentation:
    mirror: bool | Sequence[bool]
    """Whether all axes may be mirrored, or whether each may."""
    swappable: AxisGroups
    intensity: Intensity = field(default_factory=Intensity)
    warping: Warping | None = None
    frame_strides: Sequence[int] = (1,)

    def draw_stride(self, rng: np.random.Generator) -> int:
        return int(rng.choice(self.frame_strides)) if len(self.frame_strides) > 1 else self.frame_strides[0]

    def draw_turn(self, ndim: int, rng: np.random.Generator) -> FlipTranspose:
        order = np.arange(ndim)
        for group in self.swappable:
            order[list(group)] = rng.permutation(order[list(group)])
        mirrored = (rng.random(ndim) < 0.5) & np.array(self.mirror)
        return FlipTranspose(tuple(order.tolist()), tuple(mirrored.tolist()))
