"""Reading Leica's LIF, in which each series is an image, or with a tile scan each of its tiles."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import liffile
import numpy as np

from voxmill.io.containers import Container, open_container
from voxmill.io.lazy_arrays import Stacked, count_positions, image_at
from voxmill.io.stored import RGB, Calibration, Request, StoredArray, matching, only_image, wrap_read_errors

# The wavelengths of emission (λ) and of excitation (Λ) are channels. Along any other axis lie separate images.
_LETTERS = {"T": "t", "Z": "z", "Y": "y", "X": "x", "C": "c", "S": "c", "λ": "c", "Λ": "c"}
_DESCRIPTION = "Data/Image/ImageDescription"
_AXES_BY_ID = {"1": "x", "2": "y", "3": "z"}


def find_images(file: Path, wanted: str) -> list[str]:
    """Return the names of the wanted series. The name of a tile scan stands for all its tiles."""
    with open_container(_parse, file) as container:
        names = container.images
    return [name for name in names if name.startswith(f"{wanted}/")] or matching(file, names, wanted)


@contextmanager
def open_array(request: Request) -> Iterator[StoredArray]:
    """Open the series with the requested name."""
    file = request.file
    with open_container(_parse, file) as container:
        with wrap_read_errors(file):
            name = only_image(request, container.images)
            series, position = container.images[name]
            mapped = cache(lambda place: series.asarray(out="memmap"))
            data, axes = image_at(Stacked((), series.shape, series.dtype, mapped), _letters(series), position)
            stored = StoredArray(data, name, axes, content=(file,), channel_names=_channel_names(series))
        yield stored.calibrated(lambda: _calibration(series))


def _letters(series: Any) -> str:
    return "".join(_LETTERS.get(axis[0], "p") for axis in series.dims)


def _parse(stack: ExitStack, file: Path) -> Container:
    """Return the file with the series and the position of each image. Line scans and photon counts are no images."""
    opened = stack.enter_context(liffile.LifFile(file))
    images = {}
    seen = Counter[str]()
    for series in opened.images:
        if series.is_flim or not {"Y", "X"} <= set(series.dims):
            continue
        seen[series.path] += 1
        name = series.path if seen[series.path] == 1 else f"{series.path} ({seen[series.path]})"
        positions = count_positions(series.shape, _letters(series))
        for position in range(positions):
            images[f"{name}/{position}" if positions > 1 else name] = (series, position)
    return Container(opened, images)


def _channel_names(series: Any) -> tuple[str, ...]:
    """Return the channels' wavelengths, or else the colours that they are shown in, which is all that names them."""
    if "S" in series.dims:
        return RGB
    for axis in ("λ", "Λ"):
        if axis in series.coords:
            return tuple(f"{metres * 1e9:.0f} nm" for metres in series.coords[axis])
    channels = series.xml_element.findall(f"{_DESCRIPTION}/Channels/ChannelDescription")
    in_stored_order = sorted(channels, key=lambda channel: int(channel.attrib["BytesInc"]))
    return tuple(channel.get("LUTName", "") for channel in in_stored_order)


def _calibration(series: Any) -> Calibration:
    """Return the voxel size. The file has the distance from the first voxel's centre to the last one's."""
    sizes = {}
    for dimension in series.xml_element.iterfind(f"{_DESCRIPTION}/Dimensions/DimensionDescription"):
        axis = _AXES_BY_ID.get(dimension.attrib["DimID"])
        steps = int(dimension.attrib["NumberOfElements"]) - 1
        if axis and steps and dimension.attrib["Unit"] == "m":
            sizes[axis] = np.abs(float(dimension.attrib["Length"])) / steps * 1e6
    return sizes, "um"
