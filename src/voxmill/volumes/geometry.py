"""Where the voxels of an array lie in the world."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from voxmill.volumes.units import convert

# An axis is thick once its voxels are this many times as long as the finest axis's.
THICK = 2
# Voxel sizes that differ by less than this share do so by rounding.
SAME_SIZE = 1e-3


@dataclass(frozen=True)
class Geometry:
    """`axes` is "yx", "zyx" or "tyx". Time counts frames. A channel axis has no geometry, and comes first."""

    axes: str
    voxel_size: tuple[float, ...]
    offset: tuple[float, ...]
    unit: str | None = None

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def space(self) -> str:
        return self.axes.removeprefix("t")

    @property
    def spacing(self) -> tuple[float, ...]:
        """The voxel size, with frames so far apart that time is never pooled, nor swapped with space."""
        far = 2**20 * max(self.voxel_size)
        return tuple(far if axis == "t" else size for axis, size in zip(self.axes, self.voxel_size))

    def in_unit(self, unit: str | None) -> "Geometry":
        frames = self.ndim - len(self.space)
        size, offset = (v[:frames] + convert(v[frames:], self.unit, unit) for v in (self.voxel_size, self.offset))
        return Geometry(self.axes, size, offset, unit)

    def resampled(self, voxel_size: Sequence[float]) -> "Geometry":
        """With the same corner. As in OME-Zarr, the offset is then the centre of the first voxel."""
        offset = tuple(o + (new - old) / 2 for o, old, new in zip(self.offset, self.voxel_size, voxel_size))
        return replace(self, voxel_size=tuple(voxel_size), offset=offset)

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
