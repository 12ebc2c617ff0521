"""Reading Nikon's ND2, in which each stage position is an image."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import nd2
import numpy as np

from voxmill.io.lazy_arrays import Planes, count_positions, image_at
from voxmill.io.stored import RGB, Calibration, Request, StoredArray, matching, numbered, only_image, wrap_read_errors

# Any other loop of an experiment is taken for one over positions.
_LETTERS = {"T": "t", "Z": "z", "C": "c", "S": "c", "Y": "y", "X": "x"}
_AXES_OF_A_FRAME = ("C", "Y", "X", "S")


def find_images(file: Path, wanted: str) -> list[str]:
    """Return the numbers of the wanted positions."""
    with wrap_read_errors(file), nd2.ND2File(file) as opened:
        return matching(file, _positions(opened), wanted)


@contextmanager
def open_array(request: Request) -> Iterator[StoredArray]:
    """Open the position with the requested number."""
    file = request.file
    with ExitStack() as stack:
        with wrap_read_errors(file):
            opened = stack.enter_context(nd2.ND2File(file))
            name = only_image(request, _positions(opened))
            data, axes = image_at(_frames(opened), _letters(opened), int(name))
            stored = StoredArray(
                data, name, axes, content=(file,), decoded_whole=True, channel_names=_channel_names(opened)
            )
        yield stored.calibrated(lambda: _calibration(opened))


def _letters(opened: nd2.ND2File) -> str:
    return "".join(_LETTERS.get(axis, "p") for axis in opened.sizes)


def _positions(opened: nd2.ND2File) -> list[str]:
    return numbered(count_positions(opened.shape, _letters(opened)))


def _frames(opened: nd2.ND2File) -> Planes:
    """Return all frames as one array. A frame has all channels, and the frames are numbered through the loops."""
    loops = tuple(side for axis, side in opened.sizes.items() if axis not in _AXES_OF_A_FRAME)
    frame_shape = opened.shape[len(loops) :]

    def read_frame(place: tuple[int, ...]) -> np.ndarray:
        number = np.ravel_multi_index(place, loops) if loops else 0
        # The library returns a view of its memory map, which must not outlive the open file.
        return opened.read_frame(number).reshape(frame_shape).copy()

    return Planes(loops, frame_shape, opened.dtype, read_frame)


def _channel_names(opened: nd2.ND2File) -> tuple[str, ...]:
    if "S" in opened.sizes:
        return RGB
    return tuple(channel.channel.name for channel in opened.metadata.channels or ())


def _calibration(opened: nd2.ND2File) -> Calibration:
    channels = opened.metadata.channels
    is_calibrated = channels[0].volume.axesCalibrated if channels else ()
    return {axis: size for axis, size, is_known in zip("xyz", opened.voxel_size(), is_calibrated) if is_known}, "um"
