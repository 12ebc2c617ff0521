"""The normalisation of intensities, in up to two parts.

First, each image may be scaled by its own range (`ImageScaling`), so that brightness, offset and bit depth do not
matter. Its range becomes 0 to 1. That alone would blow the noise of an empty field up into objects, so a range is
never taken to be narrower than a multiple of the image's noise. Each frame of a video is scaled on its own, which
undoes bleaching.

Then intensities are brought to zero mean and unit variance over the training data (`Normalisation`).

An image's range and noise (`IntensityRange`) are robust statistics. They are taken from the medians of 3×3 pixels, so
hot and dead pixels play no part. A large volume is sampled at fixed places, so every job that measures it finds the
same values.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from voxmill.volumes.box import Box, Point, along_axis
from voxmill.volumes.volume import Volume

TILE = {2: (512, 512), 3: (64, 64, 64)}
MOST_TILES = 32
# The squares of an image this small overlap, since it has few to spare.
SMALL_IMAGE = 2**15
LOW_PERCENTILE = 1
HIGH_PERCENTILE = 99
# Values that lie this many standard deviations of the noise from the median are signal, however few they are.
SIGNAL_FROM = 8
SIGNAL_PERCENTILE = 90
# Edges are left out of the noise by taking only the smaller differences between pixels. For Gaussian noise, the mean
# of that share of them is this many standard deviations.
SMALL_DIFFERENCES = 0.8
MEAN_SMALL_DIFFERENCE = 0.79
# An image within a fill takes this share of the squares, and those on its edge are fewer than that share of its own.
LEAST_IMAGE_SHARE = 0.2
LONGEST_EDGE = 0.1
# The standard deviation of rounding to whole steps.
ROUNDING_NOISE = 12**-0.5
# The bounds of `least_contrast`, which is half that of a typical training image.
LEAST_CONTRASTS = (8, 20)
# Scaled values are cut off here, so that a hot pixel disturbs only its neighbours.
DARKEST = -1
BRIGHTEST = 4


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
    """The standard deviation, which is taken without outliers, as the mean is."""

    @property
    def span(self) -> float:
        """The width of the range."""
        return self.high - self.low

    @property
    def contrast(self) -> float:
        """The span as a multiple of the noise. It is about 2.3 for pure noise, and 0 for a constant image."""
        return self.span / self.noise if self.noise else 0.0


def measure_ranges(volume: Volume) -> list[IntensityRange]:
    """Return the statistics of each channel of a volume's window."""
    stride = 1 if volume.box.size <= SMALL_IMAGE else 3
    tiles = [_squares(volume.read(box), len(box.shape), stride) for box in _sampled_boxes(volume.shape)]
    return [_measure(_without_padding(channel)) for channel in np.concatenate(tiles, axis=-1)]


@dataclass(frozen=True)
class Excerpt:
    """An array that is a part of a larger image, with the ranges of all that image, by which it is to be scaled."""

    data: Any
    shape: Point
    dtype: np.dtype
    ranges: list[IntensityRange]

    def __getitem__(self, index: tuple) -> np.ndarray:
        return self.data[index]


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


def _squares(values: np.ndarray, ndim: int, stride: int) -> np.ndarray:
    """Return the squares of 3×3 pixels that begin every `stride` pixels in each plane, as (channels, 9, squares)."""
    planes = values.reshape(-1, int(np.prod(values.shape[-ndim:-2])), *values.shape[-2:])
    too_short = [(0, max(3 - side, 0)) for side in planes.shape[2:]]
    planes = np.pad(planes, [(0, 0), (0, 0), *too_short], mode="edge")
    squares = sliding_window_view(planes, (3, 3), axis=(2, 3))[:, :, ::stride, ::stride]
    return squares.transpose(0, 4, 5, 1, 2, 3).reshape(len(planes), 9, -1)


def _without_padding(squares: np.ndarray) -> np.ndarray:
    """Leave out the constant fill around a stitched, registered or masked image, if it lies well below the noise."""
    is_fill = squares == squares.min()
    touches_fill = is_fill.any(axis=0)
    rest_size = np.count_nonzero(~touches_fill)
    edge_size = np.count_nonzero(touches_fill & ~is_fill.all(axis=0))
    # Objects on a background that was clipped to one value are many small islands, and an image is one large one.
    is_one_region = rest_size > LEAST_IMAGE_SHARE * len(touches_fill) and edge_size < LONGEST_EDGE * rest_size
    if not is_fill.all(axis=0).any() or not is_one_region:
        return squares
    rest = _measure(squares[:, ~touches_fill])
    is_apart = rest.noise > 0 and rest.low - float(squares.min()) > SIGNAL_FROM * rest.noise
    return squares[:, ~touches_fill] if is_apart else squares


