"""Predictions and segmentations as OME-Zarr images, and the table that goes with them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from voxmill.decoding import table
from voxmill.files import write_csv
from voxmill.tasks import ImageTask, Prediction, Segmentation
from voxmill.volumes import store
from voxmill.volumes.box import Point
from voxmill.volumes.clips import Clips
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.resampling import Resampling
from voxmill.volumes.volume import Volume

OBJECTS, TRACKS = ".objects.csv", ".tracks.csv"
LAYER_NAMES = ("", " (odd clips)")


def finish_prediction(path: Path, task: ImageTask, clips: Clips | None) -> None:
    names = task.channel_names(store.open_image(path).geometry)
    store.set_names(
        path, channels=[name + end for end in LAYER_NAMES[: clips.layers if clips else 1] for name in names]
    )
    if clips:
        store.set_facts(path, clip=clips.length)
    store.add_scales(path, are_ids=False)


def open_prediction(path: Path) -> Prediction:
    length = store.read_facts(path).get("clip")
    return Prediction(store.open_image(path), Clips(length) if length else None)


def finish_segmentation(path: Path, task: ImageTask, segmentation: Segmentation) -> None:
    store.set_names(path, classes=task.class_names)
    if segmentation.parents:
        store.set_facts(path, parents=list(segmentation.parents.items()))
    store.add_scales(path, are_ids=True)


def open_segmentation(path: Path) -> Segmentation:
    return Segmentation(store.open_image(path), store.read_parents(path))


def write_image(
    path: Path, volume: Volume, zarr_format: int, onto: tuple[Point, Geometry, Resampling] | None = None
) -> None:
    """Block by block, on its own grid or `onto` another."""
    shape, geometry, resampling = onto or (volume.shape, volume.geometry, Resampling.by([1] * len(volume.shape)))
    image = store.create_image(path, volume.channel_shape + shape, volume.data.dtype, geometry, zarr_format)
    store.fill(image, volume.read, volume.shape, resampling, smooth=volume.data.dtype.kind == "f")


def table_suffix(task: ImageTask, geometry: Geometry) -> str | None:
    return TRACKS if task.finds_tracks(geometry) else OBJECTS if task.finds_objects else None


def write_table(path: Path, task: ImageTask, results: Path, items: Sequence[str]) -> None:
    """Of objects or of tracks. It has the columns `image` and `class` only where there are such."""
    geometry = store.open_image(results / items[0] / "segmentation").geometry
    of_tracks, names = task.finds_tracks(geometry), ["image"] * bool(items[0]) + ["class"] * bool(task.class_names[0])

    def objects(image: Path) -> Iterator[tuple[str, list]]:
        for name, layer in task.layers(store.open_image(image).read()).items():
            yield from ((name, row) for row in table.measure_objects(layer, store.open_image(image).geometry))

    def tracks(image: Path) -> Iterator[tuple[str, list]]:
        video, parents = store.open_image(image), store.read_parents(image)
        for frame, ids in enumerate(store.sections(video)):
            for name, layer in task.layers(np.expand_dims(ids, -3)).items():
                yield from (
                    (name, row) for row in table.measure_tracks(layer, video.geometry.moved([frame, 0, 0]), parents)
                )

    def rows() -> Iterator[list[Any]]:
        for item in items:
            for name, row in (tracks if of_tracks else objects)(results / item / "segmentation"):
                named = list(filter(None, (item, name)))
                # napari takes the first four columns of tracks as they are.
                yield row + named if of_tracks else named + row

    write_csv(path, table.TRACK_COLUMNS + names if of_tracks else names + table.columns(geometry.axes), rows())
