"""Whether a GPU is kept busy: the loop and blockwise prediction, each against torch alone with its data on the device.

It needs only torch, numpy, scipy and numba, and no install:

OPENBLAS_NUM_THREADS=1 PYTHONPATH=src python benchmarks/gpu.py [--cores 8] [--side 96] [--width 32] [--device cpu]
"""

import argparse
import itertools
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from voxmill.images.phantom import tissue
from voxmill.losses import AffinityLoss
from voxmill.models.binding import Binding, BoundModel
from voxmill.models.levels import Levels, isotropic_pooling
from voxmill.models.receptive_field import ReceptiveField, predict_blocks
from voxmill.models.unet import UNet
from voxmill.sampling.augment import Augmentation, Intensity, Warping
from voxmill.sampling.item import Item
from voxmill.sampling.normalisation import Normalisation
from voxmill.sampling.patches import Example, Patches
from voxmill.sampling.random_location import Anchors, RandomPatches, count_cells
from voxmill.targets.affinity_graph import affinities, known_edges, reach
from voxmill.targets.weights import balanced, class_counts
from voxmill.training.copies import AsyncHostCopy, to_device
from voxmill.training.dataloader import load_batches
from voxmill.training.devices import BLOCKS_IN_FLIGHT
from voxmill.training.distributed import ProcessGroup
from voxmill.training.objective import Objective
from voxmill.training.optimization import LRSchedule, OptimizerStep
from voxmill.training.precision import autocast
from voxmill.training.soap import Soap
from voxmill.training.trainer import Trainer
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.volume import Volume

GEOMETRY = Geometry("zyx", (1, 1, 1), (0, 0, 0))
EDGES = [tuple(length * row) for length in (1, 4) for row in np.eye(3, dtype=int)]
WARMUP, BATCH = 12, 2


class Edges:
    """The affinities task without its settings, which need pydantic. Patches are not turned, but may be warped."""

    def context(self, geometry):
        return reach(EDGES)

    def members(self, item, box):
        return item.read_labels(box)[0][None] != 0

    def targets(self, item, box):
        labels, mask = item.read_labels(around := box.grow(reach(EDGES)))
        both = {"affinities": affinities(labels, EDGES, labels != 0), "known": known_edges(mask, EDGES)}
        return {name: values[box.relative_to(around).index] for name, values in both.items()}

    def patch(self, item, box, turn):
        return item.targets["affinities"].read(box).astype(np.float32), item.targets["known"].read(box)

    def weights(self, target, known, counts, geometry):
        return balanced(target, known, counts, "dataset")


def sources(raw, labels, side):
    task, item = Edges(), Item.of(Volume.of(labels, GEOMETRY))
    stored = task.targets(item, item.labels.box)
    item = replace(item, targets={name: Volume.of(values, GEOMETRY) for name, values in stored.items()})
    example = Example("", Volume.of(raw, GEOMETRY), item, (0, 0, 0)).map(Volume.in_memory)
    patches = Patches([example], (side,) * 3, (0,) * 3, Normalisation.of(raw, 3), task, class_counts(*stored.values()))
    anchors = Anchors([count_cells(item, item.labels.box, task.members)], [1], task.members)
    for name, warping in {"stored targets": None, "half warped": Warping(GEOMETRY, 0.5, 180, 0.2, 32, 4)}.items():
        yield (
            name,
            RandomPatches(patches, anchors, Augmentation(False, [], Intensity(0.2, 0.2), warping), range(BATCH), 0),
        )


def timed(work, device):
    torch.get_device_module(device).synchronize()
    started = time.perf_counter()
    work()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - started


