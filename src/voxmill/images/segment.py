"""Decoding of predictions of any size into segmentations.

A large prediction is decoded in blocks, whose fragments are then joined.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from voxmill.decoding.agglomeration import Ids, Links, Piece, merge_blocks
from voxmill.images.config import PredictionConfig
from voxmill.images.plan import InputImage, PlannedDataset
from voxmill.images.results import (
    Draft,
    Objects,
    describe_segmentation,
    fill_scales,
    measure,
    open_prediction,
    table_suffix,
    write_table,
)
from voxmill.images.stacking import Stack, write_segmentations
from voxmill.pipeline.blockwise import Phases
from voxmill.pipeline.context import read_versioned
from voxmill.pipeline.folders import ResultsFolder
from voxmill.tasks import ImageTask, Prediction, Segmentation
from voxmill.tasks._base import Joining
from voxmill.volumes.box import Box, Point
from voxmill.volumes.resampling import Resampling
from voxmill.volumes.tiling import BLOCK, count_blocks, decoded_block
from voxmill.volumes.volume import Volume


def segment_dataset(
    task: ImageTask, dataset: PlannedDataset, output: ResultsFolder, phases: Phases, settings: PredictionConfig
) -> dict[Path, Path]:
    """Decode a dataset's prediction in `output` with the decoder that was tuned there. This needs no weights.

    Returns:
        For each draft that was written, its place in `output`.
    """
    task = task.with_decoder(read_versioned(output.decoder_file)["chosen"])
    results = output.predictions(dataset.name)
    drafts = {}
    for item in dataset.items:
        draft = Draft(phases, Path(item.name, "segmentation"), item.region.shape, item.geometry, settings.zarr_format)
        drafts[output.result(dataset.name, item.name, "prediction")] = draft
    objects = segment_images(phases, task, drafts, settings.segment_block)
    measured = {item.name: blocks for item, blocks in zip(dataset.items, objects)}
    images = InputImage.group(dataset.items)
    stacks = [_stack_of(image, phases, settings.zarr_format) for image in images if image.is_sliced]
    measured |= write_segmentations(phases, task, stacks, settings.join_sections)
    written = [*drafts.values(), *(stack.draft for stack in stacks)]
    fill_scales(phases, written)
    places = {draft.path: results / draft.name for draft in written}
    if suffix := table_suffix(task, dataset.items[0].geometry):
        write_table(phases.folder / "table", task, phases.draft, images, measured, settings.join_sections is not None)
        places[phases.folder / "table"] = results.with_suffix(suffix)
    return places


def _stack_of(image: InputImage, phases: Phases, zarr_format: int) -> Stack:
    """Return the segmentation of a sliced input, which is made of the drafts of its slices."""
    first = image.items[0]
    shape = image.outer.shape + first.region.shape
    draft = Draft(phases, Path(image.name, "segmentation"), shape, image.geometry(first.geometry), zarr_format)
    parts = {image.position_of(item): phases.draft / item.name / "segmentation" for item in image.items}
    return Stack(image, draft, parts, Resampling.by([1] * first.geometry.ndim))


@dataclass(frozen=True, eq=False)
class _DecodedImage:
    """A prediction, and the draft of its segmentation."""

    prediction: Path
    draft: Draft
    block: Point
    """The shape of a block that is decoded at once."""

    @property
    def is_cut(self) -> bool:
        return self.block != self.draft.shape

    def touching(self, box: Box) -> Iterator[tuple[int, Box]]:
        """Yield the number and the box of each block that overlaps a box."""
        whole = Box.of(self.draft.shape)
        grid = [-(-side // length) for side, length in zip(self.draft.shape, self.block)]
        box &= whole
        spans = [
            range(start // length, -(-stop // length)) for start, stop, length in zip(box.start, box.stop, self.block)
        ]
        for place in itertools.product(*spans):
            corner = np.multiply(place, self.block).tolist()
            yield int(np.ravel_multi_index(place, grid)), Box.of(self.block).shift(corner) & whole

    def read(self, box: Box) -> Prediction:
        prediction = open_prediction(self.prediction)
        return prediction._replace(volume=prediction.volume.crop(box))


def segment_images(
    phases: Phases, task: ImageTask, drafts: dict[Path, Draft], wanted: Sequence[int] | None = None
) -> list[list[Objects]]:
    """Write the segmentation of each prediction into its draft, and return the objects in each of its blocks."""
    geometry = next(iter(drafts.values())).geometry
    at_once = 2**62 if task.finds_tracks(geometry) else task.decoded_at_once()
    images = [_DecodedImage(path, draft, decoded_block(draft.shape, at_once, wanted)) for path, draft in drafts.items()]
    joining = task.joining(geometry)
    cut = [image for image in images if image.is_cut]
    joined = _join(phases, task, joining, cut) if joining and cut else None
    phases.skip("fragments", "link", "merge")

    def paint(block: tuple[_DecodedImage, Box]) -> list[Objects]:
        image, box = block
        if joined and image.is_cut:
            segmentation = Segmentation(Volume.of(joined(image, box), geometry))
        else:
            _, segmentation = next(task.decode(image.read(box)))
        objects = []
        for part in box.blocks(BLOCK[geometry.axes]):
            values = segmentation.volume.read(part.relative_to(box))
            image.draft.write(part, values, lambda path: describe_segmentation(path, task, segmentation.parents))
            objects.append(measure(task, values, part, geometry))
        return objects

    blocks = []
    for image in images:
        boxes = image.draft.blocks if image.is_cut else [Box.of(image.draft.shape)]
        blocks += [(image, box) for box in boxes]
    painted = itertools.groupby(zip(blocks, phases.each("paint", blocks, paint)), key=lambda pair: pair[0][0])
    return [[objects for _, parts in of_image for objects in parts] for _, of_image in painted]


def _join(
    phases: Phases, task: ImageTask, joining: Joining, images: list[_DecodedImage]
) -> Callable[[_DecodedImage, Box], np.ndarray]:
    """Decode the images in blocks and join their fragments. Return a function that reads any box of the result."""
    blocks = [(image, *block) for image in images for block in image.touching(Box.of(image.draft.shape))]
    counts = {image: count_blocks(image.draft.shape, image.block) for image in images}
    firsts = dict(zip(images, itertools.accumulate(counts.values(), initial=0)))

    def decode(block: tuple[_DecodedImage, int, Box]) -> Piece:
        image, _, core = block
        seen = core.grow(joining.context) & Box.of(image.draft.shape)
        fragments = task.fragments(image.read(seen))
        return Piece.of(fragments.layers, core.relative_to(seen), fragments.affinities, joining.ceiling)

    pieces = phases.each("fragments", blocks, decode)

    def link(block: tuple[_DecodedImage, int, Box]) -> Links:
        image, number, core = block
        piece = pieces[firsts[image] + number]
        graphs = {number: piece.inner}
        for axis, offset in enumerate(np.diag(image.block).tolist()):
            if core.stop[axis] >= image.draft.shape[axis]:
                continue
            for other, _ in image.touching(core.shift(offset)):
                graphs[other] = piece.across(pieces[firsts[image] + other], axis)
        return Links(piece.sizes, piece.layers, graphs)

    links = phases.each("link", blocks, link)

    def merge(image: _DecodedImage) -> Ids:
        image_links = [links[firsts[image] + number] for number in range(counts[image])]
        return merge_blocks(image_links, joining.threshold, joining.min_sizes, joining.absorb)

    ids_of = lru_cache(1)(phases.each("merge", images, merge).__getitem__)
    places = dict(zip(images, itertools.count()))

    def read(image: _DecodedImage, box: Box) -> np.ndarray:
        layers = np.empty((len(joining.min_sizes), *box.shape), np.uint64)
        for number, core in image.touching(box):
            fragments = pieces[firsts[image] + number].ids[(core & box).relative_to(core).index]
            layers[(core & box).relative_to(box).index] = ids_of(places[image]).of(number, fragments)
        return task.joined(list(layers))

    return read
