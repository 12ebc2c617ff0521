"""Pure functions on arrays that make training targets and weights of labels."""

from voxmill.targets.affinity_graph import affinities
from voxmill.targets.distances import signed_distance
from voxmill.targets.lsds import local_shape_descriptors

__all__ = ["affinities", "local_shape_descriptors", "signed_distance"]
