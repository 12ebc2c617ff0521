"""Whether workers can feed a GPU: what one of them makes in a second of CPU time, and what a batch costs the trainer.

Batches are of 2×128³ voxels of generated tissue. It takes about three minutes.

OMP_NUM_THREADS=1 .venv/bin/python benchmarks/feeding.py
"""

import resource
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch
from torch.utils.data import DataLoader

from voxmill.images import auto_augment
from voxmill.images.config import Augment
from voxmill.images.phantom import tissue
from voxmill.sampling.item import Item
from voxmill.sampling.normalisation import ImageScaling, Normalisation, measure_ranges
from voxmill.sampling.patches import Example, Patches
from voxmill.sampling.random_location import Anchors, RandomPatches, count_cells
from voxmill.targets.labels import connected_pieces
from voxmill.tasks import task_class
from voxmill.training.dataloader import load_batches
from voxmill.training.devices import prepare_for_training
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.volume import Volume

GEOMETRY = Geometry("zyx", (1, 1, 1), (0, 0, 0))
PATCH = (128, 128, 128)
BATCH = 2
BATCHES_MADE = 20
BATCHES_SENT = 60
OFFSETS = [(length * row).tolist() for length in (1, 4) for row in np.eye(3, dtype=int)]
TASKS = {
    "six affinities": {"kind": "affinities", "offsets": OFFSETS},
    "three classes": {"kind": "one_hot", "classes": {"some": [1, 2, 3], "others": [4, 5, 6]}},
    "hot distances": {"kind": "hot_distance", "scale": 4},
    "affinities and descriptors": {"kind": "affinities", "offsets": OFFSETS, "lsds": {"sigma": 8}},
}
DEFAULT = auto_augment.OF_ANOTHER_MICROSCOPE | {
    "mirror": True,
    "swap": True,
    "blur": 1,
    "noise": auto_augment.USUAL_NOISE,
    "intensity_share": auto_augment.INTENSITY_SHARE,
}
AUGMENTATIONS = {
    "default": DEFAULT,
    "with rotations and elastic warps": DEFAULT | {"rotate": 180, "elastic": True},
    "without warps": DEFAULT | {"scale": 0},
}


def sources(settings, raw, labels):
    """Return the task's source of patches for each augmentation, with the data held as in training."""
    task = task_class(settings["kind"])(**settings)
    item = Item.of(Volume.of(labels, GEOMETRY))
    stored = task.targets(item, item.labels.box)
    item = replace(item, targets={name: Volume.of(values, GEOMETRY) for name, values in stored.items()})
    item = item.map(Volume.in_memory).narrowed()
    image = Volume.of(raw, GEOMETRY)
    scaling = ImageScaling.fit([measure_ranges(image)])
    example = Example("", scaling.apply(image, image), item, (0, 0, 0))
    patches = Patches([example], PATCH, (0, 0, 0), Normalisation(1, [0.5], [0.25]), task, task.count(stored))
    anchors = Anchors([count_cells(item, item.labels.box, task.members)], [1], task.members)
    swappable = task.swappable(GEOMETRY)
    return {
        name: RandomPatches(patches, anchors, Augment(**augment).on(GEOMETRY, swappable), range(BATCH), seed=0)
        for name, augment in AUGMENTATIONS.items()
    }


def workers_seconds():
    """Return the CPU time of all child processes that have ended."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def voxels_per_second(source):
    """Return the rate of one real worker, with its handing over of the batches."""
    # Compile the loops that warps need.
    for iteration in range(2):
        source[iteration]
    before = workers_seconds()
    with closing(load_batches(source, range(BATCHES_MADE + 1), workers=1)) as batches:
        for _ in batches:
            pass
    return BATCHES_MADE * BATCH * np.prod(PATCH) / (workers_seconds() - before)


def cost_of_receiving(batches):
    """Return the CPU milliseconds for each batch in all of the trainer's threads, and in the worker."""
    before = workers_seconds()
    for _ in range(BATCHES_SENT // 6):
        next(batches)
    started = time.process_time()
    count = sum(1 for _ in batches)
    trainer = (time.process_time() - started) / count
    return 1000 * trainer, 1000 * (workers_seconds() - before) / BATCHES_SENT


def through_torchs_loader(batch):
    """Yield the batch from torch's DataLoader, copied once, as its pinning would."""
    pinned = {name: torch.from_numpy(array.copy()) for name, array in batch.arrays.items()}
    for tensors in DataLoader([batch.arrays] * BATCHES_SENT, batch_size=None, num_workers=1):
        yield {name: pinned[name].copy_(tensor) for name, tensor in tensors.items()}


def main():
    prepare_for_training()
    raw, labels = (np.pad(array, (0, 96), "symmetric") for array in tissue((96, 96, 96), seed=0))
    labels = connected_pieces(labels)

    batch = sources(TASKS["six affinities"], raw, labels)["default"][0]
    print(f"A batch with six affinities is {sum(array.nbytes for array in batch.arrays.values()) / 1e6:.0f} MB.")
    loaders = {
        "voxmill's loader": load_batches([batch] * BATCHES_SENT, range(BATCHES_SENT), workers=1),
        "torch's DataLoader": through_torchs_loader(batch),
    }
    for name, batches in loaders.items():
        trainer, worker = cost_of_receiving(batches)
        print(f"Through {name}, it costs the trainer {trainer:.1f} ms and the worker {worker:.1f} ms.")

    print("\nMillions of voxels a second from one worker:\n")
    print("| task |", " | ".join(AUGMENTATIONS), "|")
    print("| --- " * (1 + len(AUGMENTATIONS)) + "|")
    for name, settings in TASKS.items():
        rates = [voxels_per_second(source) for source in sources(settings, raw, labels).values()]
        print(f"| {name} |", " | ".join(f"{rate / 1e6:.1f}" for rate in rates), "|", flush=True)


if __name__ == "__main__":
    main()
