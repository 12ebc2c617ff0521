"""The layers that a viewer shows for a path: raw, predictions, segmentations and truths, or a run's snapshots."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from voxmill.errors import UserError, suggest
from voxmill.images.input_records import InputRecord, read_inputs
from voxmill.images.inputs import InputReader
from voxmill.images.phantom import tissue
from voxmill.io import store
from voxmill.io.completeness import read_metadata, scales_of
from voxmill.io.folders import natural
from voxmill.io.lazy_arrays import LazyArray
from voxmill.io.remote import RemoteArray
from voxmill.pipeline.folders import RunFolder, by_iteration
from voxmill.pipeline.initial_weights import best_run
from voxmill.volumes.box import Box
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.volume import ComputedArray, Volume

SAMPLED_SIDE = 1024
log = logging.getLogger(__name__)


class Layer(NamedTuple):
    """One array to show."""

    name: str
    scales: list[Volume]
    """The array, and any downsampled copies of it."""
    has_ids: bool
    channel_names: list[str]
    is_visible: bool = True


class VolumeArray(LazyArray):
    """A volume, or one of its channels, as an array that takes any index. Its regions count as ids."""

    def __init__(self, volume: Volume, channel: int | None = None) -> None:
        self.volume = volume
        self.channel = channel if volume.channel_shape else None
        channels = volume.channel_shape if self.channel is None else ()
        super().__init__(channels + volume.shape, np.uint8 if volume.data.dtype == bool else volume.data.dtype)
        self.ndim = len(self.shape)

    def read(self, box: Box) -> np.ndarray:
        """Read a box, with the channels that it reaches."""
        count = self.ndim - self.volume.geometry.ndim
        values = self.volume.read(Box(box.start[count:], box.stop[count:]))
        values = values[box.start[0] : box.stop[0]] if count else values
        return (values if self.channel is None else values[self.channel]).astype(self.dtype, copy=False)


def contrast_limits(volume: Volume, channel: int | None = None) -> tuple[float, float]:
    """Return the values that are to be black and white, from the middle of a volume."""
    values = volume.read(volume.box.middle_section([min(side, SAMPLED_SIDE) for side in volume.shape[-2:]]))
    values = values[channel] if volume.channel_shape and channel is not None else values
    low, high = np.nanpercentile(values, [0.1, 99.9]).tolist()
    return low, high if high > low else low + 1


def run_at(path: Path) -> RunFolder | None:
    """Return the run that a path stands for: its own folder, its `predictions`, or an experiment or its `model`."""
    path = path.resolve()
    folder = path.parent if path.name in ("predictions", "model", "snapshots.zarr") else path
    if (folder / "runs").is_dir():
        if (folder / "leaderboard.csv").exists():
            return RunFolder(best_run(folder))
        # Without a ranking, as when finished models are applied, the latest results are meant.
        latest = max(folder.glob("runs/*/predictions"), key=lambda own: own.stat().st_mtime_ns, default=None)
        return RunFolder(latest.parent if latest else best_run(folder))
    return RunFolder(folder) if RunFolder(folder).config_file.is_file() and folder.parent.name == "runs" else None


def find_results(path: Path) -> dict[str, Path]:
    """Return the Zarrs of results at a path, by the names of their datasets. A path within one stands for itself."""
    if path.name in ("prediction", "segmentation") and scales_of(path):
        return {path.parent.stem: path.parent}
    run = run_at(path)
    if not run:
        return {path.stem: path} if _is_group(path) and next(_images(path), None) else {}
    stores = sorted(run.predictions_folder.glob("*.zarr")) if path.name != "snapshots.zarr" else []
    splits = {name: section["split"] for name, section in run.config()["datasets"].items()}
    # New data come first, then test data, and last those for validation.
    stores.sort(
        key=lambda own: {"predict": 0, "test": 1}.get(
            splits.get(own.stem, "validation" if "_validation" in own.stem else "predict"), 2
        )
    )
    return {own.stem: own for own in stores if next(_images(own), None)}


def _is_group(path: Path) -> bool:
    return "voxmill" in read_metadata(path).get("attributes", {})


def _images(group: Path) -> Iterator[Path]:
    """Yield the groups with the results of an input, at or below a group."""
    if scales_of(group / "segmentation") or scales_of(group / "prediction"):
        yield group
        return
    for member in sorted(group.glob("[!.]*/"), key=lambda folder: natural(folder.name)):
        if _is_group(member) and not scales_of(member):
            yield from _images(member)


def choose_image(results: Path, wanted: str | None) -> tuple[Path, int]:
    """Return the group of the wanted image of a collection, or else of the first, and the number of all."""
    images = {image.relative_to(results).as_posix(): image for image in _images(results)}
    if wanted and (group := next(_images(results / wanted), None)):
        return group, len(images)
    if wanted and len(images) > 1:
        raise UserError(f'{results} has no image "{wanted}". {suggest(wanted, list(images)[:1000])[:300]}')
    return next(iter(images.values())), len(images)


def result_layers(group: Path) -> list[Layer]:
    """Return the layers of one input's results, from the lowest to the topmost."""
    inputs = read_inputs(group / "segmentation") if scales_of(group / "segmentation") else {}
    layers = []
    for role, record in inputs.items():
        try:
            volume = _open_input(role, record)
        except (UserError, OSError, ValueError):
            log.warning("%s is no longer as it was when these results were made, so it is not shown.", record.origin)
            continue
        name = "raw" if role == "raw" else f"truth {role.partition('.')[2]}".strip()
        layers.append(Layer(name, [volume], role != "raw", list(record.channel_names), is_visible=role == "raw"))
    for image in sorted(group.glob("[!.]*/")):
        if scales_of(image):
            names = store.read_names(image)
            scales = store.open_scales(image)
            channels = names.get("channels") or (names.get("classes", []) if scales[0].channel_shape else [])
            layers.append(Layer(image.name, scales, image.name != "prediction", channels, image.name == "segmentation"))
    return sorted(layers, key=lambda layer: (layer.has_ids, layer.name != "raw", layer.name == "segmentation"))


