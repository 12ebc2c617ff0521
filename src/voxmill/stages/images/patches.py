"""A run's prepared data and targets, as batches for training and validation."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from voxmill.models.footprint import Footprint
from voxmill.sampling.anchors import Anchors
from voxmill.sampling.batch import Batch
from voxmill.sampling.centring import centred
from voxmill.sampling.drawing import RandomPatches
from voxmill.sampling.patches import Example, Patches
from voxmill.stages.images.targets import Stored, open_targets
from voxmill.stages.images.work import ImageWork
from voxmill.volumes.blocks import CHUNK
from voxmill.volumes.box import round_up
from voxmill.volumes.cache import ChunkCache
from voxmill.volumes.volume import Volume

VALIDATION_PATCHES = 32


def open_patches(work: ImageWork, positions: range, readers: int = 1) -> RandomPatches:
    """Those samples of each batch, for a network whose output covers all of its input.

    `readers` is how many processes will draw them. They share data that fit in memory, but not a cache.
    """
    task, training, geometry = work.settings.task, work.settings.training, work.run.geometry
    assert training.patch
    (examples, stored), limit = _open(work, "train"), training.memory_mib * 2**20
    fits = sum(example.nbytes for example in examples) <= limit
    hold = Volume.in_memory if fits else ChunkCache(limit // readers, CHUNK[geometry.axes]).through
    examples = [_normalised(work, example, hold) for example in examples]

    counts, cells = np.sum([own.counts for own in stored], axis=0), [own.cells for own in stored]
    patches = Patches(examples, tuple(training.patch), (0,) * geometry.ndim, work.normalisation, task, counts)
    anchors = Anchors(cells, _density(work, examples, cells), task.members, training.favour_rare or 0)
    augmentation = training.augment.on(geometry, task.swappable(geometry))
    return RandomPatches(patches, anchors, augmentation, positions, training.seed, _one_blas_thread)


def validation_batches(work: ImageWork, patches: Patches, footprint: Footprint) -> list[Batch]:
    training, shape = work.settings.training, np.array(patches.shape)
    held_back = [_normalised(work, example, lambda volume: volume) for example in _open(work, "validation")[0]]
    if footprint.step:
        # Padding counts in the mean, so patches larger than the data would make the loss look lower than it is.
        largest = np.max([example.item.labels.shape for example in held_back], axis=0)
        shape += np.minimum(round_up((largest - shape).tolist(), footprint.step), 0)
    fixed = replace(patches, examples=held_back, shape=tuple(shape.tolist()))
    return fixed.tiling(training.samples_at_once, VALIDATION_PATCHES)


def _normalised(work: ImageWork, example: Example, hold: Callable[[Volume], Volume]) -> Example:
    """Return the example with its arrays held in memory or in a cache, in their stored types, and its raw scaled."""
    held, scaling = example.map(hold), work.normalisation.scaling
    return replace(held, raw=scaling.apply(example.raw, held.raw)) if scaling else held


def _density(work: ImageWork, examples: list[Example], cells: list[np.ndarray]) -> list[float]:
    """Without weights, each known voxel is as likely as any other."""
    datasets, known = work.run.datasets, Counter[str]()
    if not any(dataset.weight for dataset in datasets.values()):
        return [1.0] * len(examples)
    for example, counts in zip(examples, cells):
        known[example.dataset] += int(counts[0].sum())
    return [(datasets[example.dataset].weight or 1) / known[example.dataset] for example in examples]


def _open(work: ImageWork, split: str) -> tuple[list[Example], list[Stored]]:
    examples, stored = [], []
    keys = {
        name: work.run.targets_key(dataset) for name, dataset in work.run.datasets.items() if dataset.split == split
    }
    for dataset, planned in work.run.items(split):
        stored.append(open_targets(work.open_labels(planned), work.plan.paths.targets(keys[dataset]) / planned.name))
        # Only a patch that is much reduced reaches further than this, and then sees a mirror image.
        reach = [max(work.settings.training.patch or [0])] * planned.geometry.ndim
        seen = planned.region if work.means else planned.region.grow(reach) & planned.context
        raw, *further = (work.open(planned, role, seen) for role in ("raw", *planned.further))
        corner, arrays = planned.region.relative_to(seen).start, dict(zip(planned.further, further))
        examples.append(
            Example(dataset, centred(raw, work.means.get("raw")), stored[-1].item, corner, arrays, planned.name)
        )
    return examples, stored


def _one_blas_thread() -> AbstractContextManager:
    """A sample's products are small, and threads that then spin would take the cores from training."""
    return _thread_pools().limit(limits=1, user_api="blas")


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
