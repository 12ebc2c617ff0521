"""Items and sources of patches in memory."""

from dataclasses import replace

import numpy as np

from voxmill.images.config import Augment
from voxmill.sampling.item import BY_VALUE, Item
from voxmill.sampling.normalisation import Normalisation
from voxmill.sampling.patches import Example, Patches
from voxmill.sampling.random_location import Anchors, RandomPatches, count_cells
from voxmill.tasks import Prediction, task_class
from voxmill.training.expansion import batch_on_host
from voxmill.volumes.box import Box
from voxmill.volumes.flip_transpose import FlipTranspose
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.volume import Volume


def make_task(kind, **settings):
    return task_class(kind)(kind=kind, **settings)


def decoded(task, values):
    """By a task with one candidate."""
    ndim = values.ndim - 1
    ((_, found),) = task.decode(Prediction(Volume.of(values, Geometry("zyx"[-ndim:], (1,) * ndim, (0,) * ndim))))
    return found.volume.read()


def with_targets(task, labels, mask, geometry, region=None, annotation=BY_VALUE):
    region = region or Box.of(labels.shape)
    item = Item.of(*(Volume.of(array, geometry).crop(region) for array in (labels, mask)), annotation=annotation)
    stored = task.targets(item, item.labels.box)
    return replace(item, targets={name: Volume.of(values, geometry) for name, values in stored.items()})


def counts_of(task, item):
    return task.count({name: volume.read() for name, volume in item.targets.items()})


def target_and_weight(task, item, box=None, turn=None):
    target, known = task.patch(item, box or item.labels.box, turn or FlipTranspose.identity(item.geometry.ndim))
    return expanded(task, target[None], known[None], counts_of(task, item), item.geometry)[:, 0]


def expanded(task, targets, known, counts, geometry):
    """The targets and the weights of a batch, as a loss gets them."""
    image = Volume.of(np.zeros((1,) * geometry.ndim), geometry)
    patches = Patches([Example("", image, Item.of(image), ())], (), (), None, task, counts)
    arrays = batch_on_host(
        patches.stack([({"target": one, "weight": other}, None) for one, other in zip(targets, known)])
    )
    return np.stack([arrays["target"], arrays["weight"]])


def source_of(task, item, raw, shape, margin=None, batch_size=3, favour_rare=0, **augment):
    """Intensities stay as they are, unless they are asked to change."""
    geometry, corner, raw = item.geometry, (0,) * len(shape), Volume.of(raw, item.geometry)
    examples, unchanged = [Example("cells", raw, item, corner, {"again": raw})], Normalisation(1, [0], [1])
    patches = Patches(examples, shape, margin or corner, unchanged, task, counts_of(task, item))
    anchors = Anchors([count_cells(item, item.labels.box, task.members)], [1], task.members, favour_rare)
    settings = Augment(**{"mirror": True, "swap": True} | augment)
    return RandomPatches(patches, anchors, settings.on(geometry, task.swappable(geometry)), range(batch_size), seed=3)
