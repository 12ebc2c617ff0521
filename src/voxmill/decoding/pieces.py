"""The connected pieces of each frame of a video. Their measures are in memory, and their voxels in a temporary file."""

import tempfile
import weakref
import zlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from skimage.measure import label

from voxmill.volumes.box import Box

TILE = (768, 768)


class Frame(NamedTuple):
    """A row for each piece."""

    chains: np.ndarray
    sizes: np.ndarray
    centres: np.ndarray
    """In world units."""
    votes: np.ndarray
    """The summed prediction of each class."""


class Pieces:
    def __init__(self, shape: tuple[int, ...], voxel_size: tuple[float, ...]) -> None:
        """Both are those of a frame."""
        self.shape, self.voxel_size = shape, voxel_size
        self.frames, self.tiles = list[Frame](), list(Box.of(shape).blocks(TILE))
        self.file, self.ends = tempfile.TemporaryFile(), [0]  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def add(self, chains: np.ndarray, classes: np.ndarray) -> None:
        """The next frame: the chain of each voxel, and the prediction of each class."""
        numbers, count = label(chains, connectivity=2, return_num=True)
        places = np.nonzero(numbers)
        rows, own = numbers[places] - 1, np.zeros(count, np.int64)
        own[rows] = chains[places]
        values = [np.ones(len(rows)), *places, *(channel[places] for channel in classes)]
        sums = np.stack([np.bincount(rows, column, count) for column in values], axis=1)
        self.frames.append(Frame(own, sums[:, 0], sums[:, 1:3] / sums[:, :1] * self.voxel_size, sums[:, 3:]))
        self.file.seek(self.ends[-1])
        for tile in self.tiles:
            stored = zlib.compress(numbers[tile.index].astype(np.int32).tobytes(), level=1)
            self.ends.append(self.ends[-1] + self.file.write(stored))

    def numbers(self, frame: int, box: Box) -> np.ndarray:
        """For each voxel, one more than the row of its piece."""
        result = np.empty(box.shape, np.int32)
        for number, tile in enumerate(self.tiles, start=frame * len(self.tiles)):
            if (shared := tile & box).size:
                self.file.seek(self.ends[number])
                stored = zlib.decompress(self.file.read(self.ends[number + 1] - self.ends[number]))
                values = np.frombuffer(stored, np.int32).reshape(tile.shape)
                result[shared.relative_to(box).index] = values[shared.relative_to(tile).index]
        return result


@dataclass(frozen=True)
class Painted:
    """An array of the video, in which each piece has the id that it is given. It is made as it is read."""

    pieces: Pieces
    ids: list[np.ndarray]
    """For each frame, `(pieces,)`, or `(channels, pieces)`."""
    dtype = np.dtype(np.uint64)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.ids[0].shape[:-1], len(self.ids), *self.pieces.shape)

    def __getitem__(self, index: tuple) -> np.ndarray:
        *_, frames, rows, columns = index
        box, painted = Box((rows.start, columns.start), (rows.stop, columns.stop)), []
        for frame in range(frames.start, frames.stop):
            with_background = np.insert(self.ids[frame].astype(self.dtype), 0, 0, axis=-1)
            painted.append(with_background.take(self.pieces.numbers(frame, box), axis=-1))
        return np.stack(painted, axis=-3)