def _measure(squares: np.ndarray) -> IntensityRange:
    """Return the statistics of one channel from its squares, of shape `(9, squares)`."""
    medians = np.sort(squares, axis=0)[4].astype(np.float64)
    low, median, high = np.percentile(medians, [LOW_PERCENTILE, 50, HIGH_PERCENTILE]).tolist()
    noise = _noise(squares)

    # A few objects on a wide background would slip through those percentiles.
    bright = medians[medians > median + SIGNAL_FROM * noise]
    if bright.size:
        high = max(high, float(np.percentile(bright, SIGNAL_PERCENTILE)))
    dark = medians[medians < median - SIGNAL_FROM * noise]
    if dark.size:
        low = min(low, float(np.percentile(dark, 100 - SIGNAL_PERCENTILE)))

    reach = max(high - low, SIGNAL_FROM * noise)
    centres = squares[4].astype(np.float64).clip(low - reach, high + reach)
    return IntensityRange(low, median, high, noise, float(centres.mean()), float(centres.std()))


def _noise(squares: np.ndarray) -> float:
    """Estimate the noise from opposite corners of the squares, since interpolation makes direct neighbours alike."""
    differences = np.sort(np.abs(squares[[0, 2]].astype(np.float64) - squares[[8, 6]]), axis=None)
    small = differences[: max(round(SMALL_DIFFERENCES * len(differences)), 1)]
    smallest_difference = next(iter(differences[differences > 0]), 0)
    return float(max(small.mean() / MEAN_SMALL_DIFFERENCE, ROUNDING_NOISE * smallest_difference))


@dataclass(frozen=True)
class ImageScaling:
    """The scaling of each image by its own range of intensities.

    It holds what the training images say of how to scale an image with little contrast. Both lists are by channel.
    """

    least_contrast: list[float]
    """A range is widened to at least this many standard deviations of the image's noise."""
    median_level: list[float]
    """Where in its range the background of a training image lies: near 0 if it is dark, and near 1 if it is bright."""

    @staticmethod
    def fit(images: Sequence[Sequence[IntensityRange]], backgrounds: Sequence[Sequence[float]] = ()) -> "ImageScaling":
        """Fit the scaling to the ranges of the training images, each by channel.

        `backgrounds` say where in its range the labelled background lies, for those images that have one. Without
        any, the images' medians stand in.
        """
        least_contrast = []
        median_level = []
        for channel in zip(*images):
            contrasts = [image.contrast for image in channel]
            levels = [(image.median - image.low) / image.span for image in channel if image.span]
            least_contrast.append(float(np.clip(np.median(contrasts) / 2, *LEAST_CONTRASTS)))
            median_level.append(float(np.median(levels or [0])))
        if backgrounds:
            median_level = np.median(backgrounds, axis=0).clip(0, 1).tolist()
        return ImageScaling(least_contrast, median_level)

    def bounds(self, ranges: Sequence[IntensityRange]) -> np.ndarray:
        """Return the value that becomes 0, and the span that becomes 1, as (2, channels)."""
        bounds = []
        for image, least_contrast, median_level in zip(ranges, self.least_contrast, self.median_level, strict=True):
            span = max(image.span, least_contrast * image.noise) or 1
            # The more a range is widened, the nearer its median comes to the training images' level. So an empty
            # field lies on their background.
            image_level = (image.median - image.low) / image.span if image.span else 0
            level = median_level + (image_level - median_level) * (image.span / span) ** 2
            bounds.append((image.median - level * span, span))
        return np.transpose(bounds)

    def apply(self, raw: Volume, held: Volume | None = None) -> Volume:
        """Return raw scaled by the range of all its data, not only of its window. The range is measured at first use.

        `held` is a copy of the window, in memory or in a cache. With it, the result has only the window's data.
        """
        whole = Volume.of(raw.data, raw.geometry)
        if held is None:
            return replace(raw, data=_Scaled(whole, 0, whole, self))
        is_all = held.shape == whole.shape and not isinstance(raw.data, Excerpt)
        return Volume.of(_Scaled(held, raw.window.start[0], held if is_all else whole, self), held.geometry)


