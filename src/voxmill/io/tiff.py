"""Reading TIFF, with the geometry that ImageJ's or OME's metadata state."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from voxmill.errors import UserError
from voxmill.io.stored import StoredArray, check_declared_size, choose, wrap_read_errors
from voxmill.volumes.geometry import convert, parse_unit

# tifffile's other letters, such as Q and I, say that it does not know.
_LETTERS = {"Z": "z", "Y": "y", "X": "x", "C": "c", "S": "c", "T": "t"}
# This ratio is well above what any of TIFF's codecs reaches with a blank page.
BEST_COMPRESSION = 10**6


class _Pixels:
    """The values of a series. Unless it has tiles, it is decoded at its first use, into a temporary file."""

    def __init__(self, series: tifffile.TiffPageSeries, imagej: dict[str, Any]) -> None:
        # ImageJ stores signed values as unsigned ones, with a calibration that shifts them.
        self.is_shifted = series.dtype == np.uint16 and (imagej.get("c0"), imagej.get("c1")) == (-32768, 1)
        self.series = series
        self.shape = series.shape
        self.dtype = np.dtype(np.int16) if self.is_shifted else series.dtype

    @cached_property
    def _values(self) -> Any:
        if not self.series.keyframe.is_tiled:
            return self.series.asarray(out="memmap")
        import zarr

        return zarr.open_array(self.series.aszarr(level=0), mode="r")

    def __getitem__(self, index: Any) -> np.ndarray:
        values = self._values[index]
        return (values.astype(np.int32) - 32768).astype(np.int16) if self.is_shifted else values


@contextmanager
def open_array(file: Path, array: str) -> Iterator[StoredArray]:
    """Open the series of a TIFF file whose number is `array`, or its only one."""
    with ExitStack() as stack:
        with wrap_read_errors(file):
            tiff = stack.enter_context(tifffile.TiffFile(file))
            _check_whole(tiff)
            if not array and _written_by_section(tiff):
                tiff = stack.enter_context(tifffile.TiffFile(file, is_shaped=False))
            name = choose(file, {str(number): series for number, series in enumerate(tiff.series)}, array)
            series = tiff.series[int(name)]
            axes = "".join(_LETTERS.get(letter, "?") for letter in series.axes)
            sizes, unit = _ome_sizes(tiff, int(name)) if tiff.is_ome else _imagej_sizes(tiff)
            space = [axis for axis in axes if axis not in "ct"]
            size = tuple(sizes.get(axis, np.nan) for axis in space) if sizes else None
            pages = series.pages if series.is_multifile else []
            _check_complete(tiff, series)
            # A tiled image may leave out its blank tiles, and is read in blocks.
            if not series.is_multifile and not series.keyframe.is_tiled:
                is_compressed = series.keyframe.compression != tifffile.COMPRESSION.NONE
                declared = series.size * series.keyframe.bitspersample // 8
                check_declared_size(file, declared, BEST_COMPRESSION if is_compressed else 1)
            content = sorted({Path(page.parent.filehandle.path) for page in pages if page}) or [file]
        name = name if len(tiff.series) > 1 else ""
        pixels = _Pixels(series, tiff.imagej_metadata or {})
        whole = not series.keyframe.is_tiled
        yield StoredArray(pixels, name, axes, size, None, unit if size else None, tuple(content), decoded_whole=whole)


def _written_by_section(tiff: tifffile.TiffFile) -> bool:
    """Return whether the file is one stack that was appended to, of which tifffile makes a series a section."""
    kinds = {(series.shape, series.dtype, len(series.pages)) for series in tiff.series}
    return tiff.is_shaped and len(tiff.series) > 1 and len(kinds) == 1 and kinds.pop()[-1] == 1


def _check_whole(tiff: tifffile.TiffFile) -> None:
    """Refuse a truncated file. tifffile reads what is left of such a stack, and only logs the loss."""
    last: Any = tiff.pages[-1]
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    ends_there = not any(tiff.filehandle.read(tiff.tiff.offsetsize) or b"?")
    if not ends_there or max(np.add(last.dataoffsets, last.databytecounts)) > tiff.filehandle.size:
        raise ValueError("it is cut short")


def _check_complete(tiff: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> None:
    """Refuse a series that lacks planes.

    tifffile fills in zeros for a missing file, and takes the first plane for all of a cut ImageJ stack.
    """
    if tiff.is_ome and not all(series.pages):
        raise ValueError("a plane that its OME metadata name is missing, or the file that holds it")
    if (tiff.imagej_metadata or {}).get("images", 1) > series.size // series.keyframe.size and not tiff.is_ome:
        raise ValueError("it is cut short")


def _imagej_sizes(tiff: tifffile.TiffFile) -> tuple[dict[str, float], str | None]:
    """Return the voxel size by axis, and its unit, from ImageJ's metadata."""
    metadata = tiff.imagej_metadata or {}
    unit = metadata.get("unit", "pixel")
    if unit in ("pixel", "pixels", ""):
        return {}, None
    x, y = tiff.pages.first.resolution
    # ImageJ leaves out a spacing of 1, and names an axis's unit only where it differs.
    sizes = {"x": 1 / x, "y": 1 / y, "z": metadata.get("spacing", 1)}
    return {axis: _in_unit(size, metadata.get(f"{axis}unit", unit), unit) for axis, size in sizes.items()}, unit


def _ome_sizes(tiff: tifffile.TiffFile, series: int) -> tuple[dict[str, float], str | None]:
    """Return the voxel size by axis, and its unit, from OME's metadata."""
    images = tifffile.xml2dict(tiff.ome_metadata or "")["OME"]["Image"]
    pixels = (images[series] if isinstance(images, list) else images)["Pixels"]
    units = {axis: pixels.get(f"PhysicalSize{axis}Unit", "µm") for axis in "ZYX"}
    stated = {axis: pixels[f"PhysicalSize{axis}"] for axis in "ZYX" if f"PhysicalSize{axis}" in pixels}
    return {axis.lower(): _in_unit(size, units[axis], units["X"]) for axis, size in stated.items()}, units["X"]


def _in_unit(size: float, old: str, new: str) -> float:
    """Convert a size between units, or return NaN if either unit is unknown."""
    try:
        return size if old == new else convert([size], parse_unit(old), parse_unit(new))[0]
    except UserError:
        return np.nan
