"""Robust statistics of one image's intensities: its range and its noise.

They are taken from the medians of 3×3 pixels, so hot and dead pixels play no part. A large volume is sampled at
fixed places, so every job that measures it finds the same values.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from voxmill.volumes.box import Box
from voxmill.volumes.volume import Volume

TILE, MOST_TILES = {2: (512, 512), 3: (64, 64, 64)}, 32
# The squares of an image this small overlap, since it has few to spare.
SMALL_IMAGE = 2**15
LOW_PERCENTILE, HIGH_PERCENTILE = 1, 99
# Values that lie this many standard deviations of the noise from the median are signal, however few they are.
SIGNAL_FROM = 8
SIGNAL_PERCENTILE = 90
# Edges are left out of the noise by taking only the smaller differences between pixels. For Gaussian noise, the mean
# of that share of them is this many standard deviations.
SMALL_DIFFERENCES, MEAN_SMALL_DIFFERENCE = 0.8, 0.79
# An image within a fill takes this share of the squares, and those on its edge are fewer than that share of its own.
LEAST_IMAGE_SHARE, LONGEST_EDGE = 0.2, 0.1
# The standard deviation of rounding to whole steps.
ROUNDING_NOISE = 12**-0.5


@dataclass(frozen=True)
class IntensityRange:
    """The statistics of one channel of one image, volume or frame, in its own units."""

    low: float
    median: float
    high: float
    noise: float
    """The standard deviation of the noise from pixel to pixel."""
    mean: float
    std: float
    """The mean and the standard deviation are taken without outliers."""

    @property
    def span(self) -> float:
        return self.high - self.low

    @property
    def contrast(self) -> float:
        """The span as a multiple of the noise. It is about 2.3 for pure noise, and 0 for a constant image."""
        return self.span / self.noise if self.noise else 0.0


def measure_ranges(volume: Volume) -> list[IntensityRange]:
    """Return the statistics of each channel of a volume's window."""
    step = 1 if volume.box.size <= SMALL_IMAGE else 3
    tiles = [_squares(volume.read(box), len(box.shape), step) for box in _sampled_boxes(volume.shape)]
    return [_measure(_without_padding(channel)) for channel in np.concatenate(tiles, axis=-1)]


def measure_frame(video: Volume, frame: int) -> list[IntensityRange]:
    """Return the statistics of each channel of one frame."""
    return measure_ranges(video.crop(Box((frame, 0, 0), (frame + 1, *video.shape[1:]))))


def _sampled_boxes(shape: tuple[int, ...]) -> list[Box]:
    """Return all of a small image, or else tiles at fixed, scattered places."""
    tile = (1, *TILE[2]) if len(shape) == 3 and shape[0] == 1 else TILE[len(shape)]
    whole = Box.of(shape)
    if whole.size <= MOST_TILES * np.prod(tile):
        return [whole]
    grid = [-(-side // length) for side, length in zip(shape, tile)]
    numbers = np.random.default_rng(0).choice(np.prod(grid), MOST_TILES, replace=False)
    corners = np.transpose(np.unravel_index(np.sort(numbers), grid)) * tile
    return [Box.of(tile).shift(corner) & whole for corner in corners.tolist()]


def _squares(values: np.ndarray, ndim: int, step: int) -> np.ndarray:
    """Return the squares of 3×3 pixels that begin at every `step` pixels of each plane, as (channels, 9, squares)."""
    planes = values.reshape(-1, int(np.prod(values.shape[-ndim:-2])), *values.shape[-2:])
    too_short = [(0, max(3 - side, 0)) for side in planes.shape[2:]]
    planes = np.pad(planes, [(0, 0), (0, 0), *too_short], mode="edge")
    squares = sliding_window_view(planes, (3, 3), axis=(2, 3))[:, :, ::step, ::step]
    return squares.transpose(0, 4, 5, 1, 2, 3).reshape(len(planes), 9, -1)


def _without_padding(squares: np.ndarray) -> np.ndarray:
    """Leave out the constant fill around a stitched, registered or masked image, if it lies well below the noise."""
    is_fill = squares == squares.min()
    touches_fill = is_fill.any(axis=0)
    rest_size, edge_size = np.count_nonzero(~touches_fill), np.count_nonzero(touches_fill & ~is_fill.all(axis=0))
    # Objects on a background that was clipped to one value are many small islands, and an image is one large one.
    is_one_region = rest_size > LEAST_IMAGE_SHARE * len(touches_fill) and edge_size < LONGEST_EDGE * rest_size
    if not is_fill.all(axis=0).any() or not is_one_region:
        return squares
    rest = _measure(squares[:, ~touches_fill])
    is_apart = rest.noise > 0 and rest.low - float(squares.min()) > SIGNAL_FROM * rest.noise
    return squares[:, ~touches_fill] if is_apart else squares


def _measure(squares: np.ndarray) -> IntensityRange:
    medians = np.sort(squares, axis=0)[4].astype(np.float64)
    low, median, high = np.percentile(medians, [LOW_PERCENTILE, 50, HIGH_PERCENTILE]).tolist()
    noise = _noise(squares)

    # A few objects on a wide background would slip through those percentiles.
    if (bright := medians[medians > median + SIGNAL_FROM * noise]).size:
        high = max(high, float(np.percentile(bright, SIGNAL_PERCENTILE)))
    if (dark := medians[medians < median - SIGNAL_FROM * noise]).size:
        low = min(low, float(np.percentile(dark, 100 - SIGNAL_PERCENTILE)))

    reach = max(high - low, SIGNAL_FROM * noise)
    centres = squares[4].astype(np.float64).clip(low - reach, high + reach)
    return IntensityRange(low, median, high, noise, float(centres.mean()), float(centres.std()))


def _noise(squares: np.ndarray) -> float:
    """Estimate it from the opposite corners of the squares, since interpolation makes direct neighbours alike."""
    differences = np.sort(np.abs(squares[[0, 2]].astype(np.float64) - squares[[8, 6]]), axis=None)
    small = differences[: max(round(SMALL_DIFFERENCES * len(differences)), 1)]
    smallest_step = next(iter(differences[differences > 0]), 0)
    return float(max(small.mean() / MEAN_SMALL_DIFFERENCE, ROUNDING_NOISE * smallest_step))
