"""Each image scaled by its own range of intensities, so that brightness, offset and bit depth do not matter.

An image's range becomes 0 to 1. That alone would blow the noise of an empty field up into objects, so a range is
never taken to be narrower than a multiple of the image's noise. Each frame of a video is scaled on its own, which
undoes bleaching.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from voxmill.sampling.intensity_range import IntensityRange, measure_frame, measure_ranges
from voxmill.volumes.box import Box, Point
from voxmill.volumes.volume import Volume

# The bounds of `least_contrast`, which is half that of a typical training image.
LEAST_CONTRASTS = (8, 20)
# Scaled values are cut off here, so that a hot pixel disturbs only its neighbours.
DARKEST, BRIGHTEST = -1, 4


@dataclass(frozen=True)
class ImageScaling:
    """What the training images say of how to scale one with little contrast. Both lists are by channel."""

    least_contrast: list[float]
    """A range is widened to at least this many standard deviations of the image's noise."""
    median_level: list[float]
    """Where in its range the background of a training image lies: near 0 if it is dark, and near 1 if it is bright."""

    @staticmethod
    def fit(images: Sequence[Sequence[IntensityRange]], backgrounds: Sequence[Sequence[float]] = ()) -> "ImageScaling":
        """Learn it from the ranges of the training images, each by channel.

        `backgrounds` say where in its range the labelled background lies, for those images that have one. Without
        any, the images' medians stand in.
        """
        least_contrast, median_level = [], []
        for channel in zip(*images):
            contrasts = [own.contrast for own in channel]
            levels = [(own.median - own.low) / own.span for own in channel if own.span]
            least_contrast.append(float(np.clip(np.median(contrasts) / 2, *LEAST_CONTRASTS)))
            median_level.append(float(np.median(levels or [0])))
        if backgrounds:
            median_level = np.median(backgrounds, axis=0).clip(0, 1).tolist()
        return ImageScaling(least_contrast, median_level)

    def bounds(self, ranges: Sequence[IntensityRange]) -> np.ndarray:
        """Return the value that becomes 0, and the span that becomes 1, as (2, channels)."""
        bounds = []
        for own, least_contrast, median_level in zip(ranges, self.least_contrast, self.median_level, strict=True):
            span = max(own.span, least_contrast * own.noise) or 1
            # The more it is widened, the nearer its median comes to theirs: an empty field lies on their background.
            own_level = (own.median - own.low) / own.span if own.span else 0
            level = median_level + (own_level - median_level) * (own.span / span) ** 2
            bounds.append((own.median - level * span, span))
        return np.transpose(bounds)

    def apply(self, raw: Volume, held: Volume | None = None) -> Volume:
        """Return raw scaled by the range of all its data, not only of its window. The range is measured at first use.

        `held` is a copy of the window, in memory or in a cache. With it, the result has only the window's data.
        """
        whole = Volume.of(raw.data, raw.geometry)
        if held is None:
            return replace(raw, data=_Scaled(whole, 0, whole, self))
        is_all = held.shape == whole.shape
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
            ranges = measure_ranges(self.whole) if frame is None else measure_frame(self.whole, frame)
            self.bounds_by_frame[frame] = self.scaling.bounds(ranges)
        return self.bounds_by_frame[frame]
