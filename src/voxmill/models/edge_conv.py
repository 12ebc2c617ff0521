"""Edge convolutions, which make a vector of features of each event's list of hits.

An edge convolution (Wang et al. 2019, "Dynamic Graph CNN for Learning on Point Clouds") gives each hit the mean of a
learnt function of itself and each of its nearest neighbours. As in ParticleNet (Qu and Gouskos 2020), several follow
one another with shortcuts, and the mean over the hits stands for the event.

The padding is dropped at the start, and the hits of all events are worked on as one list. No layer takes statistics
of the batch, so an event's output depends on that event alone.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, pad, softplus

# The most distances that are held at once in the search for neighbours.
PAIRS_AT_ONCE = 2**22
# Events are searched together if their lengths differ by less than this factor.
LENGTH_STEP = 1.25
# Neighbours are much nearer than the unit of the coordinates, which is the detector's size.
OFFSET_GAIN = 3
EPSILON = 1e-4
# The logarithm of a number of hits that is usual in a neutrino telescope.
USUAL_LOG_COUNT = 4.5


class Graph(NamedTuple):
    """The hits of a batch without its padding, and the edges between them."""

    events: Tensor
    """The number of each hit's event."""
    coordinates: Tensor
    neighbours: Tensor
    """The numbers of each hit's neighbours, as `nearest_neighbours` gives them."""
    degrees: Tensor
    """The number of each hit's neighbours, but at least 1, of shape (hits, 1)."""
    log_counts: Tensor
    """The logarithm of each event's number of hits, less a usual one, of shape (events, 1)."""

    def mean(self, values: Tensor, weights: Tensor) -> Tensor:
        """Return each event's weighted mean of its hits' values, in float32. An event without hits gets 0."""
        weighted = torch.cat([weights.float() * values.float(), weights.float()], dim=1)
        sums = weighted.new_zeros(len(self.log_counts), weighted.shape[1]).index_add(0, self.events, weighted)
        return sums[:, :-1] / (sums[:, -1:] + EPSILON)


