"""Labels to training targets and weights: pure functions on arrays."""

from voxmill.targets.descriptors import local_shape_descriptors
from voxmill.targets.distances import signed_distance
from voxmill.targets.edges import affinities

__all__ = ["affinities", "local_shape_descriptors", "signed_distance"]
