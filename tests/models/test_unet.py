import numpy as np
import pytest
import torch

from voxmill.models.levels import Levels, isotropic_pooling
from voxmill.models.receptive_field import ReceptiveField, predict_blocks
from voxmill.models.unet import UNet
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.volume import Volume

NETWORKS = [
    Levels.of((4, 4), isotropic_pooling((4, 4), 4)),
    Levels.of((4, 4), [[3, 2], [1, 3]]),
    Levels.of((4, 4), []),
    Levels.of((4, 4), [[2, 2]], stride=(4, 2)),
    Levels.of((4, 4, 4), isotropic_pooling((4, 4, 4), 2)),
    Levels.of((40, 4, 4), isotropic_pooling((40, 4, 4), 3)),
]


def network(levels):
    """With positive weights, so that no ReLU hides a dependence."""
    torch.manual_seed(0)
    unet = UNet(1, 2, 2, levels).eval()
    for weights in unet.parameters():
        if weights.ndim > 1:
            weights.data = weights.data.abs() / weights.data[0].abs().sum()
    return unet


@pytest.mark.parametrize("levels", NETWORKS)
def test_the_stated_context_is_how_far_an_input_reaches(levels):
    unet = network(levels)
    for axis, (context, step) in enumerate(zip(unet.context, unet.step)):
        reaches = []
        for phase in range(step):
            shape, place = list(unet.step), (context // step + 2) * step + phase
            shape[axis] = 2 * (place - phase) + step
            raw = torch.zeros(1, 1, *shape)
            raw.select(2 + axis, place).fill_(torch.nan)
            touched = unet(raw).isnan().movedim(2 + axis, 0).flatten(1).any(1).nonzero()
            reaches.append((touched - place).abs().max().item())
        assert max(reaches) == context


@pytest.mark.parametrize("levels", NETWORKS)
def test_blocks_leave_no_seams(levels):
    unet, ndim = network(levels), len(levels.step)
    raw = np.random.default_rng(0).random((7, 23, 18)[-ndim:], np.float32)
    volume = Volume.of(raw, Geometry("zyx"[-ndim:], (1,) * ndim, (0,) * ndim))

    receptive_field = ReceptiveField(unet.step, (0,) * ndim, (1,) * ndim, unet.step, unet.context)

    def forward(box, kept):
        output = unet(torch.from_numpy(volume.read_with_context(box))[None, None])[0]
        return output[kept.relative_to(box).index].detach().numpy()

    def predict(block):
        result = np.full((2, *raw.shape), np.nan)
        for box, values in predict_blocks(forward, volume.box, block, receptive_field):
            result[box.index] = values
        assert np.isfinite(result).all()
        return result

    np.testing.assert_allclose(predict((4, 9, 7)[-ndim:]), predict(raw.shape), atol=1e-6)


def test_thick_sections_are_not_pooled_but_are_looked_across():
    levels = Levels.of((50, 4.6, 4.6), isotropic_pooling((50, 4.6, 4.6), 3))
    assert levels.step == (1, 4, 4)
    assert levels.kernels == ((1, 3, 3), (3, 3, 3), (3, 3, 3))
