import numpy as np
import pytest
import torch

from voxmill.losses import AffinityLoss


@pytest.mark.parametrize("channels", [3, 9])
def test_the_loss_is_the_mean_of_weight_times_error(channels):
    output, target, weight = np.random.default_rng(0).random((3, 2, channels, 5, 4))
    p = 1 / (1 + np.exp(-output))
    entropy = -(target * np.log(p) + (1 - target) * np.log(1 - p))
    expected = (weight * entropy)[:, :3].mean() + (
        0.3 * (weight * (p - target) ** 2)[:, 3:].mean() if channels > 3 else 0
    )
    terms = AffinityLoss(edges=3, descriptor_weight=0.3)(*map(torch.from_numpy, (output, target, weight)))
    assert terms["loss"].item() == pytest.approx(expected)