def training(model, source, kind, precision, options):
    torch.backends.cudnn.benchmark = True
    device, steps, loss = options.device, options.steps, AffinityLoss(len(EDGES))
    optimizer = Soap(model.parameters()) if kind == "SOAP" else torch.optim.AdamW(model.parameters(), fused=True)
    network = BoundModel(model.train(), {}, [], None)
    objective = Objective(network, Binding("loss", loss, {}), torch.sigmoid, (1, 1, 1), device, precision)
    optimizer_step = OptimizerStep(
        optimizer, LRSchedule("constant"), torch.amp.GradScaler(device.type, enabled=False), None
    )
    trainer, batch = Trainer(objective, optimizer_step, ProcessGroup(), seed=0), source[1]
    tensors = to_device(batch.arrays, device)

    def bare():
        for _ in range(steps):
            optimizer.zero_grad()
            with autocast(device, precision):
                output = model(tensors["raw"])
            loss(output.float(), tensors["target"], tensors["weight"])["loss"].backward()
            optimizer.step()

    with closing(load_batches(source, range(WARMUP + steps), options.cores - 1)) as batches:
        trainer.fit(batches, WARMUP, [])
        fed = timed(lambda: trainer.fit(batches, WARMUP + steps, []), device)
    held = timed(lambda: trainer.fit(itertools.repeat(batch), WARMUP + 2 * steps, []), device)
    rate = timed(bare, device) / fed
    return (
        f"{1000 * fed / steps:.0f} ms a step, {rate:.0%} of a bare loop's rate, {1 - held / fed:.0%} waiting for data"
    )


@torch.inference_mode()
def prediction(model, raw, precision, options):
    """Blocks are written as plain files, since Zarr is not at hand."""
    torch.backends.cudnn.benchmark = False
    device, block, turn, seen = options.device, (options.side,) * 3, threading.Lock(), []
    volume, normalisation = Volume.of(raw, GEOMETRY), Normalisation.of(raw, 3)
    receptive_field = ReceptiveField(block, (0, 0, 0), (1, 1, 1), model.eval().step, model.context)

    def network(tensor):
        with torch.inference_mode(), autocast(device, precision):
            return model(tensor)[0].float().sigmoid()

    def forward(box):
        values = normalisation.apply(volume.read_with_context(box), 3)[None]
        with turn:
            torch.get_device_module(device).set_device(device.index or 0)
            seen.append(tensor := to_device({"raw": values}, device)["raw"])
            return AsyncHostCopy(network(tensor)).wait().numpy()

    def predict(box):
        for part, values in predict_blocks(forward, box, block, receptive_field):
            np.save(Path(folder, str(part.start)), values)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(BLOCKS_IN_FLIGHT) as pool:
        list(pool.map(predict, volume.box.blocks(block)))
        network(seen.pop())
        seen.clear()
        ours = timed(lambda: list(pool.map(predict, volume.box.blocks(block))), device)
    bare = timed(lambda: [network(tensor).shape for tensor in seen], device)
    halo = 1 - raw.size / sum(tensor.numel() for tensor in seen)
    return f"{raw.size / ours:,.0f} voxels a second, {bare / ours:.0%} of bare passes' rate, {halo:.0%} halo"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda")
    for option, default in {"cores": 8, "side": 96, "width": 32, "depth": 4, "steps": 100}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    options = parser.parse_args()
    if options.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU. `--device cpu` only shows that the script runs.")
    print(torch.cuda.get_device_name(options.device) if options.device.type == "cuda" else "CPU", vars(options))
    raw, labels = tissue((2 * options.side,) * 3, seed=0)
    levels = Levels.of(GEOMETRY.spacing, isotropic_pooling(GEOMETRY.spacing, options.depth))
    model = UNet(1, len(EDGES), options.width, levels).to(options.device)
    for label, precision in {"fp32": None, "bf16": torch.bfloat16}.items():
        for (name, source), kind in itertools.product(sources(raw, labels, options.side), ("SOAP", "AdamW")):
            print(f"training, {label}, {kind}, {name}: {training(model, source, kind, precision, options)}", flush=True)
        print(f"prediction, {label}: {prediction(model, np.tile(raw, (2, 2, 1)), precision, options)}", flush=True)
