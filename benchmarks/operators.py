"""How many operators a training step launches on a GPU, in the network and loss and outside them.

They are counted on the simulated device of the tests, so this needs no GPU. It needs only torch, numpy, scipy and
numba, and no install:

PYTHONPATH=src python benchmarks/operators.py
"""

import itertools
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import torch

from voxmill.losses import AffinityLoss
from voxmill.models.binding import Binding, BoundModel
from voxmill.models.levels import Levels, isotropic_pooling
from voxmill.models.resnet import ResNet
from voxmill.models.unet import UNet
from voxmill.sampling.batch import Batch
from voxmill.training.distributed import ProcessGroup
from voxmill.training.objective import Objective
from voxmill.training.optimization import LRSchedule, OptimizerStep
from voxmill.training.soap import Soap
from voxmill.training.trainer import Trainer

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from simulated_cuda import simulated_cuda

OUTPUTS = 6
# SOAP renews its bases once in this many steps, after a start in which it does so in every step.
PERIOD = 10


def unet(width, depth):
    return UNet(1, OUTPUTS, width, Levels.of((1, 1, 1), isotropic_pooling((1, 1, 1), depth)))


def count(model, patch):
    """Return the mean operators of a step, over one of SOAP's periods, with the gradient clipped."""
    raw = np.random.default_rng(0).standard_normal((2, 1, *patch), np.float32)
    target = np.repeat(raw > 0, OUTPUTS, axis=1).astype(np.float32)
    batches = itertools.repeat(Batch({"raw": raw, "target": target, "weight": np.ones_like(target)}, [None] * 2))
    with simulated_cuda() as gpu:
        device = torch.device("cuda")
        network = BoundModel(model.to(device), {}, [], None)
        loss = Binding("loss", AffinityLoss(OUTPUTS), {})
        objective = Objective(network, loss, torch.sigmoid, (1,) * len(patch), device)
        optimizer = Soap(model.parameters(), every=PERIOD)
        scaler = torch.amp.GradScaler("cuda", enabled=False)
        trainer = Trainer(objective, OptimizerStep(optimizer, LRSchedule("constant"), scaler, 1), ProcessGroup(), 0)
        trainer.fit(batches, PERIOD, [])

        gpu.reset_counts()
        trainer.fit(batches, 2 * PERIOD, [])
        whole = Counter(gpu.operators)

        tensors = {name: torch.from_numpy(array).to(device) for name, array in next(batches).arrays.items()}
        model.zero_grad()
        gpu.reset_counts()
        loss.function(model(tensors["raw"]), tensors["target"], tensors["weight"])["loss"].backward()
        bare = gpu.operators.total()
    outside = whole.total() / PERIOD - bare
    return {"network and loss": bare, "outside them": outside, "of which SOAP": whole["soap.py"] / PERIOD}


if __name__ == "__main__":
    networks = {
        "the default 3D U-Net": (unet(8, 3), (8, 8, 8)),
        "a 3D U-Net of width 32 and depth 5": (unet(32, 5), (16, 16, 16)),
        "resnet18 in 2D": (ResNet("resnet18", 1, OUTPUTS, ndim=2, width=8, depth=4), (32, 32)),
    }
    for name, (model, patch) in networks.items():
        print(f"{name}:", ", ".join(f"{part} {number:.0f}" for part, number in count(model, patch).items()), flush=True)
