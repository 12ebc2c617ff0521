"""Reading PNG, JPEG and BMP."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from PIL import ExifTags, Image

from voxmill.errors import UserError, format_shape
from voxmill.io.stored import BEST_DEFLATE, RGB, Request, StoredArray, check_declared_size, wrap_read_errors

# Sections of a microscope are larger than what Pillow takes for an attack.
Image.MAX_IMAGE_PIXELS = None
# The position of the byte in a PNG file that holds its bit depth.
_PNG_BIT_DEPTH = 24
_PNG_END = b"IEND"
# There is a limit, since a picture is decoded whole.
MOST_PIXELS = 2**31
# A JPEG spends at least a bit on 8×8 pixels.
BEST_JPEG = 512


class _Pixels:
    """The values of a picture without its alpha channel, which are decoded at their first use."""

    def __init__(self, file: Path, image: Image.Image, bits: int, as_ids: bool) -> None:
        self.file = file
        self.image = image
        self.bits = bits
        self.as_ids = as_ids
        self.table = _table(image, as_ids) if image.mode == "P" else None
        is_coloured = self.table.ndim == 2 if self.table is not None else image.mode not in ("1", "L", "LA", "I;16")
        self.shape = (image.height, image.width, 3) if is_coloured else (image.height, image.width)
        self.dtype = np.dtype(np.uint16 if bits == 16 else np.uint8)

    @cached_property
    def _values(self) -> np.ndarray:
        if self.table is not None:
            indices = np.asarray(self.image)
            used = self.table[np.unique(indices)]
            # Ids that a palette paints alike are still two.
            return indices if self.as_ids and len(np.unique(used)) < len(used) else self.table[indices]
        if self.bits == 16:
            # Pillow would cut colours to 8 bits.
            values = np.atleast_3d(imagecodecs.png_decode(self.file.read_bytes()))
            channels = 3 if values.shape[-1] > 2 else 1
            return np.broadcast_to(values[..., :channels], (*self.shape, 1)[:3]).reshape(self.shape)
        return np.asarray(self.image.convert("RGB" if len(self.shape) == 3 else "L"))

    def __getitem__(self, index: Any) -> np.ndarray:
        return self._values[index]


@contextmanager
def open_array(request: Request) -> Iterator[StoredArray]:
    """Open a picture."""
    file = request.file
    with wrap_read_errors(file):
        image = Image.open(file, formats=["PNG", "JPEG", "BMP"])
    with image:
        with wrap_read_errors(file):
            bits = _png_bits(file) if image.format == "PNG" else 8
            if image.format == "PNG" and getattr(image, "n_frames", 1) > 1:
                raise UserError(f"{file} is an animation. Save its frames as a TIFF, or as a file each.")
            if request.as_ids and image.format not in ("PNG", "BMP"):
                raise UserError(
                    f"{file} is a JPEG, whose compression invents values. Save labels and masks as PNG or TIFF."
                )
            _check_size(file, image, bits)
            pixels = _Pixels(file, image, bits, request.as_ids)
            # To look further than the header for Exif, Pillow would decode the picture.
            exif = image.getexif() if "exif" in image.info else {}
        yield StoredArray(
            pixels,
            axes="yxc"[: len(pixels.shape)],
            content=(file,),
            decoded_whole=True,
            channel_names=RGB if len(pixels.shape) == 3 else (),
            display_tag=exif.get(ExifTags.Base.Orientation, 1),
        )


def _check_size(file: Path, image: Image.Image, bits: int) -> None:
    pixels = image.height * image.width
    check_declared_size(file, pixels * bits // 8, BEST_DEFLATE if image.format == "PNG" else BEST_JPEG)
    if pixels > MOST_PIXELS:
        raise UserError(
            f"{file} has {format_shape((image.height, image.width))} pixels, "
            f"and a PNG or JPEG is limited to {MOST_PIXELS:,}. "
            "Save it as a tiled TIFF or as Zarr, which are read in blocks."
        )


def _table(image: Image.Image, as_ids: bool) -> np.ndarray:
    """Return what each index of a palette stands for. A palette of greys is only a way to store those greys."""
    colours = np.array(image.getpalette(), np.uint8).reshape(-1, 3)
    if (colours == colours[:, :1]).all():
        return colours[:, 0]
    return np.arange(256, dtype=np.uint8) if as_ids else colours


def _png_bits(file: Path) -> int:
    """Return a PNG's bit depth, after checking that the file has its end."""
    with file.open("rb") as opened:
        bits = opened.read(_PNG_BIT_DEPTH + 1)[-1]
        opened.seek(max(file.stat().st_size - 4096, 0))
        if _PNG_END not in opened.read():
            raise ValueError("it is cut short")
    return bits
