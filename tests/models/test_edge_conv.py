import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from references import generators
from scipy.spatial import KDTree

from voxmill.models import edge_conv
from voxmill.models.edge_conv import EdgeBlock, Graph, HitBranch, nearest_neighbours


@given(generators, st.sampled_from([50, 2**22]))
def test_neighbours_are_those_of_a_kd_tree(rng, pairs_at_once):
    lengths = [0, 1, 4, 5, *rng.integers(0, 40, 6).tolist()]
    points = rng.normal(size=(sum(lengths), 4)).astype(np.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(edge_conv, "PAIRS_AT_ONCE", pairs_at_once)
        neighbours = nearest_neighbours(torch.from_numpy(points), lengths, 4)
    for start, length in zip(np.cumsum([0, *lengths]), lengths):
        event = points[start : start + length]
        for number, point in enumerate(event):
            nearest = KDTree(event).query(point, 5)[1][1:]
            assert set(neighbours[start + number].tolist()) - {len(points)} == set(start + nearest[nearest < length])


def test_an_edge_convolution_is_that_of_its_definition():
    torch.manual_seed(0)
    block = EdgeBlock(6, 3)
    features, points = torch.randn(9, 6), torch.randn(9, 3)
    neighbours = nearest_neighbours(points, [3, 6], 4)
    graph = Graph(
        torch.zeros(9, dtype=torch.long), points, neighbours, torch.tensor([[2]] * 3 + [[4]] * 6), torch.zeros(1, 1)
    )
    for hit, result in enumerate(block._convolve(features, graph)):
        others = neighbours[hit][neighbours[hit] < 9]
        offsets = edge_conv.OFFSET_GAIN * (points[others] - points[hit])
        edges = block.of_hit(features[hit]) + block.of_neighbour(features[others]) + block.of_offset(offsets)
        torch.testing.assert_close(result, edges.relu().mean(dim=0))


def as_batch(events, slots, fill):
    hits = torch.full((len(events), slots, 5), fill)
    mask = torch.zeros(len(events), slots, dtype=torch.bool)
    for number, event in enumerate(events):
        hits[number, : len(event)] = torch.from_numpy(event)
        mask[number, : len(event)] = True
    return hits, mask, hits[..., :3], mask.sum(dim=1).float()


@given(generators, st.booleans())
def test_an_event_gives_one_output_whatever_its_order_its_padding_and_its_batch(rng, is_training):
    torch.manual_seed(0)
    branch = HitBranch(5, 3, 8, 2, 4, 6).train(is_training)
    # On a small grid, many hits are equally far apart, and some share a place.
    events = [rng.integers(0, 3, (length, 5)).astype(np.float32) for length in (0, 1, 3, 30, rng.integers(60))]
    together = branch(*as_batch(events, 64, torch.nan))
    alone = [branch(*as_batch([rng.permutation(event)], max(len(event), 1), 0.0)) for event in events]
    torch.testing.assert_close(together, torch.cat(alone), atol=1e-5, rtol=1e-4)
    assert len(together.unique(dim=0)) >= 4
    together.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in branch.parameters())
