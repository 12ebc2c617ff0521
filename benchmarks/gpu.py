"""Whether a GPU is kept busy: the loop and blockwise prediction, each against torch alone with its data on the device.

It needs only torch, numpy, scipy and numba, and no install:

OPENBLAS_NUM_THREADS=1 PYTHONPATH=src python benchmarks/gpu.py [training] [prediction] [compiled] [--device cpu]

`compiled` shows what torch.compile and CUDA graphs would gain in the bare loop. It takes minutes.
"""

import argparse
import itertools
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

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
from voxmill.training.copies import host_memory
from voxmill.training.dataloader import load_batches
from voxmill.training.devices import BLOCKS_IN_FLIGHT, prepare_for_training
from voxmill.training.distributed import ProcessGroup
from voxmill.training.expansion import batch_on_device
from voxmill.training.inference import BlockInference
from voxmill.training.objective import Objective
from voxmill.training.optimization import LRSchedule, OptimizerStep
from voxmill.training.precision import autocast
from voxmill.training.soap import Soap
from voxmill.training.trainer import SECONDS_AHEAD, Trainer
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.volume import Volume

GEOMETRY = Geometry("zyx", (1, 1, 1), (0, 0, 0))
SCALE = (1, 1, 1)
EDGES = [tuple(length * row) for length in (1, 4) for row in np.eye(3, dtype=int)]
BATCH = 2
# After this many steps, cuDNN has chosen its convolutions, and SOAP renews its bases only now and then.
WARMUP = 12
INTENSITY = Intensity(scale=0.4, shift=0.3, gamma=0.4, noise=0.2, blur=(1, 1, 1), hot_pixels=0.1, share=0.3)
WARPINGS = {
    "default augmentation": Warping(GEOMETRY, share=0.5, scale=0.25),
    "elastic warps": Warping(GEOMETRY, share=0.5, degrees=180, scale=0.25, spacing=32, jitter=4),
}
OPTIMIZERS = {"SOAP": Soap, "fused AdamW": partial(torch.optim.AdamW, fused=True)}
PRECISIONS = {"bf16": torch.bfloat16, "fp32": None}
TRAININGS = [
    ("bf16", "SOAP", "default augmentation"),
    ("bf16", "SOAP", "elastic warps"),
    ("bf16", "fused AdamW", "default augmentation"),
    ("fp32", "SOAP", "default augmentation"),
]


class Edges:
    """The affinities task without its settings, which need pydantic. Its patches are neither flipped nor transposed."""

    def context(self, geometry):
        return reach(EDGES)

    def members(self, item, box):
        return item.read_labels(box)[0][None] != 0

    def targets(self, item, box):
        around = box.grow(reach(EDGES))
        labels, mask = item.read_labels(around)
        both = {"affinities": affinities(labels, EDGES), "known": known_edges(mask, EDGES)}
        return {name: values[box.relative_to(around).index] for name, values in both.items()}

    def patch(self, item, box, flip_transpose):
        return item.targets["affinities"].read(box), item.targets["known"].read(box)

    def target_levels(self, geometry):
        return [1] * len(EDGES)

    def weights(self, target, known, counts, geometry):
        return balanced(target, known, counts, "dataset")


def generate(side):
    """Return raw and labels that are twice as long as a patch. They are mirror images of a smaller volume."""
    return [np.pad(array, (0, side), "symmetric") for array in tissue((side,) * 3, seed=0)]


def patches_of(raw, labels, side, warping):
    task = Edges()
    item = Item.of(Volume.of(labels, GEOMETRY))
    stored = task.targets(item, item.labels.box)
    item = replace(item, targets={name: Volume.of(values, GEOMETRY) for name, values in stored.items()})
    example = Example("", Volume.of(raw, GEOMETRY), item.map(Volume.in_memory).narrowed(), (0, 0, 0))
    patches = Patches([example], (side,) * 3, (0,) * 3, Normalisation.of(raw, 3), task, class_counts(*stored.values()))
    anchors = Anchors([count_cells(item, item.labels.box, task.members)], [1], task.members)
    return RandomPatches(patches, anchors, Augmentation(False, [], INTENSITY, warping), range(BATCH), seed=0)


def build_model(options):
    levels = Levels.of(GEOMETRY.spacing, isotropic_pooling(GEOMETRY.spacing, options.depth))
    return UNet(1, len(EDGES), options.width, levels).to(options.device)


def seconds_of(work, device):
    torch.get_device_module(device).synchronize()
    started = time.perf_counter()
    work()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - started


def bare_loop(model, optimizer, tensors, precision, steps):
    loss = AffinityLoss(len(EDGES))
    for _ in range(steps):
        optimizer.zero_grad()
        with autocast(tensors["raw"].device, precision):
            output = model(tensors["raw"])
        loss(output.float(), tensors["target"], tensors["weight"])["loss"].backward()
        optimizer.step()


