"""The results of an image run: predictions, segmentations, their table of objects or tracks, and their exports.

Predictions and segmentations are OME-Zarr images. Several jobs may write one image, a block each, as a `Draft`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from voxmill.decoding import measurements
from voxmill.errors import DamagedResult
from voxmill.files import display_path, path_as_cell, write_csv
from voxmill.images.context import ImageContext
from voxmill.images.plan import InputImage
from voxmill.io import store
from voxmill.io.completeness import check_complete, read_metadata
from voxmill.io.export import SUFFIXES, Placement, write
from voxmill.pipeline.blockwise import Phases
from voxmill.pipeline.jobs import SCALE_PHASE
from voxmill.tasks import ImageTask, Prediction, Segmentation
from voxmill.volumes.box import Box, Point
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.resampling import Resampling
from voxmill.volumes.tiling import Clips, blocks, coarser_scales

# The endings of the table that goes with a segmentation.
OBJECTS = ".objects.csv"
TRACKS = ".tracks.csv"
# What is added to a channel's name in each layer of a video's overlapping clips.
LAYER_NAMES = ("", " (odd clips)")
Objects = dict[str, measurements.Moments]
"""The moments of the objects in one block, by class."""


@dataclass(frozen=True)
class Draft:
    """An image at `name` in the stage's draft. Its first block gives it its channels and type."""

    phases: Phases
    name: Path
    shape: Point
    geometry: Geometry
    zarr_format: int = 3

    @property
    def path(self) -> Path:
        """Where the image is while it is being written."""
        return self.phases.draft / self.name

    @property
    def blocks(self) -> list[Box]:
        """The blocks that the image is written in."""
        return blocks(self.shape, self.geometry.axes)

    def write(self, box: Box, values: np.ndarray, describe: Callable[[Path], object] | None = None) -> None:
        """Write one block. The first to arrive creates the image, and calls `describe` with its path."""

        def create(path: Path) -> None:
            shape = values.shape[: -len(self.shape)] + self.shape
            store.create_image(path, shape, values.dtype, self.geometry, self.zarr_format)
            if describe:
                describe(path)

        for group in reversed(self.name.parents):
            self.phases.require(self.phases.draft / group, lambda path: store.create_group(path, self.zarr_format))
        self.phases.require(self.path, create)
        store.open_image(self.path, "r+").write(box, values)


def fill_scales(phases: Phases, drafts: Sequence[Draft]) -> None:
    """Complete the images with their downsampled scales.

    Each scale is a phase of its own, since each of its blocks is made of several blocks of the scale before.
    """
    scales = [coarser_scales(draft.shape, draft.geometry) for draft in drafts]
    for level in range(1, max(map(len, scales)) + 1):
        wanted = []
        for draft, draft_scales in zip(drafts, scales):
            if level <= len(draft_scales):
                boxes = blocks(draft_scales[level - 1].shape, draft.geometry.axes)
                wanted += [(draft.path, level, box) for box in boxes]
        phases.each(SCALE_PHASE.format(level), wanted, lambda block: store.fill_scale(*block))
    check_drafts(drafts)


def check_drafts(drafts: Iterable[Draft]) -> None:
    """Raise `DamagedResult` if a block has been lost since it was written, which may have been days ago."""
    for draft in drafts:
        for group in draft.name.parents:
            if not read_metadata(draft.phases.draft / group):
                raise DamagedResult(draft.phases.draft / group)
        check_complete(draft.path)


def describe_prediction(path: Path, task: ImageTask, clips: Clips | None) -> None:
    """Give a new prediction image its channels' names, the length of its clips, and empty coarser scales."""
    names = task.channel_names(store.open_image(path).geometry)
    layers = clips.layers if clips else 1
    store.set_names(path, channels=[name + ending for ending in LAYER_NAMES[:layers] for name in names])
    if clips:
        store.set_facts(path, clip=clips.length)
    store.create_scales(path)


def open_prediction(path: Path) -> Prediction:
    """Open a stored prediction, with its clips if it is of a video."""
    length = store.read_facts(path).get("clip")
    return Prediction(store.open_image(path), Clips(length) if length else None)


def describe_segmentation(path: Path, task: ImageTask, parents: Mapping[int, int]) -> None:
    """Give a new segmentation image its classes' names, its tracks' parents, and empty coarser scales."""
    store.set_names(path, classes=task.class_names)
    if parents:
        store.set_facts(path, parents=list(parents.items()))
    store.create_scales(path)


