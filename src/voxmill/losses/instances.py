"""All instances of a sample at once. Values are `(channels, voxels)` or `(channels, instances)`."""

from typing import NamedTuple

import torch
from torch import Tensor


def take(rows: Tensor, columns: Tensor) -> Tensor:
    """Unlike that of indexing, its gradient is summed in a fixed order on the CPU."""
    return rows.gather(1, columns.expand(len(rows), -1))


class Members(NamedTuple):
    """Each voxel of each instance, in the order of the instances. Those are numbered from 0, and none is empty."""

    instance: Tensor
    voxel: Tensor
    sizes: Tensor

    @staticmethod
    def find(instances: Tensor, space: torch.Size) -> "Members":
        """In ids of that shape, or in a stack of such masks. A stack of one array of whole numbers may be either."""
        if instances.shape == space or (len(instances) == 1 and not instances.is_floating_point()):
            ids = instances.flatten().long()
            (voxel,) = ids.nonzero(as_tuple=True)
            ids, order = ids[voxel].sort(stable=True)
            voxel = voxel[order]
        else:
            ids, voxel = instances.reshape(-1, space.numel()).bool().nonzero(as_tuple=True)
        _, instance, sizes = ids.unique_consecutive(return_inverse=True, return_counts=True)
        return Members(instance, voxel, sizes)

    def of(self, values: Tensor) -> Tensor:
        return take(values, self.voxel)

    def spread(self, values: Tensor) -> Tensor:
        """From each instance to its members."""
        return take(values, self.instance)

    def means(self, *values: Tensor) -> tuple[Tensor, ...]:
        """Over the members of each instance. In float32, so long a sum would drift."""
        rows = torch.cat(values).double()
        sums = rows.new_zeros(len(rows), len(self.sizes)).scatter_add(1, self.instance.expand_as(rows), rows)
        return (sums / self.sizes).float().split([len(own) for own in values])


class Gaussians(NamedTuple):
    centres: Tensor
    precisions: Tensor

    def at(self, points: Tensor, instance: Tensor) -> Tensor:
        """Each point's `p` under the Gaussian of that instance."""
        offsets = points - take(self.centres, instance)
        return (take(-0.5 * self.precisions, instance) * offsets.square()).sum(0).exp()
