"""CPU time of the embedding loss and of the clustering, beside plain loops, on one thread. It takes some minutes.

.venv/bin/python benchmarks/embedding.py [loss] [clustering]
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from voxmill.decoding.clusters import Foreground
from voxmill.decoding.embeddings import EmbeddingSpace
from voxmill.losses import SpatialEmbeddingLoss
from voxmill.losses.embedding import OffsetLoss
from voxmill.models.levels import Levels
from voxmill.models.unet import UNet

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from references import clusters_by_loop, embedding_loss_by_loop

RADIUS, STEPS, ITERATIONS = 7, (1 / 8, 1 / 20, 1 / 20), 600


def clip(rng, count, shape):
    """Discs that drift, and may touch: raw, and ids."""
    t, y, x = np.indices(shape)
    starts, drifts = rng.uniform(RADIUS, shape[-1] - RADIUS, (count, 2)), rng.normal(0, 0.5, (count, 2))
    distances = np.array([np.hypot(y - sy - dy * t, x - sx - dx * t) for (sy, sx), (dy, dx) in zip(starts, drifts)])
    ids = (distances.argmin(axis=0) + 1) * (distances.min(axis=0) < RADIUS)
    raw = (ids > 0) * (2 - distances.min(axis=0) / RADIUS) + rng.normal(0, 0.3, shape)
    return torch.from_numpy(raw).float()[None, None], torch.from_numpy(ids)[None]


def train(model, rng):
    loss, optimizer = OffsetLoss(SpatialEmbeddingLoss(3), STEPS, 1, 1), torch.optim.AdamW(model.parameters(), 0.01)
    for _ in range(ITERATIONS):
        raw, ids = clip(rng, 8, (8, 64, 64))
        optimizer.zero_grad()
        loss(model(raw), ids, (ids[:, None] > 0).float(), torch.ones_like(raw))["loss"].backward()
        optimizer.step()
    return model.eval()


@torch.no_grad()
def embedded(model, raw):
    output = model(raw).contiguous()
    output[:, :3] += torch.from_numpy(np.indices(raw.shape[2:]) * np.reshape(STEPS, (3, 1, 1, 1)))
    return torch.cat([output[:, :6], output[:, 6:7].sigmoid()], dim=1)


def race(*functions, rounds=5):
    """The least seconds of each, taking turns, and what each returned."""
    seconds, results = np.zeros((rounds, len(functions))), {}
    for turn, column in np.ndindex(seconds.shape):
        started = time.process_time()
        results[column] = functions[column]()
        seconds[turn, column] = time.process_time() - started
    return seconds.min(axis=0), list(results.values())


def compare_losses(name, output, ids):
    masks = [ids[0] == ids.unique()[1:, None, None, None]]

    def run(loss):
        leaf = output.clone().requires_grad_()
        terms = loss(leaf)
        terms["loss"].backward()
        return terms, leaf.grad

    (ours, theirs), ((terms, gradient), (expected, reference)) = race(
        lambda: run(lambda leaf: SpatialEmbeddingLoss(3)(leaf, ids)),
        lambda: run(lambda leaf: embedding_loss_by_loop(leaf, masks, 3)),
    )
    print(
        f"{name}, {len(masks[0])} in {list(ids.shape[1:])}: {theirs / ours:.1f} times as fast ({1e3 * ours:.1f} ms); "
        f"Lovász {terms['lovasz']:.2f}; the loss differs by {abs(terms['loss'] - expected['loss']):.0e}, and a "
        f"gradient by {(gradient - reference).abs().max():.0e}, where the largest is {reference.abs().max():.0e}"
    )


def loss():
    torch.manual_seed(0)
    rng, model = np.random.default_rng(0), UNet(1, 8, 8, Levels.of((9, 1, 1), [(1, 2, 2)] * 2))
    raw, ids = clip(rng, 30, (8, 128, 128))
    compare_losses("untrained", embedded(model, raw), ids)
    compare_losses("trained", embedded(train(model, rng), raw), ids)
    for count, shape in [(3, (8, 128, 128)), (1, (8, 128, 128)), (8, (1, 96, 96)), (1, (1, 32, 32))]:
        few = clip(rng, count, shape)
        compare_losses("trained", embedded(model, few[0]), few[1])
    compare_losses("all embeddings in one heap", 0.2 * torch.randn(1, 7, 8, 128, 128), ids)


def clustering():
    for side, width in [(256, 64), (256, 8), (2048, 64), (2048, 8)]:
        compare_clusterings(side, width)


def compare_clusterings(side, width):
    """Squares that fill the image."""
    rng, places = np.random.default_rng(0), np.indices((side, side))
    offsets = 0.5 - places % width / width + rng.normal(0, 0.03, places.shape)
    prediction = np.array([*offsets, *np.zeros(places.shape), rng.random(places[0].shape), places[0] >= 0], np.float32)
    points = (prediction[:2] + places / width).reshape(2, -1)
    functions = [lambda: Foreground(prediction, EmbeddingSpace((1 / width,) * 2), 0.5).clusters(0.5)]
    if side <= 256:
        functions.append(lambda: clusters_by_loop(points, np.full(points.shape, 10), prediction[4].ravel(), 0.5))
    seconds, (ids, *_) = race(*functions, rounds=2)
    beside = f", {seconds[-1] / seconds[0]:.0f} times as fast as the loop" * (len(seconds) > 1)
    print(f"{ids.max():,} objects in {side}²: {1e9 * seconds[0] / side**2:.0f} ns a voxel{beside}")


if __name__ == "__main__":
    parser, parts = argparse.ArgumentParser(description=__doc__), {"loss": loss, "clustering": clustering}
    parser.add_argument("parts", nargs="*", default=parts, help=", ".join(parts))
    torch.set_num_threads(1)
    with threadpool_limits(1):
        for part in parser.parse_args().parts:
            parts[part]()
