"""A run's prepared data and targets, as batches for training and validation."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from voxmill.models.footprint import ReceptiveField
from voxmill.sampling.anchors import Anchors
from voxmill.sampling.batch import Batch
from voxmill.sampling.centring import centred
from voxmill.sampling.drawing import RandomPatches
from voxmill.sampling.patches import Example, Patches
from voxmill.stages.images.targets import StoredTargets, open_targets
from voxmill.stages.images.work import ImageContext
from voxmill.volumes.blocks import CHUNK
from voxmill.volumes.box import round_up
from voxmill.volumes.cache import ChunkCache
from voxmill.volumes.volume import Volume

VALIDATION_PATCHES = 32


def open_patches(context: ImageContext, positions: range, readers: int = 1) -> RandomPatches:
    """Those samples of each batch, for a network whose output covers all of its input.

    `readers` is how many processes will draw them. They share data that fit in memory, but not a cache.
    """
    task, training, geometry = context.settings.task, context.settings.training, context.run.geometry
    assert training.patch
    (examples, stored), limit = _open(context, "train"), training.memory_mib * 2**20
    fits = sum(example.nbytes for example in examples) <= limit
    hold = Volume.in_memory if fits else ChunkCache(limit // readers, CHUNK[geometry.axes]).through
    examples = [_normalised(context, example, hold) for example in examples]

    counts, cells = np.sum([own.counts for own in stored], axis=0), [own.cells for own in stored]
    patches = Patches(examples, tuple(training.patch), (0,) * geometry.ndim, context.normalisation, task, counts)
    anchors = Anchors(cells, _density(context, examples, cells), task.members, training.favour_rare or 0)
    augmentation = training.augment.on(geometry, task.swappable(geometry))
    return RandomPatches(patches, anchors, augmentation, positions, training.seed, _one_blas_thread)


def validation_batches(context: ImageContext, patches: Patches, receptive_field: ReceptiveField) -> list[Batch]:
    training, shape = context.settings.training, np.array(patches.shape)
    held_back = [_normalised(context, example, lambda volume: volume) for example in _open(context, "validation")[0]]
    if receptive_field.step:
        # Padding counts in the mean, so patches larger than the data would make the loss look lower than it is.
        largest = np.max([example.item.labels.shape for example in held_back], axis=0)
        shape += np.minimum(round_up((largest - shape).tolist(), receptive_field.step), 0)
    fixed = replace(patches, examples=held_back, shape=tuple(shape.tolist()))
    return fixed.tiling(training.samples_at_once, VALIDATION_PATCHES)


def _normalised(context: ImageContext, example: Example, hold: Callable[[Volume], Volume]) -> Example:
    """Return the example with its arrays held in memory or in a cache, in their stored types, and its raw scaled."""
    held, scaling = example.map(hold), context.normalisation.scaling
    return replace(held, raw=scaling.apply(example.raw, held.raw)) if scaling else held


def _density(context: ImageContext, examples: list[Example], cells: list[np.ndarray]) -> list[float]:
    """Without weights, each known voxel is as likely as any other."""
    datasets, known = context.run.datasets, Counter[str]()
    if not any(dataset.weight for dataset in datasets.values()):
        return [1.0] * len(examples)
    for example, counts in zip(examples, cells):
        known[example.dataset] += int(counts[0].sum())
    return [(datasets[example.dataset].weight or 1) / known[example.dataset] for example in examples]


def _open(context: ImageContext, split: str) -> tuple[list[Example], list[StoredTargets]]:
    examples, stored = [], []
    keys = {
        name: context.run.targets_key(dataset)
        for name, dataset in context.run.datasets.items()
        if dataset.split == split
    }
    for dataset, planned in context.run.items(split):
        stored.append(
            open_targets(context.open_labels(planned), context.plan.paths.targets(keys[dataset]) / planned.name)
        )
        # Only a patch that is much reduced reaches further than this, and then sees a mirror image.
        reach = [max(context.settings.training.patch or [0])] * planned.geometry.ndim
        seen = planned.region if context.means else planned.region.grow(reach) & planned.context
        raw, *further = (context.open(planned, role, seen) for role in ("raw", *planned.further))
        corner, arrays = planned.region.relative_to(seen).start, dict(zip(planned.further, further))
        examples.append(
            Example(dataset, centred(raw, context.means.get("raw")), stored[-1].item, corner, arrays, planned.name)
        )
    return examples, stored


def _one_blas_thread() -> AbstractContextManager:
    """A sample's products are small, and threads that then spin would take the cores from training."""
    return _thread_pools().limit(limits=1, user_api="blas")


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
