import copy
import io
from functools import reduce

import numpy as np
import pytest
import torch

from voxmill.training.soap import Soap

SETTINGS = {"lr": 0.05, "betas": (0.8, 0.95), "eps": 1e-8, "weight_decay": 0.1}


def moved(optimizer, weight, gradients):
    for gradient in gradients:
        weight.grad = gradient.clone()
        optimizer.step()
    return weight


def reference(weight, gradients, sides, longest, every, lr, betas, eps, weight_decay):
    """With the whole basis as one Kronecker product."""
    weight, bases = weight.ravel(), [np.eye(side) for side in sides]
    covariances, mean, square = [0 * basis for basis in bases], 0 * weight, 0 * weight
    for step, gradient in enumerate(gradients, 1):
        whole = reduce(np.kron, bases)
        turned = whole.T @ gradient.ravel()
        mean, square = betas[0] * mean + (1 - betas[0]) * turned, betas[1] * square + (1 - betas[1]) * turned**2
        direction = mean / (1 - betas[0] ** step) / (np.sqrt(square / (1 - betas[1] ** step)) + eps)
        weight = weight * (1 - lr * weight_decay) - lr * whole @ direction
        for axis, side in enumerate(sides):
            rows = np.moveaxis(gradient.reshape(sides), axis, 0).reshape(side, -1)
            covariances[axis] = betas[1] * covariances[axis] + (1 - betas[1]) * rows @ rows.T
            if side <= longest and (step < every or step % every == 0):
                bases[axis] = np.linalg.qr(covariances[axis] @ bases[axis]).Q
        change = reduce(np.kron, bases).T @ whole
        mean, square = change @ mean, change**2 @ square
    return weight


@pytest.mark.parametrize(
    ("shape", "sides", "longest"),
    [((4, 4), (4, 4), 9), ((3, 5, 2, 2), (3, 5, 4), 9), ((3, 5, 2, 2), (3, 5, 4), 4), ((4, 1, 2, 2), (4, 4), 9)],
)
def test_it_is_adam_in_the_eigenbasis(shape, sides, longest):
    start, *gradients = torch.from_numpy(np.random.default_rng(0).standard_normal((13, *shape)))
    weight = start.clone().to(memory_format=torch.channels_last if len(shape) == 4 else torch.contiguous_format)
    moved(Soap([weight], **SETTINGS, every=4, longest=longest), weight, gradients)
    expected = reference(start.numpy(), np.array(gradients), sides, longest, 4, **SETTINGS)
    np.testing.assert_allclose(weight.numpy().ravel(), expected, atol=1e-8)


def mixed_weights(dtype):
    """Some can be stacked. The others differ from those in their shape, or only in their layout."""
    shapes = [(3, 5, 2, 2)] * 4 + [(4, 3, 2, 1, 2)] * 2 + [(4, 4)] * 3 + [(7, 3, 2, 2)] * 2
    weights = [torch.from_numpy(np.random.default_rng(n).standard_normal(s, dtype)) for n, s in enumerate(shapes)]
    for number in (0, 1, 4, 5, 9, 10):
        weights[number] = weights[number].movedim(1, -1).contiguous().movedim(-1, 1)
    weights[8] = weights[8].T
    return weights


def train(optimizer, steps):
    """Return the gradients that each weight got. The second and the seventh weight get none in some steps."""
    weights = optimizer.param_groups[0]["params"]
    given = [[] for _ in weights]
    for step in steps:
        for number, weight in enumerate(weights):
            gradient = np.random.default_rng([step, number]).standard_normal(weight.shape, weight.numpy().dtype)
            is_unused = (number, step) in {(1, 5), (1, 6), (6, 0), (6, 9)}
            weight.grad = None if is_unused else torch.from_numpy(gradient)
            if not is_unused:
                given[number].append(gradient)
        optimizer.step()
    return given


def test_each_of_many_weights_moves_as_it_would_alone():
    weights = mixed_weights(np.float64)
    given = train(Soap(weights, **SETTINGS, every=4, longest=6), range(13))
    for weight, start, gradients in zip(weights, mixed_weights(np.float64), given):
        sides = (4, 4) if weight.ndim == 2 else (*weight.shape[:2], 4)
        expected = reference(start.numpy(), gradients, sides, 6, 4, **SETTINGS)
        np.testing.assert_allclose(weight.numpy().ravel(), expected, atol=1e-8)


@pytest.mark.parametrize("stop", [3, 6, 8, 11])
@pytest.mark.parametrize("flat_moments", [False, True], ids=["this version", "version 0.1"])
def test_stacked_weights_resume_bit_for_bit(stop, flat_moments):
    weights = mixed_weights(np.float32)
    first = Soap(weights, every=4, longest=6)
    train(first, range(stop))
    torch.save(first.state_dict(), file := io.BytesIO())
    stored = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    if flat_moments:
        for state in stored["state"].values():
            state |= {name: state[name].flatten() for name in ("mean", "square")}

    # This one has stacks of its own already, which the loaded state must replace.
    others = mixed_weights(np.float32)
    second = Soap(others, every=4, longest=6)
    train(second, range(2))
    torch._foreach_copy_(others, weights)
    second.load_state_dict(stored)
    for optimizer in (first, second):
        train(optimizer, range(stop, 14))
    torch.testing.assert_close(others, weights, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(), (5,), (1, 5, 1), (200, 130)])
def test_with_no_axis_to_turn_it_is_adamw(shape):
    start, *gradients = torch.from_numpy(np.random.default_rng(0).standard_normal((13, *shape)))
    ours, theirs = (moved(kind([w := start.clone()], **SETTINGS), w, gradients) for kind in (Soap, torch.optim.AdamW))
    torch.testing.assert_close(ours, theirs)


def test_it_resumes_bit_for_bit_and_outlasts_gradients_of_zero():
    weight, *gradients = torch.from_numpy(np.random.default_rng(0).standard_normal((25, 4, 200, 3), np.float32))
    moved(first := Soap([weight]), weight, [0 * weight, *gradients[:12]])
    (second := Soap([other := weight.clone()])).load_state_dict(copy.deepcopy(first.state_dict()))
    assert torch.equal(moved(first, weight, gradients[12:]), moved(second, other, gradients[12:]))


def test_entries_whose_gradient_is_masked_stay_zero():
    mask = torch.ones(5, 5).tril()
    weight, *gradients = mask * torch.from_numpy(np.random.default_rng(0).standard_normal((13, 5, 5), np.float32))
    assert torch.equal(moved(Soap([weight]), weight, gradients) != 0, mask == 1)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.bfloat16])
def test_weights_that_it_would_train_wrongly_are_refused(dtype):
    with pytest.raises(ValueError, match="Write `optimizer: AdamW`"):
        Soap([torch.ones(2, 2, dtype=dtype)])
