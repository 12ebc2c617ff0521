"""The voxel size and the channels' names, from the metadata that each program puts into its TIFF files."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from voxmill.errors import UserError
from voxmill.io.containers import FILES_KEPT
from voxmill.io.stored import RGB, Calibration
from voxmill.volumes.geometry import convert, parse_unit

# The kinds of series from slide scanners, whose resolution tags can be trusted. Those of other files mostly say 72 dpi.
_SCANNERS = ("ndpi", "qpi")


def metadata_holder(tiff: tifffile.TiffFile, file: Path) -> Path | None:
    """Return the companion file or the other TIFF that has a file's OME metadata, if it only points to them."""
    if "BinaryOnly" not in (tiff.ome_metadata or ""):
        return None
    pointer = ElementTree.fromstring(tiff.ome_metadata or "").find("{*}BinaryOnly")
    if pointer is None:
        return None
    holder = file.with_name(Path(pointer.attrib["MetadataFile"]).name)
    if not holder.is_file():
        raise UserError(f"{file} has its axes and voxel size in {holder.name}, which is not beside it. Copy that too.")
    return holder


def first_file_of(companion: Path) -> Path:
    """Return the first TIFF that a companion file describes."""
    member = ElementTree.parse(companion).find(".//{*}TiffData/{*}UUID[@FileName]")
    if member is None:
        raise UserError(f"{companion} names no TIFF file. Name the file that holds the images.")
    return companion.parent / member.attrib["FileName"]


def calibration(tiff: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> Calibration:
    """Return the voxel size of a series."""
    if tiff.is_ome:
        return _ome_calibration(_ome_pixels(tiff, series))
    if lsm := tiff.lsm_metadata:
        return {axis.lower(): lsm[f"VoxelSize{axis}"] * 1e6 for axis in "ZYX"}, "um"
    if series.kind == "svs" and (stated := re.search(r"\|MPP = ([^|]+)", series.keyframe.description)):
        return dict.fromkeys("yx", float(stated[1].replace(",", "."))), "um"
    if series.kind in _SCANNERS:
        x, y = series.keyframe.get_resolution("micrometer")
        return {"y": 1 / y, "x": 1 / x}, "um"
    return _imagej_calibration(tiff)


def channel_names(tiff: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> tuple[str, ...]:
    """Return the names of the channels of a series, or none if its metadata have none or are broken."""
    if "S" in series.axes and series.keyframe.photometric in (tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.YCBCR):
        return RGB
    with suppress(AttributeError, LookupError, ValueError, ElementTree.ParseError):
        if tiff.is_ome:
            return tuple(channel.get("Name", "") for channel in _ome_pixels(tiff, series).iterfind("{*}Channel"))
        if lsm := tiff.lsm_metadata:
            return tuple(lsm["ChannelColors"]["ColorNames"])
        if series.kind == "qpi":
            return tuple(_qptiff_name(page) for page in series.pages)
        if micromanager := tiff.micromanager_metadata:
            return tuple(micromanager["Summary"]["ChNames"])
        if (imagej := tiff.imagej_metadata) and imagej.get("channels", 1) > 1:
            # ImageJ has a label for each plane, and the channels vary fastest.
            return tuple(label.partition("\n")[0] for label in imagej["Labels"][: imagej["channels"]])
    return ()


def _qptiff_name(page: Any) -> str:
    return ElementTree.fromstring(page.aspage().description).findtext("Name", "")


def _ome_pixels(tiff: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> ElementTree.Element:
    return _pixels_of_all(tiff.ome_metadata or "")[tiff.series.index(series)]


@lru_cache(maxsize=FILES_KEPT)
def _pixels_of_all(metadata: str) -> list[ElementTree.Element]:
    return ElementTree.fromstring(metadata).findall("{*}Image/{*}Pixels")


def _ome_calibration(pixels: ElementTree.Element) -> Calibration:
    stated = {axis: float(size) for axis in "zyx" if (size := pixels.get(f"PhysicalSize{axis.upper()}"))}
    return _in_one_unit(stated, lambda axis: pixels.get(f"PhysicalSize{axis.upper()}Unit", "µm"))


def _imagej_calibration(tiff: tifffile.TiffFile) -> Calibration:
    metadata = tiff.imagej_metadata or {}
    unit = metadata.get("unit", "pixel")
    if unit in ("pixel", "pixels", ""):
        return {}, None
    x, y = tiff.pages.first.resolution
    # ImageJ leaves out a spacing of 1, and names an axis's unit only where it differs.
    sizes = {"x": 1 / x, "y": 1 / y, "z": metadata.get("spacing", 1)}
    return _in_one_unit(sizes, lambda axis: _unescaped(metadata.get(f"{axis}unit", unit)))


def _unescaped(text: str) -> str:
    r"""Return text with the letters that ImageJ writes like \u03BC."""
    return re.sub(r"\\u([0-9A-Fa-f]{4})", lambda escape: chr(int(escape[1], 16)), text)


def _in_one_unit(sizes: dict[str, float], unit_of: Callable[[str], str]) -> Calibration:
    """Return the sizes in the unit of x. One that cannot be converted is NaN."""
    unit = unit_of("x")
    converted = {}
    for axis, size in sizes.items():
        try:
            is_alike = unit_of(axis) == unit
            converted[axis] = size if is_alike else convert([size], parse_unit(unit_of(axis)), parse_unit(unit))[0]
        except UserError:
            converted[axis] = np.nan
    return converted, unit
