import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from references import blobs, embedding_loss_by_loop, generators, shapes

from voxmill.losses import SpatialEmbeddingLoss, lovasz


def outputs(rng, ids, dims, free=0, pull=0.0):
    """With `pull`, each id has a place of its own, as after training."""
    values = rng.normal(0, 0.2, (len(ids), 2 * dims - free + 1, *ids.shape[1:]))
    for id_ in np.unique(ids):
        values[:, :dims] += (ids == id_)[:, None] * rng.normal(0, pull, dims).reshape(-1, *[1] * (ids.ndim - 1))
    values[:, -1] = rng.random(ids.shape)
    return torch.tensor(values, dtype=torch.float32, requires_grad=True)


def stacks(ids):
    return [torch.from_numpy(own == np.unique(own[own != 0]).reshape(-1, *[1] * own.ndim)) for own in ids]


def assert_like_the_loop(found, output, *arguments, **options):
    precise = output.detach().double().requires_grad_()
    expected = embedding_loss_by_loop(precise, *arguments, **options)
    assert {name: term.item() for name, term in found.items()} == pytest.approx(
        {name: term.item() for name, term in expected.items()}, abs=1e-5
    )
    gradients = [torch.autograd.grad(terms["loss"], of)[0] for terms, of in ((found, output), (expected, precise))]
    torch.testing.assert_close(gradients[0].double(), gradients[1], atol=1e-4, rtol=0)


@settings(max_examples=150)
@given(shapes, generators, st.integers(0, 2), st.sampled_from([0, 0.3, 2]), st.tuples(*[st.booleans()] * 4))
def test_values_and_gradients_are_those_of_a_loop(shape, rng, free, pull, switches):
    has_ignore, as_background, empty, as_masks = switches
    ids = np.stack([blobs(shape, rng) * (rng.random() < 0.8) for _ in range(2)]).view(np.int64)
    dims, stds, masks = len(shape) + free, [0.3, 0.5][:free], stacks(ids)
    ignore = torch.from_numpy(rng.random(ids.shape) < 0.3) if has_ignore else None
    if as_masks:
        # They overlap, and one in front is empty.
        masks = [torch.cat([torch.zeros(1, *shape, dtype=bool), own | own.roll(1, -1)]) for own in masks]
    output = outputs(rng, ids, dims, free, pull)
    loss = SpatialEmbeddingLoss(dims, stds, ignored_as_background=as_background, learn_from_empty=empty)
    found = loss(output, masks if as_masks else torch.from_numpy(ids), ignore)
    assert_like_the_loop(found, output, masks, dims, stds, ignore, as_background, empty)


@pytest.mark.parametrize("far", [0, 100])
def test_neither_groups_nor_far_coordinates_change_it(monkeypatch, far):
    monkeypatch.setattr(lovasz, "SEARCHED_AT_ONCE", 700)
    monkeypatch.setattr(lovasz, "SORTED_AT_ONCE", 150)
    rng = np.random.default_rng(0)
    ids = rng.integers(0, 12, (1, 16, 20))
    output = outputs(rng, ids, 2, pull=0.7)
    output.data[:, 0] += torch.from_numpy(far * (ids % 2) / 10)
    assert_like_the_loop(SpatialEmbeddingLoss(2)(output, torch.from_numpy(ids)), output, stacks(ids), 2)


def test_a_worked_example():
    """One instance of two voxels at 0 and 0.2, with the precision 10, and a voxel outside at 0.4."""
    output = torch.tensor([[[0, 0.2, 0.4], [0, 0, 0], [1, 1, 0.5]]])
    inside, outside = np.exp(-5 * 0.1**2), np.exp(-5 * 0.3**2)
    hinge, seeds = 2 * outside / 3 + (2 - 2 * inside) * 2 / 3, ((1 - inside) ** 2 + 0.25) / 2
    found = SpatialEmbeddingLoss(1, lovasz=2, seediness=3, weight=0.5)(output, torch.tensor([[5, 5, 0]]))
    expected = {"loss": hinge + 1.5 * seeds, "lovasz": hinge, "smoothness": 0, "seediness": seeds}
    assert {name: term.item() for name, term in found.items()} == pytest.approx(expected)


@pytest.mark.parametrize("instances", [torch.zeros(2, 3, 4), [torch.zeros(0, 3, 4), torch.zeros(2, 3, 4)]])
def test_without_instances_it_is_a_zero_that_depends_on_every_output(instances):
    output = torch.rand(2, 5, 3, 4, requires_grad=True)
    loss = SpatialEmbeddingLoss(2)(output, instances)["loss"]
    loss.backward()
    assert loss == 0
    assert output.grad.shape == output.shape
    assert not output.grad.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint16])
def test_a_mask_is_whatever_is_not_0(dtype):
    output, mask, loss = torch.rand(1, 5, 3, 4), torch.arange(12).reshape(1, 3, 4) < 5, SpatialEmbeddingLoss(2)
    stack = (mask * (0.9 if dtype.is_floating_point else 255)).to(dtype)
    for masks in (stack, torch.cat([stack, torch.zeros_like(stack)])):
        assert loss(output, [masks])["loss"] == loss(output, mask)["loss"] > 0


def test_without_background_and_with_all_ignored():
    ids = np.ones((1, 3, 4), int)
    for ignore in (None, torch.ones(1, 3, 4, dtype=bool)):
        output = outputs(np.random.default_rng(0), ids, 2)
        assert_like_the_loop(
            SpatialEmbeddingLoss(2)(output, torch.from_numpy(ids), ignore), output, stacks(ids), 2, (), ignore
        )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_it_is_float32_in_any_precision(dtype):
    rng = np.random.default_rng(1)
    ids = torch.from_numpy(rng.integers(0, 5, (2, 4, 9, 9)))
    output = outputs(rng, ids.numpy(), 3, pull=50).detach().to(dtype)
    output[0, 3] = 500
    output.requires_grad_()
    with torch.autocast("cpu", dtype):
        loss = SpatialEmbeddingLoss(3)(output, ids)["loss"]
    loss.backward()
    assert loss.dtype == torch.float32
    assert loss == SpatialEmbeddingLoss(3)(output.float(), ids)["loss"]
    assert output.grad.isfinite().all()


@pytest.mark.parametrize("channel", range(5))
def test_nan_shows_in_the_loss(channel):
    output, ids = torch.rand(1, 5, 4, 4), torch.arange(16).reshape(1, 4, 4) % 3
    output[0, channel, 0, 1] = torch.nan
    assert SpatialEmbeddingLoss(2)(output, ids)["loss"].isnan()


@pytest.mark.parametrize(
    ("channels", "instances", "message"),
    [
        (4, (1, 3, 4), "2 embeddings, 2 bandwidths and 1 seediness"),
        (5, (1, 4, 3), "instances must"),
        (5, (2, 3, 4), "1 samples"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(channels, instances, message):
    with pytest.raises(ValueError, match=message):
        SpatialEmbeddingLoss(2)(torch.zeros(1, channels, 3, 4), torch.ones(instances))
