"""Where the voxels of an array lie in the world, and the units of length that this is measured in."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from voxmill.errors import UserError, suggest

# An axis is thick once its voxels are this many times as long as the finest axis's.
THICK = 2
# Voxel sizes that differ by less than this share do so by rounding.
SAME_SIZE = 1e-3
# The units of length, by voxmill's short name and by OME's.
OME_NAMES = {
    "pm": "picometer",
    "Å": "angstrom",
    "nm": "nanometer",
    "um": "micrometer",
    "mm": "millimeter",
    "cm": "centimeter",
    "m": "meter",
}
_POWER_OF_TEN = {"pm": -12, "Å": -10, "nm": -9, "um": -6, "mm": -3, "cm": -2, "m": 0}
# The names that files and people give those units.
_SPELLINGS = {
    **{short.casefold(): short for short in OME_NAMES},
    **{name: short for short, name in OME_NAMES.items()},
    **{name.replace("meter", "metre"): short for short, name in OME_NAMES.items()},
    **dict.fromkeys(["µm".casefold(), "micron"], "um"),
}
_NO_UNIT = {"", "pixel", "px", "voxel"}


@dataclass(frozen=True)
class Geometry:
    """The axes of an array, with the size of its voxels and its offset along each, in world units.

    `axes` is "yx", "zyx", "tyx" or "tzyx". Time counts frames. A channel axis has no geometry, and comes first.
    """

    axes: str
    voxel_size: tuple[float, ...]
    offset: tuple[float, ...]
    unit: str | None = None

    @property
    def ndim(self) -> int:
        """The number of axes, including time."""
        return len(self.axes)

    @property
    def space(self) -> str:
        """The axes without time."""
        return self.axes.removeprefix("t")

    @property
    def spacing(self) -> tuple[float, ...]:
        """The voxel size, with frames so far apart that time is never pooled, nor transposed with space."""
        far = 2**20 * max(self.voxel_size)
        return tuple(far if axis == "t" else size for axis, size in zip(self.axes, self.voxel_size))

    def in_unit(self, unit: str | None) -> "Geometry":
        """Return the geometry with its spatial lengths converted to another unit."""
        time_axes = self.ndim - len(self.space)
        size = self.voxel_size[:time_axes] + convert(self.voxel_size[time_axes:], self.unit, unit)
        offset = self.offset[:time_axes] + convert(self.offset[time_axes:], self.unit, unit)
        return Geometry(self.axes, size, offset, unit)

    def resampled(self, voxel_size: Sequence[float]) -> "Geometry":
        """Return the geometry of a grid with the same corner and another voxel size.

        As in OME-Zarr, the offset is then the centre of the first voxel.
        """
        offset = tuple(start + (new - old) / 2 for start, old, new in zip(self.offset, self.voxel_size, voxel_size))
        return replace(self, voxel_size=tuple(voxel_size), offset=offset)

    def along(self, axes: str) -> "Geometry":
        """Return the geometry of only those axes."""
        kept = [self.axes.index(axis) for axis in axes]
        voxel_size = tuple(self.voxel_size[axis] for axis in kept)
        return Geometry(axes, voxel_size, tuple(self.offset[axis] for axis in kept), self.unit)

    def around(self, inner: "Geometry") -> "Geometry":
        """Return the geometry with these axes and then another's, in that one's unit."""
        outer = self.in_unit(inner.unit)
        voxel_size = (*outer.voxel_size, *inner.voxel_size)
        return Geometry(outer.axes + inner.axes, voxel_size, (*outer.offset, *inner.offset), inner.unit)

    def moved(self, voxels: Sequence[float]) -> "Geometry":
        """Return the geometry with its offset moved by that many voxels."""
        offset = tuple(start + count * size for start, count, size in zip(self.offset, voxels, self.voxel_size))
        return replace(self, offset=offset)

    def centred(self, shape: Sequence[int], inner: Sequence[int], scale: Sequence[float]) -> "Geometry":
        """Return the geometry of `inner` voxels, each `scale` times as long, centred in a box of this `shape`.

        >>> Geometry("x", voxel_size=(4,), offset=(100,)).centred((20,), inner=(8,), scale=(2,))
        Geometry(axes='x', voxel_size=(8,), offset=(108.0,), unit=None)
        """
        corner = [(outer - side * factor) / 2 for outer, side, factor in zip(shape, inner, scale)]
        return replace(
            self.moved(corner), voxel_size=tuple(size * factor for size, factor in zip(self.voxel_size, scale))
        )


def fine_axes(voxel_size: Sequence[float]) -> tuple[bool, ...]:
    """Return for each axis whether its voxels are about as short as the finest axis's, and so not thick.

    >>> fine_axes((40, 4, 4))
    (False, True, True)
    """
    return tuple(size < THICK * min(voxel_size) for size in voxel_size)


def parse_unit(text: str | None) -> str | None:
    """Return the short name of a unit of length, or `None` for no unit. An unknown name raises a `UserError`.

    >>> parse_unit("µm"), parse_unit("Nanometres"), parse_unit("pixel")
    ('um', 'nm', None)
    """
    name = (text or "").strip().casefold().removesuffix("s")
    if name in _NO_UNIT:
        return None
    if name not in _SPELLINGS:
        raise UserError(f'"{text}" is no unit of length that voxmill knows. {suggest(name, OME_NAMES)}')
    return _SPELLINGS[name]


def convert(lengths: Sequence[float], old: str | None, new: str | None) -> tuple[float, ...]:
    """Convert lengths between units, if both are known, and drop the noise of float32 headers.

    >>> convert([0.004600000102], "um", "nm")
    (4.6,)
    """
    factor = 10.0 ** (_POWER_OF_TEN[old] - _POWER_OF_TEN[new]) if old and new else 1
    scaled = [float(length) * factor for length in lengths]
    return tuple(round(length, 0) if abs(length) >= 1e6 else float(f"{length:.7g}") for length in scaled)
