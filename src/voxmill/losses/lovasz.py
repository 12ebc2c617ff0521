"""The Lovász hinge (Berman et al., CVPR 2018) of all instances of a sample, without a sort of all voxels for each.

With the logits `2p − 1`, a voxel inside an instance has the error `2 − 2p`, and one outside `2p`. Once all voxels
inside count as mistakes, the Jaccard loss is 1 and rises no further. So those outside whose errors are lower than
every one inside weigh nothing, and that is nearly all of them.

Values have the shape `(channels, voxels)` or `(channels, instances)`.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

# Leaving out the voxels with a lower `p` changes an instance's term by less than twice this.
NEGLIGIBLE = 1e-6
# These count pairs of an instance and a voxel. A CPU is fastest within its cache, and a GPU with few calls.
SEARCHED_AT_ONCE = 2**21
SORTED_AT_ONCE = 2**17
MORE_ON_A_GPU = 64
# The relative rounding error that the bounds on the distances allow for.
ROUNDING = 4e-6
# The mark of a pair whose voxel is in its instance. Other pairs that weigh have 1.
MEMBER = 2
# An error is from 0 to 2, and the bits of such a float32 sort as it does.
ERROR_BITS = 31


def take(rows: Tensor, columns: Tensor) -> Tensor:
    """Select columns. Unlike that of indexing, the gradient of this is summed in a fixed order on the CPU."""
    return rows.gather(1, columns.expand(len(rows), -1))


class Members(NamedTuple):
    """The voxels of all instances, in the order of the instances. Those are numbered from 0, and none is empty."""

    instance: Tensor
    voxel: Tensor
    sizes: Tensor

    @staticmethod
    def find(instances: Tensor, space: torch.Size) -> "Members":
        """Find the members in ids of the shape `space`, or in a stack of such masks.

        A stack of one array of whole numbers may be either.
        """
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
        """Return the members' values, from those of all voxels."""
        return take(values, self.voxel)

    def spread(self, values: Tensor) -> Tensor:
        """Give each member the value of its instance."""
        return take(values, self.instance)

    def means(self, *values: Tensor) -> tuple[Tensor, ...]:
        """Return the means over the members of each instance. They are summed in float64, since float32 would drift."""
        rows = torch.cat(values).double()
        sums = rows.new_zeros(len(rows), len(self.sizes)).scatter_add(1, self.instance.expand_as(rows), rows)
        return (sums / self.sizes).float().split([len(part) for part in values])


class Gaussians(NamedTuple):
    """A Gaussian for each instance, with centres and precisions of shape `(dimensions, instances)`."""

    centres: Tensor
    precisions: Tensor

    def at(self, points: Tensor, instance: Tensor) -> Tensor:
        """Return each point's `p` under the Gaussian of its instance, which is 1 at the centre."""
        offsets = points - take(self.centres, instance)
        return (take(-0.5 * self.precisions, instance) * offsets.square()).sum(0).exp()


def lovasz_of_gaussians(
    points: Tensor, gaussians: Gaussians, members: Members, inside: Tensor, counted: Tensor
) -> Tensor:
    """Return the hinge on the `counted` voxels, summed over the instances. `inside` is the `p` of the members."""
    more = 1 if points.is_cpu else MORE_ON_A_GPU
    sums = []
    for pairs in _pairs_that_weigh(points, gaussians, members, inside, counted, SEARCHED_AT_ONCE * more):
        groups = _grouped(torch.bincount(pairs[0]).tolist(), SORTED_AT_ONCE * more)
        for instance, voxel, positive in zip(*(values.split(groups) for values in pairs)):
            sums.append(_hinge(gaussians.at(take(points, voxel), instance), instance, positive))
    return torch.stack(sums).sum()


def _grouped(lengths: list[int], enough: int) -> list[int]:
    """Sum consecutive lengths into groups, each of which ends once it has `enough`.

    >>> _grouped([3, 3, 9, 1], enough=5)
    [6, 9, 1]
    """
    groups = [0]
    for length in lengths:
        if groups[-1] >= enough:
            groups.append(0)
        groups[-1] += length
    return groups


@torch.no_grad()
def _pairs_that_weigh(
    points: Tensor, gaussians: Gaussians, members: Members, inside: Tensor, counted: Tensor, at_once: int
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield groups of the pairs that weigh: their instances in order, their voxels, and which are members."""
    errors = (1 - inside).where(counted[members.voxel], 0)
    least = torch.ones_like(gaussians.centres[0]).scatter_reduce_(0, members.instance, errors, "amin")
    # Multiplied out, the distances are one product of matrices. Its terms cancel, so the bounds allow for rounding.
    middle = gaussians.centres.mean(1, keepdim=True)
    points = points - middle
    centres = (gaussians.centres - middle).T
    precisions = gaussians.precisions.T
    powers = torch.cat([points.square(), points])
    factors = torch.cat([precisions, -2 * precisions * centres], dim=1)
    bounds = -2 * least.clamp(min=NEGLIGIBLE).log() - (1 - ROUNDING) * (precisions * centres.square()).sum(1)

    firsts = [0, *accumulate(members.sizes.tolist())]
    rows = max(at_once // len(counted), 1)
    for first in range(0, len(least), rows):
        group = slice(first, first + rows)
        span = slice(firsts[first], firsts[min(first + rows, len(least))])
        kinds = (factors[group] @ powers < bounds[group, None]).view(torch.uint8)
        kinds[members.instance[span] - first, members.voxel[span]] = MEMBER
        instance, voxel = kinds.mul_(counted).nonzero(as_tuple=True)
        yield instance + first, voxel, kinds[instance, voxel] == MEMBER


def _hinge(probability: Tensor, instance: Tensor, positive: Tensor) -> Tensor:
    """Return the sum of the hinges of some instances. Those are in order, so that one sort serves them all."""
    errors = 2 * torch.where(positive, 1 - probability, probability)
    with torch.no_grad():
        order = ((instance << ERROR_BITS) - errors.view(torch.int32)).sort().indices
        lengths = torch.bincount(instance)
        positive = positive.index_select(0, order)
        ends = lengths.cumsum(0)
        hits = positive.cumsum(0)
        # Once the errors up to each place count as mistakes: what is left of the intersection, and the union.
        left = hits[ends - 1].index_select(0, instance) - hits
        union = (
            left
            + torch.arange(1, len(order) + 1, device=probability.device)
            - (ends - lengths).index_select(0, instance)
        )
        # The Jaccard loss is 1 − left / union. In closed form, its increments lose no digits.
        increments = torch.where(positive, 1, left / (union - 1)).nan_to_num_(1) / union
        weights = torch.empty_like(errors).index_copy_(0, order, increments)
    return (weights * errors).sum()
