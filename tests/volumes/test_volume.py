import numpy as np
from hypothesis import given
from references import generators

from voxmill.volumes.box import Box
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.volume import Volume


@given(generators)
def test_reading_past_the_window_is_numpys_padding(rng):
    data, window = rng.random((2, 7, 5)), Box((2, 1), (5, 5))
    volume = Volume.of(data, Geometry("yx", (2, 3), (10, 20))).crop(window)
    box = Box.of(rng.integers(1, 15, 2).tolist()).shift(rng.integers(-12, 9, 2).tolist())
    padded, margin = box.shift((30, 30)), [(0, 0), (30, 30), (30, 30)]

    assert volume.geometry.offset == (14, 23)
    np.testing.assert_array_equal(volume.read(box), np.pad(data[window.index], margin)[padded.index])
    np.testing.assert_array_equal(
        volume.read_mirrored(box), np.pad(data[window.index], margin, "symmetric")[padded.index]
    )
    expected = np.pad(data, margin, "symmetric")[padded.shift(window.start).index]
    np.testing.assert_array_equal(volume.read_with_context(box), expected)
