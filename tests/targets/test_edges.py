import numpy as np
import pytest
import references
from hypothesis import given
from hypothesis import strategies as st
from references import blobs, generators, offset_lists, shapes
from scipy import ndimage

from voxmill.targets import affinities
from voxmill.targets.labels import interior


@given(shapes, generators, st.data())
def test_affinities_match_a_loop_over_voxels(shape, rng, data):
    labels, offsets = blobs(shape, rng), data.draw(offset_lists(len(shape)))
    np.testing.assert_array_equal(affinities(labels, offsets), references.edges(labels, offsets)[0])


def test_one_channel_is_dropped_and_several_are_refused():
    assert affinities(np.ones((1, 3, 4), int), [(0, 1)]).shape == (1, 3, 4)
    with pytest.raises(ValueError, match="one channel"):
        affinities(np.ones((2, 3, 4), int), [(0, 1)])


@given(shapes, generators, st.integers(1, 3), st.booleans())
def test_shrinking_is_scipys_erosion_of_each_object(shape, rng, steps, within_sections):
    labels, axes = blobs(shape, rng), [not within_sections] + [True] * (len(shape) - 1)
    cross = ndimage.generate_binary_structure(len(shape), 1)
    cross[[0, 2]] &= axes[0]
    eroded = [ndimage.binary_erosion(labels == n, cross, steps, border_value=1) for n in np.unique(labels)]
    np.testing.assert_array_equal(interior(labels, np.ones(shape, bool), steps, axes), np.any(eroded, axis=0))


def test_objects_do_not_shrink_away_from_the_mask():
    labels, mask = np.array([[1, 1, 1, 0, 0]]), np.array([[True, True, True, False, False]])
    np.testing.assert_array_equal(interior(labels, mask, 2, [True, True]), mask)
