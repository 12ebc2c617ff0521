"""Arrays as RGB images, and a grid of those as a PNG."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import hsv_to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from voxmill.files import atomic_write

Panel = tuple[str, np.ndarray]
Panels = Sequence[Panel]
Legend = dict[str, Any]
"""Colours by name."""


def colour(channels: np.ndarray) -> np.ndarray:
    """One channel as grey; of more, the first three as red, green and blue, with the last repeated for two."""
    return np.nan_to_num(np.stack([channels[min(n, len(channels) - 1)] for n in range(3)], axis=-1)).clip(0, 1)


def colour_key(names: Sequence[str]) -> str:
    """For up to three channels."""
    colours = {1: [""], 2: ["red: ", "cyan: "], 3: ["red: ", "green: ", "blue: "]}[len(names)]
    return "\n".join(map(str.__add__, colours, names))


def stretched(raw: np.ndarray) -> np.ndarray:
    low, high = np.percentile(raw, [0.5, 99.5], axis=(1, 2), keepdims=True)
    return colour((raw - low) / np.where(high > low, high - low, 1))


def tint(ids: np.ndarray) -> np.ndarray:
    """Hues a golden angle apart."""
    small = (ids % np.uint64(10_007)).astype(int)
    return hsv_to_rgb(np.stack([small * 0.618034 % 1, 0.55 + 0.2 * (small % 3), np.ones(small.shape)], axis=-1))


def paint(grey: np.ndarray, labels: np.ndarray) -> np.ndarray:
    grey = grey.mean(axis=-1, keepdims=True)
    return np.where(labels[..., None] != 0, 0.55 * grey + 0.4 * tint(labels), 0.6 * grey)


def save_panels(
    path: Path,
    rows: Sequence[Panels],
    captions: list[str],
    inches: float,
    title: str = "",
    legend: Legend | None = None,
) -> None:
    height, width = rows[0][0][1].shape[:2]
    heading = 0.3 if rows[-1][0][0] else 0.1
    panel = np.array([max(inches * width / max(height, width), 1.6), inches * height / max(height, width) + heading])
    columns = max(map(len, rows))
    size = panel * (columns, len(rows)) + (0.5 * any(captions), 0.3 * bool(title) + 0.3 * bool(legend))
    figure = Figure(figsize=tuple(size), layout="constrained")
    for row, (panels, caption) in enumerate(zip(rows, captions)):
        for column, (name, image) in enumerate(panels):
            axes = figure.add_subplot(len(rows), columns, row * columns + column + 1, xticks=[], yticks=[])
            axes.imshow(image, interpolation="nearest")
            axes.set_title(name, fontsize=9, parse_math=False)
            axes.set_ylabel(caption if column == 0 else "", fontsize=8)
    if title:
        figure.suptitle(title, fontsize=10)
    if legend:
        keys = [Patch(color=own) for own in legend.values()]
        figure.legend(keys, legend, loc="outside lower right", ncols=min(len(keys), 8), fontsize=9, frameon=False)
    with atomic_write(path) as partial:
        figure.savefig(partial, format="png", dpi=100)
