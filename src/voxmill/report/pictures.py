"""Sections through volumes, as pictures of samples, snapshots and results."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from voxmill.metrics.scorer import Layers
from voxmill.report.panels import colour, colour_key, paint, save_panels, stretched
from voxmill.sampling.batch import Batch
from voxmill.sampling.item import Annotation, Item
from voxmill.tasks import ImageTask
from voxmill.volumes.box import Box
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.volume import Volume

LARGEST_SIDE = 768
SNAPSHOT_ARRAYS = ("raw", "gt", "mask", "target", "prediction", "weight", "gradients")


def draw_snapshot(path: Path, volumes: dict[str, Volume], task: ImageTask, title: str) -> None:
    """The middle section. Below the inputs, a row for each three channels, as red, green and blue."""
    box = _section(volumes["prediction"])
    # Where the network's output is smaller than its input, show what it covers.
    cut = {name: _flat(volumes[name].read(volumes[name].box.centre(box.shape)), box) for name in SNAPSHOT_ARRAYS}
    geometry = volumes["prediction"].geometry
    grey, channels = stretched(cut["raw"]), task.target_names(geometry)
    views = {name: colour(view) for name, view in task.views(cut["prediction"], geometry).items()}
    targeted = [task.channel_names(geometry).index(name) for name in channels]
    cut |= {name: cut[name][targeted] for name in ("prediction", "gradients")}
    cut |= {name: _from_zero(cut[name], task, geometry) for name in ("target", "prediction")}
    rows = [{"raw": grey, "gt": paint(grey, cut["gt"][0]), "mask": colour(cut["mask"])} | views]
    captions = [""]
    for first in range(0, len(channels), 3):
        target, prediction, weight, gradients = (
            cut[name][first : first + 3] for name in ("target", "prediction", "weight", "gradients")
        )
        heaviest, steepest = (float(np.abs(np.nan_to_num(values)).max()) for values in (weight, gradients))
        rows.append(
            {
                "target": colour(target),
                "prediction": colour(prediction),
                f"weight (0 to {heaviest:.2g})": colour(weight / (heaviest or 1)),
                f"gradients (±{steepest:.1e})": colour(0.5 + 0.5 * np.nan_to_num(gradients) / (steepest or 1)),
            }
        )
        captions.append(colour_key(channels[first : first + 3]))
    save_panels(path, [list(row.items()) for row in rows], captions, 2.0, title)


def draw_samples(path: Path, samples: Sequence[tuple[Batch, Annotation]], task: ImageTask, geometry: Geometry) -> None:
    """A column for each sample, through the section where most of its labels are. All have the same scales."""
    channels, columns = task.target_names(geometry), []
    heaviest = max(float(sample.arrays["weight"].max()) for sample, _ in samples)
    for sample, annotation in samples:
        arrays = {name: array[0] for name, array in sample.arrays.items()}
        item = Item.of(*(Volume.of(arrays[name], geometry) for name in ("gt", "mask")), annotation=annotation)
        box = _fullest_section(item, task)
        raw, mask, target, weight = (_flat(arrays[n][box.index], box) for n in ("raw", "mask", "target", "weight"))
        grey, target = colour(0.5 + raw / 6), _from_zero(target, task, geometry) * (weight > 0)
        column = [("raw", grey), ("labels", paint(grey, _merged(task.truth(item, box), task, box)) * colour(mask))]
        if len(arrays["mask"]) > 1 and geometry.ndim == 3:
            side = arrays["raw"][:, :, len(grey) // 2]
            heights = np.linspace(0, side.shape[1], len(grey), endpoint=False).astype(int)
            column.append(("raw from the side", colour(0.5 + side[:, heights] / 6)))
        for three in (slice(first, first + 3) for first in range(0, len(channels), 3)):
            column.append((colour_key(channels[three]), colour(target[three])))
            column.append((f"weight (0 to {heaviest:.2g})", colour(weight[three] / (heaviest or 1))))
        columns.append(column)
    titles = [f"{place.dataset} {place.item}"[:22] for sample, _ in samples for place in sample.places]
    rows = [[("" if n else own, image) for own, (_, image) in zip(titles, row)] for n, row in enumerate(zip(*columns))]
    save_panels(path, rows, [name for name, _ in columns[0]], 1.6, legend=_legend(task))


def draw_overlay(
    path: Path, task: ImageTask, raw: Volume, prediction: Volume, found: Volume, truth: Item | None
) -> None:
    """The middle section of a result, beside the truth if there is one."""
    box = _section(raw)
    grey = stretched(_flat(raw.read(box), box))
    number = box.start[0] + round(raw.geometry.offset[0]) * ("t" in raw.geometry.axes)
    section = f", {'frame' if 't' in raw.geometry.axes else 'section'} {number}" if len(box.start) == 3 else ""
    views = views_of(task, _flat(prediction.read(box), box), raw.geometry)
    panels = [(f"raw{section}", grey), *((name, colour(view)) for name, view in views.items())]
    panels.append(("segmentation", paint(grey, _merged(task.layers(found.read(box)), task, box))))
    if truth:
        panels.append(("truth", paint(grey, _merged(task.truth(truth, box), task, box))))
    key = colour_key(task.channel_names(raw.geometry)[:3]).replace("\n", "; ")
    save_panels(
        path, [panels], [""], 3.2, f"In the prediction, {key}" * (len(views.get("prediction", ())) > 1), _legend(task)
    )


def views_of(task: ImageTask, section: np.ndarray, geometry: Geometry) -> dict[str, np.ndarray]:
    """Of a prediction; where it has layers of clips, of the first."""
    first = section[: len(task.channel_names(geometry))]
    return task.views(first, geometry) or {"prediction": _from_zero(first, task, geometry)}


def _legend(task: ImageTask) -> list[str]:
    return [] if task.finds_objects else list(filter(None, task.class_names))


def _fullest_section(item: Item, task: ImageTask) -> Box:
    """Of equally full ones, that nearest to the middle."""
    whole = item.labels.box
    sections = list(whole.blocks([1, *whole.shape[-2:]][-len(whole.shape) :]))
    sections.sort(key=lambda box: abs(2 * box.start[0] - whole.shape[0]))
    return max(sections, key=lambda box: task.members(item, box).sum() + item.mask.read(box).sum())


def _from_zero(channels: np.ndarray, task: ImageTask, geometry: Geometry) -> np.ndarray:
    return np.where(np.reshape(task.signed(geometry), (-1, 1, 1)), (channels + 1) / 2, channels)


def _merged(layers: Layers, task: ImageTask, box: Box) -> np.ndarray:
    """The ids of all classes in one section. A region gets its class's number, from 1."""
    result, names = np.zeros(box.shape[-2:], np.uint64), task.class_names
    for name, layer in layers.items():
        ids = _flat(layer, box)[0].astype(np.uint64)
        result = np.where(ids != 0, (ids - 1) * len(names) + names.index(name) + 1, result)
    return result


def _section(volume: Volume) -> Box:
    return volume.box.centre([1] * (len(volume.shape) - 2) + [min(n, LARGEST_SIDE) for n in volume.shape[-2:]])


def _flat(values: np.ndarray, box: Box) -> np.ndarray:
    return values.reshape(-1, *box.shape[-2:])
