import numpy as np
import torch
from torch import nn

from voxmill.training.optimization import AVERAGING, WeightEMA, copy_state


def mixed_model():
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Linear(2, 2).double())
    model.register_buffer("mask", torch.full((3, 2), -torch.inf).triu().T)
    return model.to(memory_format=torch.channels_last)


@torch.no_grad()
def test_each_float_is_averaged_and_counters_and_infinities_are_taken_as_they_are():
    torch.manual_seed(0)
    model = mixed_model()
    ema = WeightEMA(model)
    expected = {name: value.numpy().copy() for name, value in model.state_dict().items()}
    for step in range(1, 6):
        share = AVERAGING / (step - 1 + AVERAGING)
        for name, value in model.state_dict().items():
            value += torch.randint_like(value, 1, 9)
            if value.is_floating_point():
                with np.errstate(invalid="ignore"):
                    moved = (1 - share) * expected[name] + share * value.numpy()
                expected[name] = np.where(value.isinf(), value, moved)
            else:
                expected[name] = value.numpy().copy()
        ema.update(step)
    assert list(ema.values) == list(expected)
    for name, value in ema.values.items():
        assert not value.requires_grad
        np.testing.assert_allclose(value, expected[name], rtol=1e-5, strict=True)


def test_a_copy_of_a_state_keeps_its_values_when_the_model_changes():
    torch.manual_seed(0)
    state = mixed_model().state_dict()
    expected = {name: value.clone() for name, value in state.items()}
    copied = copy_state(state | {"extra": [1], "sparse": torch.eye(2).to_sparse()})
    for value in state.values():
        value.fill_(7)
    assert copied.pop("extra") == [1]
    assert torch.equal(copied.pop("sparse").to_dense(), torch.eye(2))
    torch.testing.assert_close(copied, expected, rtol=0, atol=0, check_stride=True)
