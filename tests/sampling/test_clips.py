import numpy as np
import pytest
from items import make_task, source_of, with_targets
from videos import VIDEO


@pytest.mark.parametrize("bends", [{}, {"rotate": 180, "elastic": True}])
@pytest.mark.parametrize("strides", [[1], [3], [1, 2, 3]])
def test_a_clip_takes_frames_at_a_stride_and_never_swaps_time_with_space(strides, bends):
    numbers = np.broadcast_to(np.arange(1, 13, dtype=np.uint64)[:, None, None], (12, 40, 40))
    task = make_task("embedding", scale=8)
    item = with_targets(task, numbers, numbers > 0, VIDEO)
    source = source_of(task, item, numbers.astype(np.float32), (4, 4, 4), batch_size=120, frame_stride=strides, **bends)
    arrays = source[1].arrays
    frames = arrays["gt"].max(axis=(2, 3)).astype(int)
    np.testing.assert_allclose(arrays["raw"][:, 0], np.broadcast_to(frames[..., None, None], (120, 4, 4, 4)), 1e-5)
    assert {tuple(steps) for steps in np.diff(frames)} == {
        (sign * stride,) * 3 for stride in strides for sign in (1, -1)
    }
    assert set(frames.flat) == set(range(1, 13))
