"""Write generated images of nuclei for the tutorial, with masks for a few of them.

python make_nuclei.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import tifffile
from scipy.ndimage import gaussian_filter
from skimage.draw import ellipse

SHAPE = (160, 160)
LABELLED = 5


def draw_field(seed: int, is_crowded: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return an image and its labels. A crowded field has nuclei that touch, and bright specks of debris."""
    rng = np.random.default_rng(seed)
    labels = np.zeros(SHAPE, np.uint16)
    light = np.zeros(SHAPE)
    for _ in range(150 if is_crowded else 16):
        centre = rng.uniform(0, SHAPE)
        radii = rng.uniform(5, 8), rng.uniform(7, 13 if is_crowded else 9)
        angle = rng.uniform(0, np.pi)
        gap = -0.7 if is_crowded else 3
        if labels[ellipse(*centre, *np.add(radii, gap), SHAPE, angle)].any():
            continue
        inside = ellipse(*centre, *radii, SHAPE, angle)
        labels[inside] = labels.max() + 1
        light[inside] = rng.uniform(0.4 if is_crowded else 0.7, 1)
    light *= 1 + 0.8 * gaussian_filter(rng.standard_normal(SHAPE), 1.5)
    for _ in range(12 if is_crowded else 0):
        light[ellipse(*rng.uniform(0, SHAPE), *rng.uniform(1.5, 4.5, 2), SHAPE)] += rng.uniform(0.6, 1.2)
    photons = rng.poisson(8 + 60 * gaussian_filter(light, 1).clip(0))
    return (100 + 10 * photons).astype(np.uint16), labels


def save(folder: Path, name: str, image: np.ndarray) -> None:
    """Write an image as a TIFF in that folder."""
    folder.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(folder / f"{name}.tif", image)


def main(folder: Path) -> None:
    """Write 20 images, the masks of the first five, the answers for the others, and 6 labelled images to test on."""
    for number in range(1, 21):
        name = f"field{number:02}"
        image, labels = draw_field(number, is_crowded=number > LABELLED)
        save(folder / "images", name, image)
        save(folder / ("masks" if number <= LABELLED else "answers"), name, labels)
    for number in range(21, 27):
        image, labels = draw_field(number, is_crowded=number > 22)
        save(folder / "test/images", f"field{number}", image)
        save(folder / "test/masks", f"field{number}", labels)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
