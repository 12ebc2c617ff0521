"""Reading TIFF, and the formats that are made of it: OME-TIFF, ImageJ's, Micro-Manager's, LSM and slides.

Each series is an image, or each position of a series that has several. A pyramid is read at full resolution.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from voxmill.io.containers import Container, open_container
from voxmill.io.formats import tiff_metadata
from voxmill.io.lazy_arrays import Planes, count_positions, image_at
from voxmill.io.stored import Request, StoredArray, check_declared_size, matching, only_image, wrap_read_errors

# tifffile's other letters, such as Q and I, say that it does not know.
_LETTERS = {"Z": "z", "Y": "y", "X": "x", "C": "c", "S": "c", "T": "t"}
# The letters of positions and tiles, in the kinds of series that have such.
_POSITIONS = {"mmstack": "R", "ndtiff": "R", "lsm": "PM"}
# The series in which a scanner stores its pictures of the whole slide.
_PREVIEWS = ("Thumbnail", "Label", "Macro", "Map", "Overview")
# This ratio is well above what any of TIFF's codecs reaches with a blank page.
BEST_COMPRESSION = 10**6


class _Pixels:
    """The values of a series, which are read by tile, from a memory map or page by page, as its storage allows."""

    def __init__(self, series: tifffile.TiffPageSeries, imagej: dict[str, Any]) -> None:
        # ImageJ stores signed values as unsigned ones, with a calibration that shifts them.
        self.is_shifted = series.dtype == np.uint16 and (imagej.get("c0"), imagej.get("c1")) == (-32768, 1)
        self.series = series
        self.shape = series.shape
        self.dtype = np.dtype(np.int16) if self.is_shifted else series.dtype

    @cached_property
    def _values(self) -> Any:
        series = self.series
        if series.keyframe.is_tiled:
            import zarr

            return zarr.open_array(series.aszarr(level=0), mode="r")
        page = series.keyframe.shape
        outer = series.shape[: -len(page)]
        is_a_page_each = (*outer, *page) == series.shape and math.prod(outer) == len(series.pages) > 1
        if series.dataoffset is not None or series.transform or not is_a_page_each:
            return series.asarray(out="memmap")
        return Planes(outer, page, series.dtype, lambda place: self._read_page(np.ravel_multi_index(place, outer)))

    def _read_page(self, number: np.integer) -> np.ndarray:
        page = self.series.pages[int(number)]
        if page is None:
            raise ValueError("a plane is missing")
        handle = page.parent.filehandle
        if not handle.closed:
            return page.asarray()
        # tifffile keeps the other files of a set closed, since there may be thousands.
        handle.open()
        with handle:
            return page.asarray()

    def __getitem__(self, index: Any) -> np.ndarray:
        values = self._values[index]
        return (values.astype(np.int32) - 32768).astype(np.int16) if self.is_shifted else values


def find_images(file: Path, wanted: str) -> list[str]:
    """Return the numbers of the wanted images."""
    with open_container(_parse, file, bool(wanted)) as container:
        images = container.images
        names = matching(file, images, wanted)
    return names if len(images) > 1 else [wanted]


@contextmanager
def open_array(request: Request) -> Iterator[StoredArray]:
    """Open the image with the requested number, or the only one."""
    file = request.file
    with open_container(_parse, file, bool(request.array)) as container:
        tiff = container.file
        images = container.images
        with wrap_read_errors(file):
            name = only_image(request, images)
            series, position = images[name]
            _check_complete(tiff, series)
            # A tiled image may leave out its blank tiles, and is read in blocks.
            if not series.is_multifile and not series.keyframe.is_tiled:
                is_compressed = series.keyframe.compression != tifffile.COMPRESSION.NONE
                declared = series.size * series.keyframe.bitspersample // 8
                check_declared_size(Path(tiff.filehandle.path), declared, BEST_COMPRESSION if is_compressed else 1)
            pages = series.pages if series.is_multifile else []
            content = sorted({Path(page.parent.filehandle.path) for page in pages if page}) or [file]
            data: Any = _Pixels(series, tiff.imagej_metadata or {})
            axes = _letters(series)
            if "p" in axes or axes.count("c") > 1:
                data, axes = image_at(data, axes, position)
            stored = StoredArray(
                data,
                name if len(tiff.series) > 1 or len(images) > 1 else "",
                axes,
                content=tuple(content),
                decoded_whole=not series.keyframe.is_tiled,
                channel_names=tiff_metadata.channel_names(tiff, series),
                display_tag=int(series.keyframe.tags.valueof("Orientation", 1)),
            )
        yield stored.calibrated(lambda: tiff_metadata.calibration(tiff, series))


def _parse(stack: ExitStack, file: Path, is_series_named: bool) -> Container:
    """Open a file so that its series are its images, even if another file has the OME metadata that say so."""
    if file.suffix.lower() == ".ome":
        file = tiff_metadata.first_file_of(file)
    tiff = stack.enter_context(tifffile.TiffFile(file))
    _check_whole(tiff)
    holder = tiff_metadata.metadata_holder(tiff, file)
    if holder and holder.suffix.lower() in (".ome", ".xml"):
        tiff = stack.enter_context(tifffile.TiffFile(file, omexml=holder.read_text("utf-8-sig")))
    elif holder:
        tiff = stack.enter_context(tifffile.TiffFile(holder))
    elif not is_series_named and _written_by_section(tiff):
        tiff = stack.enter_context(tifffile.TiffFile(file, is_shaped=False))
    return Container(tiff, _images(tiff))


def _letters(series: tifffile.TiffPageSeries) -> str:
    letters = _LETTERS | dict.fromkeys(_POSITIONS.get(series.kind, ""), "p")
    return "".join(letters.get(letter, "?") for letter in series.axes)


def _images(tiff: tifffile.TiffFile) -> dict[str, tuple[tifffile.TiffPageSeries, int]]:
    """Return the series and the position of each image, by its number. Thumbnails have numbers, but are left out."""
    every_image = [
        (series, position)
        for series in tiff.series
        for position in range(count_positions(series.shape, _letters(series)))
    ]
    images = {str(number): image for number, image in enumerate(every_image)}
    return {name: image for name, image in images.items() if not _is_preview(image[0])} or images


def _is_preview(series: tifffile.TiffPageSeries) -> bool:
    return series.keyframe.is_reduced or series.name.title().removesuffix(" Image") in _PREVIEWS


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
