"""Losses: pure torch. The trainer binds their arguments by name."""

from voxmill.losses.affinities import AffinityLoss

__all__ = ["AffinityLoss"]
