"""Sections through volumes, as PNG panels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.colors import hsv_to_rgb
from matplotlib.figure import Figure

from voxmill.files import replacing
from voxmill.sampling.item import Item
from voxmill.volumes.box import Box
from voxmill.volumes.volume import Volume

LARGEST_SIDE = 768
SNAPSHOT_ARRAYS = ("raw", "gt", "mask", "target", "prediction", "weight", "gradients")
Panels = dict[str, np.ndarray]


def draw_snapshot(path: Path, volumes: dict[str, Volume], channels: Sequence[str], title: str) -> None:
    """The middle section. Below the inputs, a row for each three channels, as red, green and blue."""
    box = _section(volumes["prediction"])
    # Where the network's output is smaller than its input, show what it covers.
    cut = {name: _flat(volumes[name].read(volumes[name].box.centre(box.shape)), box) for name in SNAPSHOT_ARRAYS}
    grey = _grey(cut["raw"])
    rows = [{"raw": grey, "gt": _paint(grey, cut["gt"][0]), "mask": _colour(cut["mask"])}]
    captions = [""]
    for first in range(0, len(channels), 3):
        target, prediction, weight, gradients = (
            cut[name][first : first + 3] for name in ("target", "prediction", "weight", "gradients")
        )
        heaviest, steepest = (float(np.abs(np.nan_to_num(values)).max()) for values in (weight, gradients))
        rows.append(
            {
                "target": _colour(target),
                "prediction": _colour(prediction),
                f"weight (0 to {heaviest:.2g})": _colour(weight / (heaviest or 1)),
                f"gradients (±{steepest:.1e})": _colour(0.5 + 0.5 * np.nan_to_num(gradients) / (steepest or 1)),
            }
        )
        captions.append("\n".join(channels[first : first + 3]))
    _save(path, rows, captions, 2.0, title)


def draw_overlay(path: Path, raw: Volume, prediction: Volume, found: Volume, truth: Item | None) -> None:
    """The middle section of a result, beside the truth if there is one."""
    box = _section(raw)
    grey = _grey(_flat(raw.read(box), box))
    section = f", {'frame' if 't' in raw.geometry.axes else 'section'} {box.start[0]}" if len(box.start) == 3 else ""
    panels = {f"raw{section}": grey, "prediction (0–2 as RGB)": _colour(_flat(prediction.read(box), box)[:3])}
    panels["segmentation"] = _paint(grey, _flat(found.read(box), box)[0])
    if truth:
        panels["truth"] = _paint(grey, _flat(truth.read_labels(box)[0], box)[0])
    _save(path, [panels], [""], 3.2)


def _section(volume: Volume) -> Box:
    return volume.box.centre([1] * (len(volume.shape) - 2) + [min(n, LARGEST_SIDE) for n in volume.shape[-2:]])


def _flat(values: np.ndarray, box: Box) -> np.ndarray:
    return values.reshape(-1, *box.shape[-2:])


def _colour(channels: np.ndarray) -> np.ndarray:
    """One channel as grey; of more, the first three as red, green and blue, with the last repeated for two."""
    return np.nan_to_num(np.stack([channels[min(n, len(channels) - 1)] for n in range(3)], axis=-1)).clip(0, 1)


def _grey(raw: np.ndarray) -> np.ndarray:
    low, high = np.percentile(raw, [0.5, 99.5], axis=(1, 2), keepdims=True)
    return _colour((raw - low) / np.where(high > low, high - low, 1))


def _paint(grey: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Tint each object, with hues a golden angle apart."""
    rank = np.searchsorted(np.unique(labels), labels)
    tint = hsv_to_rgb(np.stack([rank * 0.618034 % 1, 0.55 + 0.2 * (rank % 3), np.ones(rank.shape)], axis=-1))
    grey = grey.mean(axis=-1, keepdims=True)
    return np.where(labels[..., None] != 0, 0.55 * grey + 0.4 * tint, 0.6 * grey)


def _save(path: Path, rows: list[Panels], captions: list[str], inches: float, title: str = "") -> None:
    height, width = next(iter(rows[0].values())).shape[:2]
    panel = np.array([max(inches * width / max(height, width), 1.6), inches * height / max(height, width) + 0.3])
    columns = max(map(len, rows))
    size = panel * (columns, len(rows)) + (0.5 * any(captions), 0.3 * bool(title))
    figure = Figure(figsize=tuple(size), layout="constrained")
    for row, (panels, caption) in enumerate(zip(rows, captions)):
        for column, (name, image) in enumerate(panels.items()):
            axes = figure.add_subplot(len(rows), columns, row * columns + column + 1, xticks=[], yticks=[])
            axes.imshow(image, interpolation="nearest")
            axes.set_title(name, fontsize=9)
            axes.set_ylabel(caption if column == 0 else "", fontsize=8)
    if title:
        figure.suptitle(title, fontsize=10)
    with replacing(path) as partial:
        figure.savefig(partial, format="png", dpi=100)