def _open_input(role: str, record: InputRecord) -> Volume:
    """Open an input on its own grid. Labels are shown with the values that their file has."""
    layout = record.layout
    origin = record.origin
    reader = InputReader()
    if record.phantom:
        raw, labels = tissue(record.phantom.shape, record.phantom.seed)
        return Volume.of(raw if role == "raw" else labels, record.geometry)
    assert origin
    if origin.url:
        remote = RemoteArray(origin.url, origin.array)
        read: Any = lambda box: layout.read(remote, box)  # noqa: E731
    else:
        with origin.open() as stored:
            if tuple(stored.data.shape) != layout.stored_shape:
                raise ValueError("Its shape has changed.")
        read = reader.file_reader(role, origin, layout)
    dtype = read(Box.of([1] * len(layout.shape))).dtype
    if role != "raw" and dtype.kind != "u":
        dtype = np.dtype(np.uint64)
    data = ComputedArray(layout.channel_shape + layout.shape, dtype.newbyteorder("="), read)
    return Volume.of(data, record.geometry)


def snapshot_layers(run: RunFolder) -> tuple[list[int], list[Layer]]:
    """Return the iterations of a run's snapshots, and a layer for each of their arrays, with those as its time."""
    snapshots = {iteration: path / "volumes" for iteration, path in by_iteration(run.snapshots).items()}
    if not snapshots or "row" in read_metadata(next(iter(snapshots.values())).parent)["attributes"]:
        return [], []
    all_arrays = [store.read_arrays(path) for path in snapshots.values()]
    layers = []
    for name, last in all_arrays[-1].items():
        volumes = [arrays.get(name, last) for arrays in all_arrays]
        # Each patch came from another place, so all are shown from the corner of their raw.
        offset = np.subtract(last.geometry.offset, all_arrays[-1]["raw"].geometry.offset).tolist()
        geometry = replace(last.geometry, offset=tuple(offset))
        values = np.stack([volume.read() for volume in volumes], axis=len(last.channel_shape))
        steps = Geometry("i", (1,), (0,), geometry.unit)
        is_visible = name in ("raw", "prediction")
        layers.append(Layer(name, [Volume.of(values, steps.around(geometry))], name == "gt", [], is_visible))
    return list(snapshots), sorted(layers, key=lambda layer: (layer.has_ids, layer.name != "raw"))
