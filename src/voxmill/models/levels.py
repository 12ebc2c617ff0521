"""The shapes of the built-in networks as plain numbers, so that a plan can be checked without importing torch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from voxmill.volumes.box import Point
from voxmill.volumes.geometry import fine_axes

CONVOLUTIONS_PER_LEVEL = 2
# The blocks of each stage, and whether they are bottlenecks.
RESNETS = {
    "resnet18": ((2, 2, 2, 2), False),
    "resnet34": ((3, 4, 6, 3), False),
    "resnet50": ((3, 4, 6, 3), True),
    "resnet101": ((3, 4, 23, 3), True),
}
RESNET_STAGES = 4


@dataclass(frozen=True)
class Levels:
    """The levels of a U-Net: the kernel of each, from the top, and the pooling from each to the next."""

    kernels: tuple[Point, ...]
    pooling: tuple[Point, ...]
    stride: Point
    """The voxels of the input, along each axis, that make one voxel of the top level."""

    @staticmethod
    def of(
        voxel_size: Sequence[float],
        pooling: Sequence[Sequence[int]],
        per_section: bool = False,
        stride: Sequence[int] | None = None,
    ) -> "Levels":
        """Return the levels for a voxel size and a pooling.

        Kernels are flat across thick sections, except in the last two levels, since edges cross sections too.
        """
        stride = tuple(stride or [1] * len(voxel_size))
        sizes = [scale * voxel_size for scale in _scales(stride, pooling)]
        kernels = [tuple(3 if fine else 1 for fine in fine_axes(size)) for size in sizes[:-2]]
        kernels += [(3,) * len(voxel_size)] * len(sizes[-2:])
        kernels = [(1, 3, 3)] * len(kernels) if per_section else kernels
        return Levels(tuple(kernels), tuple(map(tuple, pooling)), stride)

    @property
    def step(self) -> Point:
        """The size multiple: inputs are multiples of it, and the output moves with an input that moves by it."""
        return tuple(_scales(self.stride, self.pooling)[-1].tolist())

    @property
    def context(self) -> Point:
        """The farthest, in voxels, that an output can be from an input that it depends on."""
        scales = _scales(self.stride, self.pooling)
        reach = [
            CONVOLUTIONS_PER_LEVEL * scale * (np.array(kernel) // 2) for scale, kernel in zip(scales, self.kernels)
        ]
        # The first convolution reaches over voxels of the input, not of its level.
        down = sum(reach) - (scales[0] - 1) * (np.array(self.kernels[0]) // 2)
        up = sum(reach[:-1])
        return tuple((down + up + scales[-1] - 1).tolist())

    def features(self, width: int) -> float:
        """Return the values in one set of feature maps at each level, summed, for each voxel of the input."""
        return sum(
            width * 2**level / int(scale.prod()) for level, scale in enumerate(_scales(self.stride, self.pooling))
        )


def isotropic_pooling(voxel_size: Sequence[float], depth: int) -> list[list[int]]:
    """Pool only the fine axes, so that voxels come closer to cubes with each level.

    >>> isotropic_pooling((16, 4, 4), depth=4)
    [[1, 2, 2], [1, 2, 2], [2, 2, 2]]
    """
    pooling = []
    for _ in range(depth - 1):
        pooling.append([2 if fine else 1 for fine in fine_axes(voxel_size)])
        voxel_size = [size * factor for size, factor in zip(voxel_size, pooling[-1])]
    return pooling


def resnet_step(depth: int, ndim: int) -> Point:
    """Return the size multiple of a ResNet with that many stages. It does not downsample across sections."""
    return (1, 2 ** (depth + 1), 2 ** (depth + 1))[-ndim:]


def _scales(stride: Point, pooling: Sequence[Sequence[int]]) -> np.ndarray:
    """Return the size of each level's voxels in those of the input, in shape `(levels, axes)`."""
    return np.cumprod([stride, *pooling], axis=0)
