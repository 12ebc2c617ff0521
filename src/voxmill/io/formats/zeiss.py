"""Reading Zeiss's CZI, in which each scene is an image. The tiles of a mosaic are put together at full resolution."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import czifile
import imagecodecs
import numpy as np

from voxmill.io.containers import Container, open_container
from voxmill.io.lazy_arrays import LazyArray, Planes, image_at
from voxmill.io.stored import RGB, Calibration, Request, StoredArray, matching, only_image, wrap_read_errors
from voxmill.volumes.box import Box, Point

# czifile calls the axis of colours 0. Along any other axis, such as scenes or views, lie separate images.
_LETTERS = {"T": "t", "C": "c", "Z": "z", "Y": "y", "X": "x", "0": "c"}
# The numbers of the two compressions with Zstandard, which this czifile cannot decode. The second has a header.
_ZSTD_0 = 5
_ZSTD_1 = 6
# A plane of more values than this is a slide, which is read tile by tile.
LARGEST_PLANE = 2**26


class _Mosaic(LazyArray):
    """The tiles of one image as an array. Where they overlap, the one that was recorded last is seen."""

    def __init__(self, tiles: list[Any], dtype: np.dtype) -> None:
        self.tiles = sorted(tiles, key=lambda tile: tile.mosaic_index or 0)
        starts = np.array([tile.start for tile in self.tiles])
        self.starts = starts - starts.min(axis=0)
        self.stops = self.starts + [tile.shape for tile in self.tiles]
        super().__init__(self.stops.max(axis=0).tolist(), dtype)

    def read(self, box: Box) -> np.ndarray:
        values = np.zeros(box.shape, self.dtype)
        for number in np.flatnonzero(((self.starts < box.stop) & (self.stops > box.start)).all(axis=1)):
            extent = Box(tuple(self.starts[number]), tuple(self.stops[number]))
            shared = extent & box
            values[shared.relative_to(box).index] = _decode(self.tiles[number])[shared.relative_to(extent).index]
        return values


def find_images(file: Path, wanted: str) -> list[str]:
    """Return the numbers of the wanted scenes."""
    with open_container(_parse, file) as container:
        return matching(file, container.images, wanted)


@contextmanager
def open_array(request: Request) -> Iterator[StoredArray]:
    """Open the scene with the requested number."""
    file = request.file
    with open_container(_parse, file) as container:
        opened, metadata = container.file
        with wrap_read_errors(file):
            name = only_image(request, container.images)
            tiles = container.images[name]
            mosaic = _Mosaic(tiles, opened.dtype)
            letters = "".join(_LETTERS.get(axis, "p") for axis in tiles[0].axes)
            first_of_plane = letters.index("y")
            outer = mosaic.shape[:first_of_plane]
            plane = mosaic.shape[first_of_plane:]
            is_slide = math.prod(plane) > LARGEST_PLANE
            whole = mosaic if is_slide else Planes(outer, plane, mosaic.dtype, mosaic.__getitem__)
            data, axes = image_at(whole, letters, 0)
            channels = metadata.iterfind("Metadata/Information/Image/Dimensions/Channels/Channel")
            names = RGB if plane[-1] > 1 else tuple(channel.get("Name", "") for channel in channels)
        stored = StoredArray(data, name, axes, content=(file,), decoded_whole=not is_slide, channel_names=names)
        yield stored.calibrated(lambda: _calibration(metadata))


def _parse(stack: ExitStack, file: Path) -> Container:
    """Return the file with its metadata, and the tiles of each image without those of the coarser scales."""
    opened = stack.enter_context(czifile.CziFile(str(file)))
    metadata = ElementTree.fromstring(opened.metadata() or "<none/>")
    scenes = defaultdict[Point, list](list)
    for tile in opened.subblock_directory:
        if tile.stored_shape == tile.shape:
            scenes[tuple(start for axis, start in zip(tile.axes, tile.start) if axis not in _LETTERS)].append(tile)
    return Container((opened, metadata), {str(number): scenes[place] for number, place in enumerate(sorted(scenes))})


def _decode(tile: Any) -> np.ndarray:
    """Return the values of a tile, with any colours in the order red, green, blue."""
    if tile.compression not in (_ZSTD_0, _ZSTD_1):
        return tile.data_segment().data()
    content = tile.data_segment().data(raw=True)
    header = content[: content[0]] if tile.compression == _ZSTD_1 else b""
    decoded = np.frombuffer(imagecodecs.zstd_decode(content[len(header) :]), np.uint8)
    dtype = np.dtype(tile.dtype).base
    has_low_bytes_first = len(header) == 3 and header[2] & 1 and dtype.itemsize == 2
    if has_low_bytes_first:
        decoded = decoded.reshape(2, -1).T.ravel()
    values = decoded.view(dtype).reshape(tile.shape)
    return values[..., [2, 1, 0, 3][: tile.shape[-1]]] if tile.shape[-1] > 1 else values


def _calibration(metadata: ElementTree.Element) -> Calibration:
    """Return the voxel size, which the file has in metres, with 0 where it is unknown."""
    distances = metadata.iterfind("Metadata/Scaling/Items/Distance")
    metres = {distance.attrib["Id"].lower(): float(distance.findtext("Value") or 0) for distance in distances}
    return {axis: size * 1e6 for axis, size in metres.items() if size}, "um"
