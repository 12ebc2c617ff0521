import numpy as np
import pytest
import references
from hypothesis import given
from hypothesis import strategies as st
from references import blobs, generators, shapes, voxel_sizes
from scipy.ndimage import distance_transform_edt

from voxmill.targets import signed_distance
from voxmill.targets.distances import boundary_distance


@given(shapes, generators, st.sampled_from([0, 0.02, 0.5, 1]), st.data())
def test_distances_match_a_search_through_all_faces(shape, rng, share, data):
    mask, voxel_size = rng.random(shape) < share, data.draw(voxel_sizes(len(shape)))
    np.testing.assert_allclose(signed_distance(255 * mask, voxel_size), references.distances(mask, voxel_size), 1e-6)


@given(shapes, generators, st.sampled_from([3, 9, np.inf]), st.data())
def test_only_faces_between_known_voxels_count_up_to_the_limit(shape, rng, limit, data):
    labels, known, voxel_size = blobs(shape, rng), rng.random(shape) < 0.6, data.draw(voxel_sizes(len(shape)))
    expected = references.distances(labels, voxel_size, known).clip(-limit, limit)
    np.testing.assert_allclose(boundary_distance(labels, known, voxel_size, limit), expected, 1e-6)


def test_far_distances_match_scipy_on_a_grid_of_twice_the_resolution():
    mask = np.random.default_rng(0).random((7, 60, 300)) < 1e-4
    faces = np.zeros([2 * side - 1 for side in mask.shape], bool)
    for axis in range(3):
        faces[tuple(slice(int(n == axis), None, 2) for n in range(3))] = np.diff(mask, axis=axis)
    expected = distance_transform_edt(~faces, (20, 2, 2.5))[::2, ::2, ::2] * np.where(mask, 1, -1)
    np.testing.assert_allclose(signed_distance(mask, (40, 4, 5)), expected, 1e-6)


def test_a_mask_has_no_faces_between_its_values():
    assert signed_distance([[1, 2, 0]], (1, 1)).tolist() == [[1.5, 0.5, -0.5]]
    with pytest.raises(ValueError, match="voxel_size must be positive"):
        signed_distance([[1, 0]], (1, 0))
