"""Where the voxels of an array lie in the world."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

# An axis is thick once its voxels are this many times as long as the finest axis's.
THICK = 2


@dataclass(frozen=True)
class Geometry:
    """`axes` is "zyx" or "yx". A channel axis has no geometry: an array that has one has it first."""

    axes: str
    voxel_size: tuple[float, ...]
    offset: tuple[float, ...]
    unit: str | None = None

    @property
    def ndim(self) -> int:
        return len(self.axes)

    def moved(self, voxels: Sequence[float]) -> "Geometry":
        offset = tuple(o + n * size for o, n, size in zip(self.offset, voxels, self.voxel_size))
        return replace(self, offset=offset)

    def centred(self, shape: Sequence[int], inner: Sequence[int], scale: Sequence[float]) -> "Geometry":
        """Of `inner` voxels, each `scale` times as long, around the centre of a box of this `shape`.

        >>> Geometry("x", voxel_size=(4,), offset=(100,)).centred((20,), inner=(8,), scale=(2,))
        Geometry(axes='x', voxel_size=(8,), offset=(108.0,), unit=None)
        """
        corner = [(outer - side * factor) / 2 for outer, side, factor in zip(shape, inner, scale)]
        return replace(self.moved(corner), voxel_size=tuple(a * b for a, b in zip(self.voxel_size, scale)))


def fine_axes(voxel_size: Sequence[float]) -> tuple[bool, ...]:
    """
    >>> fine_axes((40, 4, 4))
    (False, True, True)
    """
    return tuple(size < THICK * min(voxel_size) for size in voxel_size)
