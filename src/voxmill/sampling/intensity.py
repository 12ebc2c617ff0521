"""Random changes to the intensities of a patch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

FAINT_CONTRAST = 0.1
TINY = 1e-15
# The largest share of a patch's pixels that is hot or dead, and their most in standard deviations.
MOST_FAULTY, HOTTEST = 0.005, 30


@dataclass(frozen=True)
class Intensity:
    """Each number bounds a change to normalised intensities, or is the chance of a fault in each section."""

    scale: float = 0
    shift: float = 0
    per_section: bool = False
    gamma: float = 0
    noise: float = 0
    blur: Sequence[float] = ()
    """Along each axis, in voxels."""
    missing: float = 0
    faint: float = 0
    colour: float = 0
    hot_pixels: float = 0
    """The chance for a patch to get some."""
    share: float = 1
    """The chance for a patch to get each of blur, colour, gamma and noise."""

    def change(self, raw: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """In the order in which a microscope would: optics, detector, then the faults of sections."""
        space = tuple(range(1, raw.ndim))
        if any(self.blur) and self._acts(rng):
            from scipy.ndimage import gaussian_filter

            raw = gaussian_filter(raw, [0, *np.multiply(self.blur, rng.random())])
        if self.colour and self._acts(rng):
            mixing = np.eye(len(raw)) + rng.uniform(-self.colour, self.colour, (len(raw), len(raw)))
            raw = np.tensordot(mixing.astype(np.float32), raw, axes=1)
        if self.gamma and self._acts(rng):
            low, high = raw.min(space, keepdims=True), raw.max(space, keepdims=True)
            # Unlike a power, these two vectorise.
            logarithm = np.log((raw - low) / (high - low + TINY) + TINY)
            raw = low + (high - low) * np.exp(logarithm * (1 + self.gamma) ** rng.uniform(-1, 1))
        draws = (len(raw), raw.shape[1] if self.per_section else 1, *[1] * (raw.ndim - 2))
        scale, shift = rng.uniform(-1, 1, (2, *draws)).astype(np.float32)
        raw = raw * (1 + self.scale * scale) + self.shift * shift
        if self.noise and self._acts(rng):
            raw += rng.uniform(0, self.noise) * rng.standard_normal(raw.shape, np.float32)
        if self.hot_pixels and rng.random() < self.hot_pixels:
            _add_faulty_pixels(raw, rng)
        if self.missing or self.faint:
            darkest, (missing, faint) = raw.min(space, keepdims=True), rng.random((2, raw.shape[1]))
            sections = raw[:, faint < self.faint]
            means = sections.mean(axis=(2, 3), keepdims=True)
            raw[:, faint < self.faint] = means + FAINT_CONTRAST * (sections - means)
            raw[:, missing < self.missing] = darkest
        return raw

    def _acts(self, rng: np.random.Generator) -> bool:
        return self.share == 1 or rng.random() < self.share


def _add_faulty_pixels(raw: np.ndarray, rng: np.random.Generator) -> None:
    """Make some pixels of the camera hot, and a few dead, in place. They are the same in all sections or frames."""
    height, width = raw.shape[-2:]
    count = 1 + rng.poisson(MOST_FAULTY * rng.random() ** 2 * height * width)
    rows, columns = rng.integers(height, size=count), rng.integers(width, size=count)
    is_dead = rng.random(count) < 0.2
    raw[..., rows, columns] = np.where(is_dead, raw.min() - 2, HOTTEST * rng.uniform(0.1, 1))
