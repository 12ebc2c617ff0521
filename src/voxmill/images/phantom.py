"""A phantom: generated data of densely packed cells, as an electron microscope would show them."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage, spatial

# The typical diameter of a cell, in voxels.
CELL_DIAMETER = 20


def tissue(shape: Sequence[int], seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return raw (uint8) and labels (uint64, with 0 on the membranes), in two or three dimensions.

    Membranes fade in places and cells hold dark vesicles, so that no threshold segments the cells.
    """
    rng = np.random.default_rng(seed)

    def smooth_noise(scale: float) -> np.ndarray:
        field = ndimage.gaussian_filter(rng.standard_normal(shape), scale, mode="wrap")
        return (field - field.mean()) / field.std()

    count = max(2, round(np.prod(np.divide(shape, CELL_DIAMETER))))
    centres = rng.random((count, len(shape))) * shape
    bent = np.stack([axis + 2 * smooth_noise(6) for axis in np.indices(shape)], axis=-1)
    distances, nearest = spatial.KDTree(centres).query(bent, k=2)
    to_membrane = (distances[..., 1] - distances[..., 0]) / 2
    labels = np.where(to_membrane > 0.4, nearest[..., 0] + 1, 0).astype(np.uint64)

    membrane = np.exp(-((to_membrane / 0.9) ** 2)) * (0.75 + 0.2 * smooth_noise(4)).clip(0.15, 1)
    vesicles = (smooth_noise(1.3) > 2) & (to_membrane > 2)
    cytoplasm = rng.uniform(160, 195, count)[nearest[..., 0]]
    raw = ndimage.gaussian_filter(cytoplasm - 130 * membrane - 90 * vesicles, 0.6)
    return (raw + rng.normal(0, 18, shape)).clip(0, 255).astype(np.uint8), labels
