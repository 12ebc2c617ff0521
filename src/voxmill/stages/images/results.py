"""Predictions and segmentations as OME-Zarr images, and the table that goes with them."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from voxmill.decoding import table
from voxmill.files import display_path, path_as_cell, write_csv
from voxmill.planning.images.plan import PlannedItem
from voxmill.tasks import ImageTask, Prediction, Segmentation
from voxmill.volumes import store
from voxmill.volumes.box import Box
from voxmill.volumes.clips import Clips
from voxmill.volumes.geometry import Geometry

OBJECTS, TRACKS = ".objects.csv", ".tracks.csv"
LAYER_NAMES = ("", " (odd clips)")
Objects = dict[str, table.Moments]
"""Those in a block, by class."""


def describe_prediction(path: Path, task: ImageTask, clips: Clips | None) -> None:
    names = task.channel_names(store.open_image(path).geometry)
    store.set_names(
        path, channels=[name + end for end in LAYER_NAMES[: clips.layers if clips else 1] for name in names]
    )
    if clips:
        store.set_facts(path, clip=clips.length)
    store.create_scales(path, are_ids=False)


def open_prediction(path: Path) -> Prediction:
    length = store.read_facts(path).get("clip")
    return Prediction(store.open_image(path), Clips(length) if length else None)


def describe_segmentation(path: Path, task: ImageTask, parents: Mapping[int, int]) -> None:
    store.set_names(path, classes=task.class_names)
    if parents:
        store.set_facts(path, parents=list(parents.items()))
    store.create_scales(path, are_ids=True)


def open_segmentation(path: Path) -> Segmentation:
    return Segmentation(store.open_image(path), store.read_parents(path))


def measure(task: ImageTask, segmentation: np.ndarray, box: Box, geometry: Geometry) -> Objects:
    layers = task.layers(segmentation) if table_suffix(task, geometry) == OBJECTS else {}
    return {name: table.Moments.of(layer, box.start) for name, layer in layers.items()}


def table_suffix(task: ImageTask, geometry: Geometry) -> str | None:
    return TRACKS if task.finds_tracks(geometry) else OBJECTS if task.finds_objects else None


def write_table(
    path: Path, task: ImageTask, results: Path, items: Sequence[PlannedItem], measured: Sequence[Sequence[Objects]]
) -> None:
    """Write the table of objects or of tracks, from what was `measured` in each item's blocks.

    It has `image` and `file` only for a collection, and `class` only for a task with classes.
    """
    geometry = store.open_image(results / items[0].name / "segmentation").geometry
    of_tracks = task.finds_tracks(geometry)
    is_collection = bool(items[0].name)
    names = ["image"] * is_collection + ["class"] * bool(task.class_names[0])
    blocks_of = {item.name: blocks for item, blocks in zip(items, measured)}

    def objects(item: str) -> Iterator[tuple[str, list]]:
        own = store.open_image(results / item / "segmentation").geometry
        for name in task.class_names:
            yield from ((name, row) for row in table.Moments.merge(part[name] for part in blocks_of[item]).rows(own))

    def tracks(item: str) -> Iterator[tuple[str, list]]:
        image = results / item / "segmentation"
        video, parents = store.open_image(image), store.read_parents(image)
        for frame, ids in enumerate(store.sections(video)):
            for name, layer in task.layers(np.expand_dims(ids, -3)).items():
                yield from (
                    (name, row) for row in table.measure_tracks(layer, video.geometry.moved([frame, 0, 0]), parents)
                )

    def rows() -> Iterator[list[Any]]:
        for item in items:
            origin = item.inputs["raw"].origin
            file = [path_as_cell(display_path(origin.files[0])) if origin else ""] * is_collection
            for name, row in (tracks if of_tracks else objects)(item.name):
                named = list(filter(None, (path_as_cell(item.name), name)))
                # napari takes the first four columns of tracks as they are.
                yield (row + named if of_tracks else named + row) + file

    columns = table.TRACK_COLUMNS + names if of_tracks else names + table.columns(geometry.axes)
    write_csv(path, columns + ["file"] * is_collection, rows())
