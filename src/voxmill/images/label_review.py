"""The stage `review`: finding labels that are probably wrong, from results of networks that never saw them.

Outlines always differ by a voxel or two. So disagreements are ranked by how thick they are, and thin ones are left out.
"""

import heapq
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from voxmill.files import path_as_cell, write_csv
from voxmill.images.comparison import draw_cases
from voxmill.images.context import PreparedImages
from voxmill.images.findings import is_dense
from voxmill.images.plan import PlannedDataset, PlannedItem
from voxmill.images.results import open_segmentation
from voxmill.images.score import read_case
from voxmill.images.tune import comparable
from voxmill.metrics.instances import KINDS, mistakes
from voxmill.pipeline.folders import ResultsFolder
from voxmill.tasks import ImageTask
from voxmill.volumes.box import Box, Point
from voxmill.volumes.tiling import scored_block

# What each kind of the result's mistakes says of the labels, if the result is right.
SUSPICIONS = {
    "split": "one label on several objects",
    "merged": "several labels on one object",
    "missed": "labelled, but not found",
    "false": "found, but not labelled",
}
# A disagreement counts if it reaches deeper than this many of the finest voxels.
LEAST_DEPTH = 2
MOST_ROWS = 1000
DRAWN = 6
# A picture shows this many voxels around a place, or three times its depth if that is more.
SURROUNDINGS = 48


class Suspect(NamedTuple):
    """A connected piece in which labels and result disagree in one way."""

    depth: float
    """The distance from its innermost voxel to the nearest one outside it, in the finest voxels."""
    voxels: int
    place: Point
    """That innermost voxel, within the item's region."""
    class_name: str
    suspicion: str
    dataset: PlannedDataset
    item: PlannedItem


def review_labels(task: ImageTask, prepared: PreparedImages, output: ResultsFolder) -> list[Path]:
    """Write the table of the deepest disagreements in all folds, and draw the first. Return those files."""
    everywhere = (
        suspect
        for dataset in prepared.of_splits("validation")
        if dataset.fold
        for item in dataset.items
        for box in Box.of(item.region.shape).blocks(scored_block(item.region.shape, prepared.geometry.axes))
        for suspect in _suspects(task, prepared, output, dataset, item, box)
    )
    suspects = heapq.nlargest(MOST_ROWS, everywhere, key=lambda suspect: (suspect.depth, suspect.voxels))
    header = ["dataset", "image", "class", "suspicion", *prepared.geometry.axes, "depth", "voxels", "fold"]
    write_csv(output.review_file, header, map(_row, suspects))
    output.review_picture.unlink(missing_ok=True)
    if not suspects:
        return [output.review_file]
    cases = []
    for suspect in suspects[:DRAWN]:
        case = read_case(task, prepared, output, suspect.dataset, suspect.item, _surroundings(suspect))
        place = (f"{axis}={index}" for axis, index in zip(prepared.geometry.axes, _place_in_file(suspect)))
        name = ", ".join([suspect.item.name or suspect.dataset.section, *place])
        cases.append(case._replace(name=name, mistakes=f"{suspect.class_name} {suspect.suspicion}".strip()))
    draw_cases(output.review_picture, task, prepared.geometry, cases)
    return [output.review_file, output.review_picture]


def _suspects(
    task: ImageTask,
    prepared: PreparedImages,
    output: ResultsFolder,
    dataset: PlannedDataset,
    planned: PlannedItem,
    box: Box,
) -> Iterator[Suspect]:
    """Yield the disagreements in one block of an item."""
    item = prepared.open_labels(planned)
    known = item.mask.read(box)
    segmentation = open_segmentation(output.result(dataset.name, planned.name, "segmentation"))
    layers = task.layers(segmentation.volume.read(box))
    truth, predicted = comparable(task, planned, box, task.truth(item, box), layers, known)
    spacing = np.divide(prepared.geometry.spacing, min(prepared.geometry.spacing))
    for class_name, layer in truth.items():
        kinds = mistakes(layer * known, predicted[class_name] * known, is_dense(task, prepared.geometry))
        for number, kind in enumerate(KINDS, start=1):
            for depth, voxels, place in deep_pieces(kinds == number, spacing):
                in_item = tuple(np.add(place, box.start).tolist())
                yield Suspect(depth, voxels, in_item, class_name, SUSPICIONS[kind], dataset, planned)


def deep_pieces(mask: np.ndarray, spacing: np.ndarray) -> Iterator[tuple[float, int, Point]]:
    """Yield the depth, the size and the innermost voxel of each connected piece that is deeper than `LEAST_DEPTH`.

    >>> mask = np.zeros((12, 12), bool)
    >>> mask[1:6, 2:7] = mask[8:10] = True
    >>> list(deep_pieces(mask, np.ones(2)))
    [(3.0, 25, (3, 4))]
    """
    pieces, _ = ndimage.label(mask)
    for number, index in enumerate(ndimage.find_objects(pieces), start=1):
        piece = pieces[index] == number
        if (np.ceil(np.divide(piece.shape, 2)) * spacing).min() <= LEAST_DEPTH:
            continue
        depths = ndimage.distance_transform_edt(np.pad(piece, 1), spacing)
        if depths.max() > LEAST_DEPTH:
            innermost = np.unravel_index(depths.argmax(), depths.shape)
            place = tuple(int(side.start + within - 1) for side, within in zip(index, innermost))
            yield float(depths.max()), int(piece.sum()), place


def _place_in_file(suspect: Suspect) -> list[int]:
    """Return a suspect's innermost voxel in the file of raw, which may have been resampled."""
    resampling = suspect.item.inputs["raw"].resampling
    centre = np.add(suspect.place, suspect.item.region.start) + 0.5
    return np.floor(centre * resampling.ratio + resampling.shift).astype(int).tolist()


def _row(suspect: Suspect) -> list:
    names = [suspect.dataset.section, path_as_cell(suspect.item.name), suspect.class_name, suspect.suspicion]
    return [*names, *_place_in_file(suspect), round(suspect.depth, 1), suspect.voxels, suspect.dataset.fold]


def _surroundings(suspect: Suspect) -> Box:
    """Return a box around a suspect that is one section thick."""
    reach = max(SURROUNDINGS, round(3 * suspect.depth))
    voxel = Box.of([1] * len(suspect.place)).shift(suspect.place)
    return voxel.grow([0, reach, reach][-len(suspect.place) :]) & Box.of(suspect.item.region.shape)
