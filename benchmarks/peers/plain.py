"""The script that voxmill has to beat: torch alone, a small 3D U-Net, affinities and the mutex watershed.

It trains on the whole training volume, tunes nothing, tracks nothing and cannot be resumed.

plain.py FIBSEM_FOLDER SEED SEGMENTATION.npy
"""

import sys
from pathlib import Path

import h5py
import mwatershed
import numpy as np
import torch
from skimage.segmentation import watershed
from torch import nn

ITERATIONS, BATCH, SIDE, WIDTH, RATE, SMALLEST = 1500, 2, 32, 8, 5e-3, 100
EDGES = [(axis, length) for length in (1, 4) for axis in range(3)]


class Level(nn.Module):
    """With all the levels below it."""

    def __init__(self, inputs, width, below):
        super().__init__()
        self.down, self.lower = self.convolve(inputs, width), None
        if below:
            inner = Level(width, 2 * width, below - 1)
            self.lower = nn.Sequential(nn.MaxPool3d(2), inner, nn.ConvTranspose3d(2 * width, width, 2, stride=2))
            self.up = self.convolve(2 * width, width)

    @staticmethod
    def convolve(inputs, width):
        pair = [nn.Conv3d(n, width, 3, padding=1, bias=False) for n in (inputs, width)]
        return nn.Sequential(*(layer for one in pair for layer in (one, nn.BatchNorm3d(width), nn.ReLU(inplace=True))))

    def forward(self, values):
        values = self.down(values)
        return self.up(torch.cat([values, self.lower(values)], dim=1)) if self.lower else values


def draw(raw, labels, rng):
    corner, axes = rng.integers(np.subtract(raw.shape, SIDE), endpoint=True), rng.permutation(3)
    cut, flips = tuple(np.s_[at : at + SIDE] for at in corner), tuple(np.s_[::way] for way in rng.choice([-1, 1], 3))
    image, ids = (volume[cut].transpose(axes)[flips] for volume in (raw, labels))
    known = np.ones((len(EDGES), *ids.shape), bool)
    for own, (axis, length) in zip(known, EDGES):
        own.swapaxes(0, axis)[-length:] = False
    joined = np.stack([ids == np.roll(ids, -length, axis) for axis, length in EDGES]) & (ids != 0) & known
    return image[None] * rng.uniform(0.8, 1.2) + rng.uniform(-0.2, 0.2), joined, known


def train(raw, labels, rng):
    network = nn.Sequential(Level(1, WIDTH, 2), nn.Conv3d(WIDTH, len(EDGES), 1))
    network.to(memory_format=torch.channels_last_3d)
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, ITERATIONS, pct_start=0.1)
    for _ in range(ITERATIONS):
        samples = [draw(raw, labels, rng) for _ in range(BATCH)]
        images, joined, known = (torch.from_numpy(np.array(part, np.float32)) for part in zip(*samples))
        ones, all_ = (part.sum(dim=(0, 2, 3, 4), keepdim=True) for part in (joined, known))
        share = (ones / all_).clip(0.05, 0.95)
        weights = known / 2 / torch.where(joined == 1, share, 1 - share)
        logits = network(images.contiguous(memory_format=torch.channels_last_3d))
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(logits, joined, weights).backward()
        optimizer.step()
        schedule.step()
    return network.eval()


@torch.no_grad()
def segment(network, raw):
    margins = [8 + side % 4 // 2 for side in raw.shape]
    padded = torch.from_numpy(np.pad(raw, [(n, n) for n in margins], "reflect"))
    edges = network(padded[None, None])[0].sigmoid().numpy()[:, *(np.s_[n:-n] for n in margins)]
    offsets = [[length * (n == axis) for n in range(3)] for axis, length in EDGES]
    ids = mwatershed.agglom(edges.astype(np.float64) - 0.5, offsets).astype(np.int64)
    large = np.bincount(ids.flat) >= SMALLEST
    return watershed(-edges[:3].mean(axis=0), ids * large[ids])


if __name__ == "__main__":
    folder, seed, result = sys.argv[1:]
    torch.manual_seed(int(seed))
    raw, labels, unseen = (
        h5py.File(Path(folder, f"{name}.h5"))["stack"][:] for name in ("train-image", "train-gt.lzf", "test-image")
    )
    raw, unseen = [((volume - raw.mean()) / raw.std()).astype(np.float32) for volume in (raw, unseen)]
    np.save(result, segment(train(raw, labels, np.random.default_rng(int(seed))), unseen))