def open_segmentation(path: Path) -> Segmentation:
    """Open a stored segmentation, with the parents of its tracks."""
    return Segmentation(store.open_image(path), store.read_parents(path))


def measure(task: ImageTask, segmentation: np.ndarray, box: Box, geometry: Geometry) -> Objects:
    """Return the moments of the objects in one block of a segmentation, or nothing if no table of objects is due.

    `geometry` is the network's.
    """
    layers = task.layers(segmentation) if table_suffix(task, geometry) == OBJECTS else {}
    return {name: measurements.Moments.of(layer, box.start) for name, layer in layers.items()}


def table_suffix(task: ImageTask, geometry: Geometry) -> str | None:
    """Return the ending of the table that goes with the task's segmentations, or `None` if they have none."""
    if task.finds_tracks(geometry):
        return TRACKS
    return OBJECTS if task.finds_objects else None


def write_table(
    path: Path,
    task: ImageTask,
    results: Path,
    images: Sequence[InputImage],
    measured: Mapping[str, Sequence[Objects]],
    are_joined: bool,
) -> None:
    """Write the table of objects or of tracks, from what was `measured` in each image's blocks.

    It has the columns `image` and `file` only for a collection, and `class` only for a task with classes. The size of
    an object in a stack is its area, unless the sections `are_joined`.
    """
    of_network = images[0].items[0].geometry
    geometries = {image.name: store.open_image(results / image.name / "segmentation").geometry for image in images}
    all_axes = "".join(axis for axis in "tzyx" if any(axis in geometry.axes for geometry in geometries.values()))
    all_columns = measurements.columns(all_axes)
    of_tracks = task.finds_tracks(of_network)
    is_collection = bool(images[0].name)
    names = ["image"] if is_collection else []
    if task.class_names[0]:
        names.append("class")

    def objects(image: str) -> Iterator[tuple[str, list]]:
        geometry = geometries[image]
        own_columns = measurements.columns(geometry.axes)
        for name in task.class_names:
            moments = measurements.Moments.merge(block[name] for block in measured[image])
            for row in moments.rows(geometry, geometry.axes if are_joined else of_network.axes):
                cells = dict(zip(own_columns, row))
                yield name, [cells.get(column, "") for column in all_columns]

    def tracks(item: str) -> Iterator[tuple[str, list]]:
        image = results / item / "segmentation"
        video = store.open_image(image)
        parents = store.read_parents(image)
        for frame, ids in enumerate(store.sections(video)):
            for name, layer in task.layers(np.expand_dims(ids, -3)).items():
                for row in measurements.measure_tracks(layer, video.geometry.moved([frame, 0, 0]), parents):
                    yield name, row

    def rows() -> Iterator[list[Any]]:
        for image in images:
            origin = image.items[0].inputs["raw"].origin
            file = path_as_cell(display_path(origin.files[0])) if origin else ""
            for name, row in tracks(image.name) if of_tracks else objects(image.name):
                named = list(filter(None, (path_as_cell(image.name), name)))
                # napari takes the first four columns of tracks as they are.
                cells = row + named if of_tracks else named + row
                yield [*cells, file] if is_collection else cells

    columns = measurements.TRACK_COLUMNS + names if of_tracks else names + all_columns
    write_csv(path, [*columns, "file"] if is_collection else columns, rows())


def export(context: ImageContext) -> list[Path]:
    """Write one dataset's results in each format that was asked for, and return their paths."""
    results = context.folder.predictions(context.job.dataset)
    images = {image.name: _placement(image) for image in InputImage.group(context.items)}
    places = {}
    for kind in context.run.exports(context.dataset):
        draft = context.phases.folder / kind
        places[draft] = results.with_suffix(SUFFIXES[kind])
        write(results, images, draft, kind, slices=[item.name for item in context.items if item.place])
    context.deliver(places)
    return list(places.values())


def _placement(image: InputImage) -> Placement | None:
    """Return where an image's results lie in its NIfTI input, if it has one."""
    item = image.items[0]
    raw = item.inputs["raw"]
    if not raw.is_nifti or not raw.origin:
        return None
    layout = replace(raw.layout, fixed=())
    outer = Box.of(layout.shape[: len(image.outer.shape)]).relative_to(image.outer)
    inner = raw.box.relative_to(item.region)
    back = Resampling.by([1] * len(outer.shape) + [1 / ratio for ratio in raw.resampling.ratio])
    return Placement(raw.origin.files[0], layout, Box(outer.start + inner.start, outer.stop + inner.stop), back)
