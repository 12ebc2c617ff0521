"""The results of an image run: predictions and segmentations, and their exports.

They are OME-Zarr images. Several jobs may write one image, a block each, as a `Draft`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from voxmill.errors import DamagedResult
from voxmill.images.context import ImageContext
from voxmill.images.plan import InputImage, PlannedDataset
from voxmill.io import store
from voxmill.io.completeness import check_complete, read_metadata
from voxmill.io.export import SUFFIXES, Exported, Placement, file_of, image_names, write_hdf5, write_segmentation
from voxmill.pipeline.blockwise import Phases
from voxmill.pipeline.delivery import Delivery
from voxmill.pipeline.folders import ResultsFolder
from voxmill.pipeline.jobs import SCALE_PHASE
from voxmill.tasks import ImageTask, Prediction, Segmentation
from voxmill.volumes.box import Box, Point
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.resampling import Resampling
from voxmill.volumes.tiling import Clips, blocks, coarser_scales
from voxmill.volumes.volume import Volume

FRAGMENTS = "fragments"
GRAPH = "graph"
# What is added to a channel's name in each layer of a video's overlapping clips.
LAYER_NAMES = ("", " (odd clips)")


@dataclass(frozen=True)
class Draft:
    """An image at `name` in the stage's draft. Its first block gives it its channels and type."""

    phases: Phases
    name: Path
    shape: Point
    geometry: Geometry
    zarr_format: int = 3
    step: float = 0
    """What its values are multiples of, if they are rounded."""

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
            store.create_image(path, shape, values.dtype, self.geometry, self.zarr_format, self.step)
            if describe:
                describe(path)

        self.require_groups()
        self.phases.require(self.path, create)
        store.open_image(self.path, "r+").write(box, values)

    def require_groups(self) -> None:
        """Create the groups around the image."""
        for group in reversed(self.name.parents):
            self.phases.require(self.phases.draft / group, lambda path: store.create_group(path, self.zarr_format))

    def open(self) -> Volume:
        """Open the image, once it is written."""
        return store.open_image(self.path)


class DraftInMemory:
    """An image that is written as a `Draft` is, but into an array."""

    def __init__(self, shape: Point, geometry: Geometry) -> None:
        self.shape = shape
        self.geometry = geometry
        self.blocks = blocks(shape, geometry.axes)
        self.values: np.ndarray | None = None

    def write(self, box: Box, values: np.ndarray, describe: object = None) -> None:
        """Write one block. The first must be written before any other is."""
        if self.values is None:
            self.values = np.empty(values.shape[: -len(self.shape)] + self.shape, values.dtype)
        self.values[box.index] = values

    def open(self) -> Volume:
        """Return the image, once it is written."""
        return Volume.of(self.values, self.geometry)


def fill_scales(phases: Phases, drafts: Sequence[Draft]) -> None:
    """Complete the images with their downsampled scales.

    Each scale is a phase of its own, since each of its blocks is made of several blocks of the scale before.
    """
    scales = [coarser_scales(draft.shape, draft.geometry) for draft in drafts]
    for level in range(1, max(map(len, scales), default=0) + 1):
        wanted = []
        for draft, draft_scales in zip(drafts, scales):
            if level <= len(draft_scales):
                boxes = blocks(draft_scales[level - 1].shape, draft.geometry.axes)
                wanted += [(draft.path, level, box) for box in boxes]
        phases.each(SCALE_PHASE.format(level), wanted, lambda block: store.fill_scale(*block))
    # No shard has work past the scales, also if that of its own phase was up to date.
    phases.skip("")
    check_drafts(drafts)


def check_drafts(drafts: Iterable[Draft]) -> None:
    """Raise `DamagedResult` if a block has been lost since it was written, which may have been days ago."""
    for draft in drafts:
        for group in draft.name.parents:
            if not read_metadata(draft.phases.draft / group):
                raise DamagedResult(draft.phases.draft / group)
        check_complete(draft.path)


