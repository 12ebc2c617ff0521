import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from voxmill.volumes.box import Box
from voxmill.volumes.resampling import Resampling

SIDES = st.tuples(st.integers(2, 24), st.integers(2, 24))


def resampled(values, shape, smooth, block):
    resampling, result = Resampling.by(np.divide(values.shape[-2:], shape)), np.empty((2, *shape), values.dtype)
    for box in Box.of(shape).blocks(block):
        result[box.index] = resampling.read(lambda part: values[part.index], values.shape[-2:], box, smooth)
    return result


@given(SIDES, SIDES, SIDES)
def test_intensities_match_torch_in_any_blocks(old, new, block):
    """torch cuts its window at the edge where voxmill repeats the edge, so there is none to differ on."""
    values = np.zeros((2, *np.multiply(old, 5)), np.float32)
    values[:, 2 * old[0] : 3 * old[0], 2 * old[1] : 3 * old[1]] = np.random.default_rng(0).random((2, *old))
    shape = tuple(5 * side for side in new)
    expected = torch.nn.functional.interpolate(torch.from_numpy(values)[None], shape, mode="bilinear", antialias=True)
    np.testing.assert_allclose(resampled(values, shape, True, np.multiply(block, 3)), expected[0], atol=1e-4)


@given(SIDES, SIDES, SIDES)
def test_ids_are_taken_from_the_voxel_at_the_centre(old, new, block):
    ids = np.random.default_rng(0).integers(2**63, 2**64, (2, *old), np.uint64)
    y, x = ((2 * np.arange(n) + 1) * m // (2 * n) for m, n in zip(old, new))
    np.testing.assert_array_equal(resampled(ids, new, False, block), ids[:, y][:, :, x], strict=True)
