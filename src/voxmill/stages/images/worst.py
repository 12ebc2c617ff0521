"""The sections where a result is worst. A few of each block are looked at."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from voxmill.metrics.scorer import Layers
from voxmill.planning.images.plan import PlannedDataset
from voxmill.report.pictures import LARGEST_SIDE, Case, draw_cases, wrong_voxels
from voxmill.stages.images.results import open_segmentation
from voxmill.stages.images.work import ImageWork
from voxmill.volumes.box import Box

LOOKED_AT, SHOWN = 12, 3


class Section(NamedTuple):
    share: float
    """Of its voxels that are in an object on either side, those that are wrong."""
    item: str
    box: Box


def worst_sections(
    work: ImageWork, item: str, core: Box, seen: Box, truth: Layers, found: Layers, known: np.ndarray
) -> list[Section]:
    """In a block whose arrays cover `seen`."""
    sections = list(core.blocks([1, LARGEST_SIDE, LARGEST_SIDE][-len(core.shape) :]))
    rated = []
    for box in sections[:: math.ceil(len(sections) / LOOKED_AT)]:
        index = box.relative_to(seen).index
        true, own = ({name: layers[name][index] for name in truth} for layers in (truth, found))
        wrong = np.count_nonzero(wrong_voxels(work.settings.task, true, own, known[index], work.run.geometry))
        involved = np.count_nonzero(np.any([layer != 0 for layer in (*true.values(), *own.values())], 0) & known[index])
        rated += [Section(float(wrong / involved), item, box)] if wrong else []
    return _worst(rated)


def draw_worst(work: ImageWork, dataset: PlannedDataset, sections: list[Section]) -> list[Path]:
    items, picture, cases = {item.name: item for item in dataset.items}, work.folder.worst(dataset.name), []
    for share, name, box in _worst(sections):
        planned, found = items[name], open_segmentation(work.folder.result(dataset.name, name, "segmentation"))
        corner = zip(planned.geometry.axes, box.shift(planned.region.start).start, box.shape, planned.region.shape)
        place = [name[-20:], *(f"{axis} {start}" for axis, start, side, whole in corner if side < whole)]
        title = f"{', '.join(filter(None, place))}: {share:.1%} wrong".removeprefix(": ")
        cases.append(Case(title, box, work.open(planned, "raw"), found.volume, work.open_labels(planned)))
    picture.unlink(missing_ok=True)
    # One whole image is in the overlay already.
    if not cases or cases[0].box.size == sum(item.region.size for item in dataset.items):
        return []
    draw_cases(picture, work.settings.task, cases)
    return [picture]


def _worst(sections: list[Section]) -> list[Section]:
    return sorted(sections, key=lambda section: -section.share)[:SHOWN]