@torch.no_grad()
def nearest_neighbours(coordinates: Tensor, lengths: Sequence[int], count: int) -> Tensor:
    """Find up to `count` nearest other hits of the same event, for the hits of events with those lengths.

    Hits that tie for the last place are all left out, since to pick among them would be to depend on their order.

    Returns:
        The numbers of each hit's neighbours, of shape (hits, count). An empty place holds the number of all hits.

    >>> nearest_neighbours(torch.tensor([[0.0], [1], [2], [7], [1]]), [4, 1], 1).flatten().tolist()
    [1, 5, 1, 2, 5]
    """
    device = coordinates.device
    neighbours = torch.empty(len(coordinates), count, dtype=torch.long, device=device)
    spans = sorted((length, end - length) for length, end in zip(lengths, itertools.accumulate(lengths)) if length)
    for _, group in itertools.groupby(spans, lambda span: int(math.log(max(span[0], count), LENGTH_STEP))):
        alike = list(group)
        sizes, starts = torch.tensor(alike, device=device)[:, :, None].unbind(dim=1)
        slots = torch.arange(max(alike[-1][0], count + 1), device=device)
        is_hit = slots < sizes
        numbers = starts + slots * is_hit
        points = coordinates[numbers]
        step = max(PAIRS_AT_ONCE // numbers.numel(), 1)
        for first in range(0, len(slots), step):
            rows = slice(first, first + step)
            # By matrix product, a distance would be rounded according to the hits' places in the list.
            distances = torch.cdist(points[:, rows], points, compute_mode="donot_use_mm_for_euclid_dist")
            distances.masked_fill_(~is_hit[:, None], math.inf)
            distances.diagonal(first, dim1=1, dim2=2).fill_(math.inf)
            nearest, places = distances.topk(count + 1, largest=False)
            is_near = nearest[..., :-1] < nearest[..., -1:]
            chosen = torch.where(is_near, starts[..., None] + places[..., :-1], len(coordinates))
            neighbours[numbers[:, rows][is_hit[:, rows]]] = chosen[is_hit[:, rows]]
    return neighbours


class EdgeBlock(nn.Module):
    """An edge convolution, a look at the whole event, and two dense layers that add both to each hit's features.

    Neighbours alone show little of an event's shape. So the block also learns a weight for each hit, and tells each
    hit where it lies from the weighted centre of its event, and what the weighted mean of the features is.
    """

    def __init__(self, width: int, axes: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.of_hit = nn.Linear(width, width)
        self.of_neighbour = nn.Linear(width, width, bias=False)
        self.of_offset = nn.Linear(axes, width, bias=False)
        self.importance = nn.Linear(width, 1)
        self.of_event = nn.Linear(width + 1, 2 * width, bias=False)
        self.mix = nn.Linear(2 * width + 2 * axes + 1, 2 * width)
        self.out = nn.Sequential(nn.SiLU(), nn.Linear(2 * width, width))

    def forward(self, features: Tensor, graph: Graph) -> Tensor:
        """Return the new features of all hits, of shape (hits, width)."""
        normed = self.norm(features)
        means = graph.mean(torch.cat([graph.coordinates, normed], dim=1), softplus(self.importance(normed)))
        centres, summaries = means.split([graph.coordinates.shape[1], normed.shape[1]], dim=1)
        offsets = graph.coordinates - centres.index_select(0, graph.events)
        distances = (offsets.square().sum(dim=1, keepdim=True) + EPSILON).sqrt()
        of_hit = torch.cat([normed, self._convolve(normed, graph), offsets, offsets / distances, distances], dim=1)
        of_event = self.of_event(torch.cat([summaries, graph.log_counts], dim=1))
        return features + self.out(self.mix(of_hit) + of_event.index_select(0, graph.events))

    def _convolve(self, features: Tensor, graph: Graph) -> Tensor:
        """Return the mean over each hit's edges. The layer of an edge is linear, so each end's part is made once."""
        place = self.of_offset(OFFSET_GAIN * graph.coordinates)
        # The last row is for empty places, which the ReLU turns into 0.
        sent = pad(self.of_neighbour(features) + place, (0, 0, 0, 1), value=-math.inf)
        edges = embedding(graph.neighbours, sent).add_((self.of_hit(features) - place)[:, None]).relu_()
        return edges.sum(dim=1) / graph.degrees


class HitBranch(nn.Module):
    """The edge convolutions that make a vector of features of one input of hits."""

    array_count = 4

    def __init__(self, columns: int, axes: int, width: int, depth: int, neighbours: int, features: int) -> None:
        super().__init__()
        self.neighbours = neighbours
        self.embed = nn.Sequential(nn.Linear(columns, width), nn.SiLU(), nn.Linear(width, width))
        self.blocks = nn.ModuleList(EdgeBlock(width, axes) for _ in range(depth))
        self.widen = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.SiLU())
        self.features = nn.Sequential(nn.Linear(2 * width + 1, features), nn.SiLU())

    def forward(self, hits: Tensor, mask: Tensor, coordinates: Tensor, counts: Tensor) -> Tensor:
        """Return features of shape `(events, features)`, given the arrays of `HitArrays`."""
        coordinates = coordinates[mask]
        neighbours = nearest_neighbours(coordinates, mask.sum(dim=1).tolist(), self.neighbours)
        degrees = (neighbours < len(neighbours)).sum(dim=1, keepdim=True).clamp(min=1).float()
        graph = Graph(mask.nonzero()[:, 0], coordinates, neighbours, degrees, counts.log1p()[:, None] - USUAL_LOG_COUNT)
        features = self.embed(hits[mask])
        for block in self.blocks:
            features = block(features, graph)
        pooled = graph.mean(self.widen(features), torch.ones_like(degrees))
        return self.features(torch.cat([pooled, graph.log_counts], dim=1))
