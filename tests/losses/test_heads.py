import pytest
import torch

from voxmill.losses.heads import (
    HeadsLoss,
    Term,
    class_error,
    direction_error,
    sigma_of,
    value_error,
)


def test_weights_and_factors_scale_each_heads_term():
    torch.manual_seed(0)
    output, target = torch.randn(3, 5), torch.tensor([[2, 1, 0.0], [0, 0, 1], [1, -1, 0]])
    heads = {
        "kind": Term(class_error, slice(3), slice(1), 2),
        "way": Term(direction_error, slice(3, 5), slice(1, 3), 1),
    }
    terms, repeated = HeadsLoss(heads)(output, target, torch.tensor([2.0, 0, 1])), [0, 0, 2]
    assert terms["kind"] == pytest.approx(
        2 * torch.nn.CrossEntropyLoss()(output[repeated, :3], torch.tensor([2, 2, 1]))
    )
    assert terms["way"] == pytest.approx(direction_error(output[repeated, 3:], target[repeated, 1:]).mean())
    assert terms["loss"] == terms["kind"] + terms["way"]


def test_the_least_error_is_at_the_middle_and_the_spread_of_the_truths():
    torch.manual_seed(0)
    output, target = torch.zeros(1, 2, requires_grad=True), 0.7 + 0.3 * torch.randn(5000, 1)
    optimizer = torch.optim.Adam([output], 0.03)
    for _ in range(300):
        optimizer.zero_grad()
        value_error(output.expand(5000, 2), target).mean().backward()
        optimizer.step()
    assert [output[0, 0].item(), sigma_of(output[0, 1]).item()] == pytest.approx([0.7, 0.3], abs=0.02)


def test_a_direction_has_a_finite_gradient_when_it_is_right_or_zero():
    output = torch.tensor([[0.0, 0], [3, 0]], requires_grad=True)
    errors = direction_error(output, torch.tensor([[1.0, 0], [1, 0]]))
    errors.sum().backward()
    assert errors[1].item() == pytest.approx(0, abs=1e-7)
    assert output.grad.isfinite().all()


def test_the_radius_of_a_direction_learns_the_68_percent_quantile_and_leaves_the_direction_alone():
    angles = torch.linspace(0.1, 1.5, 1000) ** 2
    target = torch.stack([angles.cos(), angles.sin()], dim=1)
    channels = torch.linspace(-1, 2, 601)
    losses = [direction_error(torch.tensor([1, 0, channel]).expand(1000, 3), target).mean() for channel in channels]
    best = sigma_of(channels[torch.stack(losses).argmin()])
    assert (angles <= best).float().mean().item() == pytest.approx(0.683, abs=0.005)

    output = torch.tensor([[1.0, 0.3, 0.2]] * 1000, requires_grad=True)
    gradients = [torch.autograd.grad(direction_error(output[:, :end], target).sum(), output)[0] for end in (2, 3)]
    torch.testing.assert_close(gradients[0][:, :2], gradients[1][:, :2])
