"""The mask of a dataset with `annotated: objects`, made of its prepared labels and raw."""

import itertools
import math
from pathlib import Path

import numpy as np

from voxmill.planning.images.plan import PlannedItem
from voxmill.sampling.normalisation import with_channels
from voxmill.stages.images.work import ImageContext
from voxmill.stages.images.writing import Draft, check_drafts
from voxmill.targets.background import CONTEXT, Samples, find_contrast, known_voxels, sample_intensities
from voxmill.volumes.box import Box


def write_object_masks(context: ImageContext) -> None:
    spacing, phases = context.run.geometry.spacing, context.phases
    masks = {item.name: item.inputs["evident"] for item in context.items}
    drafts = {name: Draft(phases, Path(name), mask.box.shape, mask.geometry) for name, mask in masks.items()}
    blocks = [(item, box) for item in context.items for box in drafts[item.name].blocks]

    def read(item: PlannedItem, box: Box) -> tuple[np.ndarray, np.ndarray, tuple]:
        """Return raw and the annotated voxels around a block, and the index of the block in them."""
        assert item.labels
        extent = item.labels.box
        around = box.grow([math.floor(CONTEXT * min(spacing) / size) for size in spacing]) & Box.of(extent.shape)
        raw, labels = (context.open(item, role, extent).read(around) for role in ("raw", item.labels.role))
        return with_channels(raw, len(spacing)), labels != 0, box.relative_to(around).index

    def sample(block: tuple[PlannedItem, Box]) -> Samples:
        raw, inside, core = read(*block)
        return sample_intensities(raw, inside, spacing, core)

    sampled = itertools.groupby(zip(blocks, phases.each("sample", blocks, sample)), key=lambda pair: pair[0][0].name)
    contrasts = {name: find_contrast([samples for _, samples in own]) for name, own in sampled}

    def write(block: tuple[PlannedItem, Box]) -> None:
        (item, box), (raw, inside, core) = block, read(*block)
        drafts[item.name].write(box, known_voxels(raw, inside, spacing, contrasts[item.name])[core])

    phases.each("copy", blocks, write)
    check_drafts(drafts.values())