@dataclass(frozen=True)
class _Scaled:
    """An array of float32 that scales `values` as they are read. These begin at `first_frame` of `whole`."""

    values: Volume
    first_frame: int
    whole: Volume
    scaling: ImageScaling
    bounds_by_frame: dict[int | None, np.ndarray] = field(default_factory=dict)
    dtype = np.dtype(np.float32)

    @property
    def shape(self) -> Point:
        return self.values.channel_shape + self.values.shape

    def __getitem__(self, index: tuple) -> np.ndarray:
        box = Box(tuple(span.start for span in index[1:]), tuple(span.stop for span in index[1:]))
        frames: Sequence[int | None] = [None]
        if "t" in self.whole.geometry.axes:
            frames = range(self.first_frame + box.start[0], self.first_frame + box.stop[0])
        values = self.values.peek(box)
        bounds = np.stack([self._bounds(frame) for frame in frames], axis=-1)
        # Integers of 32 bits would lose their last digits in float32 before the offset is gone.
        bounds = bounds.astype(np.promote_types(values.dtype, np.float32))
        low, span = bounds.reshape(2, *self.values.channel_shape, len(frames), *[1] * (len(box.shape) - 1))
        return ((values - low) / span).clip(DARKEST, BRIGHTEST).astype(np.float32, copy=False)

    def _bounds(self, frame: int | None) -> np.ndarray:
        if frame not in self.bounds_by_frame:
            if isinstance(self.whole.data, Excerpt):
                ranges = self.whole.data.ranges
            else:
                ranges = measure_ranges(self.whole) if frame is None else measure_frame(self.whole, frame)
            self.bounds_by_frame[frame] = self.scaling.bounds(ranges)
        return self.bounds_by_frame[frame]


@dataclass(frozen=True)
class Normalisation:
    """The mean and standard deviation of each channel over that many voxels."""

    voxels: int
    mean: list[float]
    std: list[float]
    scaling: ImageScaling | None = None
    """The scaling that each image gets first, if any. The mean and deviation are then of the scaled values."""

    @staticmethod
    def from_stored(stored: Mapping[str, Any]) -> "Normalisation":
        """Rebuild a normalisation from what `dataclasses.asdict` made of it. Models of format 1 have no scaling."""
        scaling = ImageScaling(**stored["scaling"]) if stored.get("scaling") else None
        return Normalisation(stored["voxels"], stored["mean"], stored["std"], scaling)

    @staticmethod
    def by_image(images: Sequence[Sequence[IntensityRange]], backgrounds: Sequence[Sequence[float]]) -> "Normalisation":
        """Fit a normalisation that scales each image, from what `ImageScaling.fit` takes. Each image counts once."""
        scaling = ImageScaling.fit(images, backgrounds)
        parts = []
        for channels in images:
            low, span = scaling.bounds(channels)
            mean, std = np.transpose([(channel.mean, channel.std) for channel in channels])
            parts.append(Normalisation(1, ((mean - low) / span).tolist(), (std / span).tolist()))
        return replace(Normalisation.merge(parts), scaling=scaling)

    @staticmethod
    def of(raw: np.ndarray, ndim: int) -> "Normalisation":
        """Measure the mean and standard deviation of each channel of an array with `ndim` axes besides channels."""
        values = with_channels(raw, ndim).astype(np.float64)
        values = values.reshape(len(values), -1)
        return Normalisation(values.shape[1], values.mean(1).tolist(), values.std(1).tolist())

    @staticmethod
    def merge(parts: Iterable["Normalisation"]) -> "Normalisation":
        """Return the statistics of several parts together, each weighed by its voxels."""
        voxels, means, stds = map(np.array, zip(*((part.voxels, part.mean, part.std) for part in parts)))
        mean = np.average(means, 0, voxels)
        variance = np.average(stds**2 + (means - mean) ** 2, 0, voxels)
        return Normalisation(int(voxels.sum()), mean.tolist(), np.sqrt(variance).tolist())

    def less(self, mean_image: np.ndarray, ndim: int) -> "Normalisation":
        """Return the statistics that the same data have once their mean image is subtracted."""
        variance = np.square(self.std) - np.square(Normalisation.of(mean_image, ndim).std)
        return Normalisation(self.voxels, [0.0] * len(self.mean), np.sqrt(variance.clip(0)).tolist())

    def apply(self, raw: np.ndarray, ndim: int) -> np.ndarray:
        """Return float32 with a channel axis. `raw` must be scaled already. A constant channel becomes 0."""
        mean = along_axis(np.array(self.mean, np.float32), axis=0, ndim=1 + ndim)
        std = along_axis(np.array(self.std, np.float32), axis=0, ndim=1 + ndim)
        return (with_channels(raw, ndim).astype(np.float32) - mean) / np.where(std > 0, std, 1)


def with_channels(raw: np.ndarray, ndim: int) -> np.ndarray:
    """Return an array with exactly one channel axis before its last `ndim` axes."""
    return raw.reshape(-1, *raw.shape[-ndim:])