def describe_prediction(path: Path, task: ImageTask, clips: Clips | None, network: Geometry) -> None:
    """Give a new prediction image its channels' names, the length of its clips, and empty coarser scales."""
    names = task.channel_names(network)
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


def stored_key(path: Path) -> str:
    """Return the key that an image was made with, or nothing if it has none or is absent."""
    return read_metadata(path).get("attributes", {}).get("voxmill", {}).get("key", "")


class EarlierResults(NamedTuple):
    """Results that an earlier job may have delivered, by their names."""

    delivery: Delivery
    paths: Mapping[str, Sequence[Path]]
    """The paths of each result. The first is an image that holds its key."""
    keys: Mapping[str, str]

    def up_to_date(self) -> set[str]:
        """Return the names of those that have their keys, and are as they were delivered."""
        is_intact = self.delivery.intact_units()
        names = [name for name, key in self.keys.items() if stored_key(self.paths[name][0]) == key]
        return {name for name in names if all(map(is_intact, self.paths[name]))}


def find_up_to_date(phases: Phases, *alternatives: EarlierResults) -> set[str]:
    """Return the names for which any of those results is up to date. All jobs of a stage get the same answer."""

    def search(_: object = None) -> set[str]:
        return {name for earlier in alternatives for name in earlier.up_to_date()}

    (names,) = phases.each("compare-keys", [None], search)
    if names and not phases.shard and not names <= search():
        raise DamagedResult(phases.folder)
    return names


def earlier_segmentations(
    output: ResultsFolder, dataset: PlannedDataset, keys: Mapping[str, str], with_fragments: bool
) -> EarlierResults:
    """Return what the stage `segment` delivers for each item of a dataset."""
    parts = ["segmentation", FRAGMENTS, GRAPH] if with_fragments else ["segmentation"]
    paths = {item.name: [output.result(dataset.name, item.name, part) for part in parts] for item in dataset.items}
    return EarlierResults(output.delivery("segment", dataset.name), paths, keys)


def export(context: ImageContext) -> list[Path]:
    """Write one dataset's results in each format that was asked for, and return their paths.

    HDF5 holds the predictions too, and the results of any slices. The other formats hold one segmentation, so a
    collection becomes a folder of files.
    """
    results = context.folder.predictions(context.job.dataset)
    images = InputImage.group(context.items)
    places = {}
    for kind in context.run.exports(context.dataset):
        draft = context.phases.folder / kind
        places[draft] = results.with_suffix(SUFFIXES[kind])
        if kind == "hdf5":
            names = image_names(
                [*(image.name for image in images), *(item.name for item in context.items if item.place)]
            )
            if not context.run.keeps(context.dataset, "prediction"):
                names = [name for name in names if Path(name).name != "prediction"]
            write_hdf5(draft, {name: results / name for name in names if (results / name).exists()})
            continue
        for image in images:
            path = results / image.name / "segmentation"
            classes = store.read_names(path).get("classes", ())
            segmentation = Exported(store.open_image(path), classes, store.read_parents(path), placement_of(image))
            write_segmentation(file_of(draft, image.name, "" if kind == "ctc" else SUFFIXES[kind]), kind, segmentation)
    context.deliver(places)
    return list(places.values())


def placement_of(image: InputImage) -> Placement:
    """Return where the results of an image's items lie in its file."""
    item = image.items[0]
    raw = item.inputs["raw"]
    layout = replace(raw.layout, fixed=())
    outer = Box.of(layout.shape[: len(image.outer.shape)]).relative_to(image.outer)
    inner = raw.box.relative_to(item.region)
    back = Resampling.by([1] * len(outer.shape) + [1 / ratio for ratio in raw.resampling.ratio])
    nifti = raw.origin.files[0] if raw.origin and raw.is_nifti else None
    return Placement(layout, Box(outer.start + inner.start, outer.stop + inner.stop), back, nifti)