def train(source, make_optimizer, precision, options):
    """Time the trainer with its workers, with one batch at hand, and without running ahead; and a bare loop."""
    device = options.device
    steps = options.steps
    model = build_model(options)
    optimizer = make_optimizer(model.parameters())
    loss = Binding("loss", AffinityLoss(len(EDGES)), {})
    objective = Objective(BoundModel(model, {}, [], None), loss, torch.sigmoid, SCALE, device, precision)
    scaler = torch.amp.GradScaler(device.type, enabled=False)
    trainer = Trainer(objective, OptimizerStep(optimizer, LRSchedule("constant"), scaler, None), ProcessGroup(), seed=0)

    def fit(batches):
        return seconds_of(lambda: trainer.fit(batches, trainer.iteration + steps, []), device)

    allocate = partial(host_memory, device=device)
    with closing(load_batches(source, range(WARMUP + 2 * steps + 1), options.cores - 1, allocate)) as batches:
        trainer.fit(batches, WARMUP, [])
        fed = fit(batches)
        with patch.dict(SECONDS_AHEAD, clear=True):
            in_step = fit(batches)
        batch = next(batches)
    at_hand = fit(itertools.repeat(batch))
    bare = seconds_of(partial(bare_loop, model, optimizer, batch_on_device(batch, device), precision, steps), device)
    return (
        f"{1000 * fed / steps:.0f} ms a step, {steps * batch.arrays['gt'].size / fed:.2g} voxels a second, "
        f"{bare / fed:.0%} of a bare loop's rate, {1 - at_hand / fed:.0%} waiting for data, "
        f"{in_step / fed - 1:.0%} gained by running ahead"
    )


def training(raw, labels, options):
    sources = {name: patches_of(raw, labels, options.side, warping) for name, warping in WARPINGS.items()}
    for precision, optimizer, augmentation in TRAININGS:
        figures = train(sources[augmentation], OPTIMIZERS[optimizer], PRECISIONS[precision], options)
        print(f"training, {precision}, {optimizer}, {augmentation}: {figures}", flush=True)


def compiled(raw, labels, options):
    batch = patches_of(raw, labels, options.side, None)[0]
    tensors = batch_on_device(batch, options.device)
    for name, mode in {"eager": None, "torch.compile": "default", "with CUDA graphs": "reduce-overhead"}.items():
        model = build_model(options)
        network = torch.compile(model, mode=mode) if mode else model
        loop = partial(bare_loop, network, Soap(model.parameters()), tensors, torch.bfloat16)
        warming_up = seconds_of(partial(loop, WARMUP), options.device)
        step = seconds_of(partial(loop, options.steps), options.device) / options.steps
        print(f"bare loop, bf16, {name}: {1000 * step:.0f} ms a step, after {warming_up:.0f} s to start", flush=True)


def predict(raw, precision, options):
    """Time the prediction of a volume, and bare passes of the same shapes. Blocks are written as plain files."""
    device = options.device
    model = build_model(options).eval()
    block = (options.side,) * 3
    volume = Volume.of(raw[None], GEOMETRY)
    receptive_field = ReceptiveField(block, (0, 0, 0), SCALE, model.step, model.context)
    network = BoundModel(model, {}, [], None)
    inference = BlockInference(network, torch.sigmoid, SCALE, [128], [40], device, precision, step=1 / 256)
    shapes = []

    def forward(box, kept):
        shapes.append(box.shape)
        return inference.predict({"raw": volume.read_with_context(box)}, kept.relative_to(box))

    def predict_block(box):
        for part, values in predict_blocks(forward, box, block, receptive_field):
            np.save(Path(folder, str(part.start)), values)

    @torch.no_grad()
    def bare_passes():
        for shape in shapes:
            with autocast(device, precision):
                model(inputs[shape])

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(BLOCKS_IN_FLIGHT) as pool:
        # cuDNN chooses its convolutions in each thread.
        list(pool.map(predict_block, volume.box.blocks(block)))
        shapes.clear()
        ours = seconds_of(lambda: list(pool.map(predict_block, volume.box.blocks(block))), device)
    inputs = {shape: torch.randn(1, 1, *shape, device=device) for shape in shapes}
    bare_passes()
    bare = seconds_of(bare_passes, device)
    halo = 1 - raw.size / sum(map(np.prod, shapes))
    return f"{raw.size / ours:.2g} voxels a second, {bare / ours:.0%} of bare passes' rate, {halo:.0%} halo"


def prediction(raw, labels, options):
    for name, precision in PRECISIONS.items():
        print(f"prediction, {name}: {predict(np.tile(raw, (2, 2, 1)), precision, options)}", flush=True)


def main():
    parts = {part.__name__: part for part in (training, prediction, compiled)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["training", "prediction"])
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    for option, default in {"cores": 8, "side": 96, "width": 32, "depth": 4, "steps": 50}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    options = parser.parse_args()
    if options.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU. `--device cpu` only shows that the script runs.")
    print(torch.cuda.get_device_name(options.device) if options.device.type == "cuda" else "CPU", vars(options))
    prepare_for_training()
    raw, labels = generate(options.side)
    for name in options.parts:
        parts[name](raw, labels, options)


if __name__ == "__main__":
    main()
