"""Sections through volumes, as PNG panels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.colors import hsv_to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from voxmill.files import replacing
from voxmill.metrics.scorer import Layers
from voxmill.sampling.batch import Batch
from voxmill.sampling.item import Item
from voxmill.tasks import Task
from voxmill.volumes.box import Box
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.volume import Volume

LARGEST_SIDE = 768
SNAPSHOT_ARRAYS = ("raw", "gt", "mask", "target", "prediction", "weight", "gradients")
Panels = Sequence[tuple[str, np.ndarray]]


def draw_snapshot(path: Path, volumes: dict[str, Volume], task: Task, title: str) -> None:
    """The middle section. Below the inputs, a row for each three channels, as red, green and blue."""
    box = _section(volumes["prediction"])
    # Where the network's output is smaller than its input, show what it covers.
    cut = {name: _flat(volumes[name].read(volumes[name].box.centre(box.shape)), box) for name in SNAPSHOT_ARRAYS}
    geometry = volumes["prediction"].geometry
    grey, channels = _grey(cut["raw"]), task.channel_names(geometry)
    cut |= {name: _from_zero(cut[name], task, geometry) for name in ("target", "prediction")}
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
    _save(path, [list(row.items()) for row in rows], captions, 2.0, title)


def draw_samples(path: Path, samples: Sequence[Batch], task: Task, geometry: Geometry, title: str) -> None:
    """A column for each sample, through the section where most of its labels are."""
    channels, columns = task.channel_names(geometry), []
    for sample in samples:
        arrays = {name: array[0] for name, array in sample.arrays.items()}
        section = _fullest(arrays["gt"] != 0, arrays["mask"])
        cut = {name: array.reshape(-1, *_in_3d(arrays["gt"].shape))[:, section] for name, array in arrays.items()}
        # One range for all, or changes of brightness would not show.
        grey, target = _colour(0.5 + cut["raw"] / 6), _from_zero(cut["target"], task, geometry)
        column = [("raw", grey), ("labels", _paint(grey, cut["gt"][0]) * cut["mask"][0, ..., None])]
        if geometry.ndim == 3:
            side = arrays["raw"][:, :, arrays["raw"].shape[2] // 2]
            stretched = np.linspace(0, side.shape[1], len(grey), endpoint=False).astype(int)
            column.append(("raw from the side", _colour(0.5 + side[:, stretched] / 6)))
        for first in range(0, len(channels), 3):
            names, weight = "\n".join(channels[first : first + 3]), cut["weight"][first : first + 3]
            column += [(names, _colour(target[first : first + 3])), ("weight", _colour(weight / (weight.max() or 1)))]
        columns.append(column)
    titles = [f"{place.dataset} {place.item}"[:22] for sample in samples for place in sample.places]
    rows = [[("" if n else own, image) for own, (_, image) in zip(titles, row)] for n, row in enumerate(zip(*columns))]
    _save(path, rows, [name for name, _ in columns[0]], 1.6, title)


def draw_overlay(path: Path, task: Task, raw: Volume, prediction: Volume, found: Volume, truth: Item | None) -> None:
    """The middle section of a result, beside the truth if there is one."""
    box = _section(raw)
    grey = _grey(_flat(raw.read(box), box))
    section = f", {'frame' if 't' in raw.geometry.axes else 'section'} {box.start[0]}" if len(box.start) == 3 else ""
    predicted = _from_zero(_flat(prediction.read(box), box), task, raw.geometry)
    panels = [(f"raw{section}", grey), ("prediction" + " (0–2 as RGB)" * (len(predicted) > 1), _colour(predicted))]
    panels.append(("segmentation", _paint(grey, _merged(task.layers(found.read(box)), task, box))))
    if truth:
        panels.append(("truth", _paint(grey, _merged(task.truth(truth, box), task, box))))
    named = [] if task.finds_objects else list(filter(None, task.class_names))
    _save(path, [panels], [""], 3.2, legend=named)


def _fullest(labelled: np.ndarray, known: np.ndarray) -> int:
    """Of equally full sections, the one nearest to the middle."""
    sections = (labelled.astype(int) + known).reshape(_in_3d(known.shape)).sum(axis=(1, 2))
    return max(range(len(sections)), key=lambda n: (sections[n], -abs(2 * n - len(sections))))


def _in_3d(shape: Sequence[int]) -> tuple[int, ...]:
    return (1, *shape)[-3:]


def _from_zero(channels: np.ndarray, task: Task, geometry: Geometry) -> np.ndarray:
    return np.where(np.reshape(task.signed(geometry), (-1, 1, 1)), (channels + 1) / 2, channels)


def _merged(layers: Layers, task: Task, box: Box) -> np.ndarray:
    """The ids of all classes in one section. A region gets its class's number, from 1."""
    merged, names = np.zeros(box.shape[-2:], np.uint64), task.class_names
    for name, layer in layers.items():
        ids = _flat(layer, box)[0].astype(np.uint64)
        merged = np.where(ids != 0, (ids - 1) * len(names) + names.index(name) + 1, merged)
    return merged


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


def _tint(ids: np.ndarray) -> np.ndarray:
    """Hues a golden angle apart."""
    small = (ids % np.uint64(10_007)).astype(int)
    return hsv_to_rgb(np.stack([small * 0.618034 % 1, 0.55 + 0.2 * (small % 3), np.ones(small.shape)], axis=-1))


def _paint(grey: np.ndarray, labels: np.ndarray) -> np.ndarray:
    grey = grey.mean(axis=-1, keepdims=True)
    return np.where(labels[..., None] != 0, 0.55 * grey + 0.4 * _tint(labels), 0.6 * grey)


def _save(
    path: Path, rows: Sequence[Panels], captions: list[str], inches: float, title: str = "", legend: Sequence[str] = ()
) -> None:
    height, width = rows[0][0][1].shape[:2]
    heading = 0.3 if rows[-1][0][0] else 0.1
    panel = np.array([max(inches * width / max(height, width), 1.6), inches * height / max(height, width) + heading])
    columns = max(map(len, rows))
    size = panel * (columns, len(rows)) + (0.5 * any(captions), 0.3 * bool(title or legend))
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
        tints = 0.3 + 0.4 * _tint(np.arange(1, len(legend) + 1, dtype=np.uint64))
        keys = [Patch(color=tint) for tint in tints]
        figure.legend(keys, legend, loc="outside lower right", ncols=min(len(keys), 8), fontsize=9, frameon=False)
    with replacing(path) as partial:
        figure.savefig(partial, format="png", dpi=100)
