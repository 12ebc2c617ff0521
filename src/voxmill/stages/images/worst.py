"""The sections where a result is worst. A few of each block are looked at."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from voxmill.metrics.scorer import Layers
from voxmill.planning.images.plan import PlannedDataset
from voxmill.report.pictures import LARGEST_SIDE, Case, draw_cases, wrong_voxels
from voxmill.stages.images.results import open_segmentation
from voxmill.stages.images.work import ImageContext
from voxmill.volumes.box import Box

LOOKED_AT, SHOWN = 12, 3


class RatedSection(NamedTuple):
    share: float
    """Of its voxels that are in an object on either side, those that are wrong."""
    item: str
    box: Box


def worst_sections(
    context: ImageContext, item: str, core: Box, seen: Box, truth: Layers, found: Layers, known: np.ndarray
) -> list[RatedSection]:
    """In a block whose arrays cover `seen`."""
    sections = list(core.blocks([1, LARGEST_SIDE, LARGEST_SIDE][-len(core.shape) :]))
    rated = []
    for box in sections[:: math.ceil(len(sections) / LOOKED_AT)]:
        index = box.relative_to(seen).index
        true, own = ({name: layers[name][index] for name in truth} for layers in (truth, found))
        wrong = np.count_nonzero(wrong_voxels(context.settings.task, true, own, known[index], context.run.geometry))
        involved = np.count_nonzero(np.any([layer != 0 for layer in (*true.values(), *own.values())], 0) & known[index])
        rated += [RatedSection(float(wrong / involved), item, box)] if wrong else []
    return _worst(rated)


def draw_worst(context: ImageContext, dataset: PlannedDataset, sections: list[RatedSection]) -> list[Path]:
    items, picture, cases = {item.name: item for item in dataset.items}, context.folder.worst(dataset.name), []
    for share, name, box in _worst(sections):
        planned, found = items[name], open_segmentation(context.folder.result(dataset.name, name, "segmentation"))
        corner = zip(planned.geometry.axes, box.shift(planned.region.start).start, box.shape, planned.region.shape)
        place = [name[-20:], *(f"{axis} {start}" for axis, start, side, whole in corner if side < whole)]
        title = f"{', '.join(filter(None, place))}: {share:.1%} wrong".removeprefix(": ")
        cases.append(Case(title, box, context.open(planned, "raw"), found.volume, context.open_labels(planned)))
    picture.unlink(missing_ok=True)
    # One whole image is in the overlay already.
    if not cases or cases[0].box.size == sum(item.region.size for item in dataset.items):
        return []
    draw_cases(picture, context.settings.task, cases)
    return [picture]


def _worst(sections: list[RatedSection]) -> list[RatedSection]:
    return sorted(sections, key=lambda section: -section.share)[:SHOWN]
