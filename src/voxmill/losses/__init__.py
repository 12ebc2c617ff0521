"""The losses, in pure torch. The trainer binds their arguments by name."""

from voxmill.losses.embedding import SpatialEmbeddingLoss
from voxmill.losses.voxelwise import AffinityLoss, HotDistanceLoss, SoftmaxLoss, SquaredError

__all__ = ["AffinityLoss", "HotDistanceLoss", "SoftmaxLoss", "SpatialEmbeddingLoss", "SquaredError"]
