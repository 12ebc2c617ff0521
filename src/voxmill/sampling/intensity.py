"""Random changes to the intensities of a patch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

FAINT_CONTRAST = 0.1
TINY = 1e-15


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

    def change(self, raw: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """In the order in which a microscope would: optics, detector, then the faults of sections."""
        space = tuple(range(1, raw.ndim))
        if any(self.blur):
            from scipy.ndimage import gaussian_filter

            raw = gaussian_filter(raw, [0, *np.multiply(self.blur, rng.random())])
        if self.gamma:
            low, high = raw.min(space, keepdims=True), raw.max(space, keepdims=True)
            # Unlike a power, these two vectorise.
            logarithm = np.log((raw - low) / (high - low + TINY) + TINY)
            raw = low + (high - low) * np.exp(logarithm * (1 + self.gamma) ** rng.uniform(-1, 1))
        draws = (len(raw), raw.shape[1] if self.per_section else 1, *[1] * (raw.ndim - 2))
        scale, shift = rng.uniform(-1, 1, (2, *draws)).astype(np.float32)
        raw = raw * (1 + self.scale * scale) + self.shift * shift
        if self.noise:
            raw += rng.uniform(0, self.noise) * rng.standard_normal(raw.shape, np.float32)
        if self.missing or self.faint:
            darkest, (missing, faint) = raw.min(space, keepdims=True), rng.random((2, raw.shape[1]))
            sections = raw[:, faint < self.faint]
            means = sections.mean(axis=(2, 3), keepdims=True)
            raw[:, faint < self.faint] = means + FAINT_CONTRAST * (sections - means)
            raw[:, missing < self.missing] = darkest
        return raw
