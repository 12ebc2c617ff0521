"""A run's prepared data and targets, as batches for training and validation."""

from dataclasses import replace
from functools import partial

import numpy as np

from voxmill.models.footprint import Footprint
from voxmill.sampling.augment import Augmentation
from voxmill.sampling.batch import Batch
from voxmill.sampling.normalisation import Normalisation
from voxmill.sampling.patches import Example, Patches, RandomPatches
from voxmill.stages.targets import open_targets
from voxmill.stages.work import Work
from voxmill.volumes.box import round_up

# A patch costs a thirtieth from memory of what it costs from Zarr.
BYTES_IN_MEMORY = 4 * 2**30
VALIDATION_PATCHES = 32


def open_patches(work: Work, positions: range) -> RandomPatches:
    """Those samples of each batch, for a network whose output covers all of its input."""
    task, training, geometry = work.settings.task, work.settings.training, work.run.geometry
    assert training.patch
    examples, counts = _open(work, "train")
    if sum(example.nbytes for example in examples) <= BYTES_IN_MEMORY:
        examples = [example.in_memory() for example in examples]

    normalisation = Normalisation(**work.configuration["normalisation"])
    weigh = partial(task.weights, counts=counts, geometry=geometry)
    patches = Patches(examples, tuple(training.patch), (0,) * geometry.ndim, normalisation, task.patch, weigh)
    augment = training.augment
    swappable = task.swappable(geometry) if augment.swap else []
    augmentation = Augmentation(augment.mirror, swappable, augment.intensity_scale, augment.intensity_shift)
    return RandomPatches(patches, augmentation, positions, training.seed)


def validation_batches(work: Work, patches: Patches, footprint: Footprint) -> list[Batch]:
    training, held_back, shape = work.settings.training, _open(work, "validation")[0], np.array(patches.shape)
    if footprint.step:
        # Padding counts in the mean, so patches larger than the data would make the loss look lower than it is.
        largest = np.max([example.item.labels.shape for example in held_back], axis=0)
        shape += np.minimum(round_up((largest - shape).tolist(), footprint.step), 0)
    fixed = replace(patches, examples=held_back, shape=tuple(shape.tolist()))
    return fixed.tiling(training.samples_at_once, VALIDATION_PATCHES)


def _open(work: Work, split: str) -> tuple[list[Example], np.ndarray]:
    examples, counts = [], []
    keys = {
        name: work.run.targets_key(dataset) for name, dataset in work.run.datasets.items() if dataset.split == split
    }
    for dataset, planned in work.run.items(split):
        stored = work.plan.paths.targets(keys[dataset]) / planned.name
        item, part = open_targets(work.open_labels(planned), stored)
        # No patch reaches further than this.
        seen = planned.region.grow([max(work.settings.training.patch or [0])] * item.geometry.ndim) & planned.context
        raw, *further = (work.open(planned, role, seen) for role in ("raw", *planned.further))
        corner = planned.region.relative_to(seen).start
        examples.append(Example(dataset, raw, item, corner, dict(zip(planned.further, further)), planned.name))
        counts.append(part)
    return examples, np.sum(counts, axis=0)
