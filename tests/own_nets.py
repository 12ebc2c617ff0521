"""A user's models, losses and optimizers. `Project.with_own_code` copies this file into the project."""

import os
import random
import signal
from collections import Counter

import numpy as np
import torch
from torch import nn
from torch.nn import functional

CALLS = Counter()


def mishap(place):
    """MISHAP="place call what [rank]" strikes at that call of that place: `raise`, `nan`, or a signal's name."""
    CALLS[place] += 1
    where, call, what, rank = [*os.environ.get("MISHAP", "- - -").split(), "0"][:4]
    if (where, call, rank) != (place, str(CALLS[place]), os.environ.get("RANK", "0")):
        return 0
    if what == "raise":
        raise ValueError("a mishap")
    if what == "nan":
        return torch.nan
    os.kill(os.getpid(), signal.Signals[what])
    return 0


class Noisy(nn.Module):
    """Has statistics, and draws from every global generator."""

    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(in_channels, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Conv2d(4, out_channels, 1))

    def forward(self, x):
        output = self.head(self.body(x + 0.01 * (random.random() + np.random.rand())))  # noqa: NPY002
        if self.training:
            output.register_hook(lambda gradient: gradient + mishap("backward"))
            return output + mishap("forward")
        return output + (mishap("validation") if CALLS["forward"] else 0)


class Plain(nn.Module):
    """No statistics and nothing random. One layer is never used."""

    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.first, self.second = nn.Conv2d(in_channels, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)
        self.head, self.unused = nn.Conv2d(4, out_channels, 1), nn.Linear(2, 2)

    def forward(self, raw):
        return self.head(self.second(self.first(raw).tanh()).tanh())


class Statistics(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        first, second = ([nn.Conv2d(n, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU()] for n in (in_channels, 4))
        self.body, self.head = nn.Sequential(*first, *second, nn.Dropout(0.2)), nn.Conv2d(4, out_channels, 1)

    def forward(self, image):
        return self.head(self.body(image))


class Echo(nn.Module):
    """Its logits are its input, cropped and pooled, so a prediction shows where each voxel went."""

    def __init__(self, out_channels, crop=0, pool=1, step=None, context=None):
        super().__init__()
        self.channels, self.crop, self.pool, self.step, self.context = out_channels, crop, pool, step, context
        self.idle = nn.Parameter(torch.zeros(()))

    def forward(self, raw, prior=None, gain=1.0):
        values = functional.pad(raw if prior is None else prior, [-self.crop] * 4)
        values = functional.avg_pool2d(values, self.pool) * gain + 0 * self.idle
        return values.expand(-1, self.channels, -1, -1), values.mean((1, 2, 3))


class Awkward(nn.Conv2d):
    """Works in place, does more in `train` than set a flag, and has odd state."""

    def __init__(self, out_channels, note=0):
        super().__init__(1, out_channels, 1)
        self.register_buffer("floor", torch.tensor(-torch.inf))
        self.step, self.frozen, self.notes = 0, False, {"steps": 0, "other": note}

    def train(self, mode=True):
        self.frozen = not mode
        return super().train(mode)

    def get_extra_state(self):
        return self.notes | {"other": object()} if self.notes["other"] else self.notes

    def set_extra_state(self, notes):
        self.notes = dict(notes)

    def forward(self, raw):
        self.notes["steps"] += not self.frozen
        return super().forward(raw.mul_(2)).maximum(self.floor)


class Scaled(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(start))

    def forward(self, output, target, features=None):
        terms = {"fit": (output * self.scale - target).square().mean()}
        return terms if features is None else terms | {"sparsity": features.abs().mean()}


class FragileSGD(torch.optim.SGD):
    def step(self):
        super().step()
        self.param_groups[0]["params"][0].data += mishap("optimizer")


def two_rates(model, lr, slow):
    groups = [{"params": model.body.parameters(), "lr": lr * slow}, {"params": model.head.parameters()}]
    return torch.optim.SGD(groups, lr, momentum=np.float64(0.5))


def squared(prediction, target, weight, power):
    return (weight * (prediction - target).abs() ** power).mean()


def kinked(output, weight):
    return (output - output.detach()).abs().sqrt().mean()


def dubious(out_channels):
    return nn.Sequential(nn.Conv2d(1, out_channels, 1), nn.GroupNorm(1, out_channels), nn.Sigmoid()).eval()


class Clipwise(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.first, self.head = nn.Conv3d(in_channels, 4, 3, padding=1), nn.Conv3d(4, out_channels, 1)

    def forward(self, raw):
        return self.head(self.first(raw).tanh())
