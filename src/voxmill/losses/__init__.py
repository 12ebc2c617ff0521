"""Losses: pure torch. The trainer binds their arguments by name."""

from voxmill.losses.affinities import AffinityLoss
from voxmill.losses.classes import HotDistanceLoss, SoftmaxLoss, SquaredError

__all__ = ["AffinityLoss", "HotDistanceLoss", "SoftmaxLoss", "SquaredError"]
