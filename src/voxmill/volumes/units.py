"""Units of length, under the names that files and people give them."""

from collections.abc import Sequence

from voxmill.errors import UserError, suggest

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
