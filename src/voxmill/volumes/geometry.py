"""Where the voxels of an array lie in the world."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from voxmill.errors import UserError, suggest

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


# Units of length, under the names that files and people give them.


OME_NAMES = {
    "Å": "angstrom",
    "nm": "nanometer",
    "um": "micrometer",
    "mm": "millimeter",
    "cm": "centimeter",
    "m": "meter",
}
_POWER_OF_TEN = {"Å": -10, "nm": -9, "um": -6, "mm": -3, "cm": -2, "m": 0}
_SPELLINGS = {
    **{short.casefold(): short for short in OME_NAMES},
    **{name: short for short, name in OME_NAMES.items()},
    **{name.replace("meter", "metre"): short for short, name in OME_NAMES.items()},
    **dict.fromkeys(["µm".casefold(), "micron", "\\u00b5m"], "um"),
}
_NO_UNIT = {"", "pixel", "px", "voxel"}


def parse_unit(text: str | None) -> str | None:
    """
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
    """Convert where both units are known, and drop the noise of float32 headers.

    >>> convert([0.004600000102], "um", "nm")
    (4.6,)
    """
    factor = 10.0 ** (_POWER_OF_TEN[old] - _POWER_OF_TEN[new]) if old and new else 1
    scaled = [float(length) * factor for length in lengths]
    return tuple(float(round(x)) if abs(x) >= 1e6 else float(f"{x:.7g}") for x in scaled)
