"""Losses: pure torch. The trainer binds their arguments by name."""

from voxmill.losses.affinities import AffinityLoss
from voxmill.losses.classes import HotDistanceLoss, SoftmaxLoss, SquaredError
from voxmill.losses.embedding import SpatialEmbeddingLoss

__all__ = ["AffinityLoss", "HotDistanceLoss", "SoftmaxLoss", "SpatialEmbeddingLoss", "SquaredError"]
