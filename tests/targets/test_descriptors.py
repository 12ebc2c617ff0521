from unittest.mock import patch

import h5py
import numpy as np
import pytest
import references
from hypothesis import given
from hypothesis import strategies as st
from references import blobs, generators, shapes, voxel_sizes

from voxmill.images.phantom import tissue
from voxmill.targets import local_shape_descriptors, lsd_moments
from voxmill.targets.lsds import compute_lsds
from voxmill.volumes.box import Box


@given(shapes, generators, st.sampled_from([3, 7.5, 20]), st.data())
def test_descriptors_match_a_loop_over_voxels(shape, rng, sigma, data):
    labels, voxel_size = blobs(shape, rng), data.draw(voxel_sizes(len(shape)))
    found = local_shape_descriptors(labels, sigma, voxel_size)
    assert found.shape == ({2: 6, 3: 10}[len(shape)], *shape)
    np.testing.assert_allclose(found, references.descriptors(labels, sigma, voxel_size), atol=1e-4)


@given(shapes, generators)
def test_tiles_and_boxes_change_nothing(shape, rng):
    labels = blobs(shape, rng)
    box = Box(tuple(rng.integers(0, shape).tolist()), shape)
    with patch.object(lsd_moments, "TILE_OVERHEAD", 1):
        found = compute_lsds(labels, [0.8] * len(shape), box)
    np.testing.assert_allclose(found, references.descriptors(labels, 0.8, [1] * len(shape))[box.index], atol=1e-4)


def test_sigma_may_differ_between_axes():
    labels = blobs((5, 8, 7), np.random.default_rng(0))
    expected = references.descriptors(labels, (20, 6, 9), (10, 4, 4))
    np.testing.assert_allclose(local_shape_descriptors(labels, (20, 6, 9), (10, 4, 4)), expected, atol=1e-4)


def test_neither_the_unit_nor_the_place_matters():
    labels = blobs((6, 9), np.random.default_rng(1))
    far = np.pad(labels, [(0, 0), (1000, 0)])
    in_micrometres = local_shape_descriptors(far, 0.012, (0.004, 0.004))[..., 1000:]
    np.testing.assert_allclose(in_micrometres, local_shape_descriptors(labels, 12, (4, 4)), atol=1e-6)


@pytest.mark.slow
def test_descriptors_match_lsd_lite():
    from lsd_lite import get_lsds

    labels = tissue((16, 24, 20), seed=0)[1]
    theirs = get_lsds(labels, sigma=(40, 40, 40), voxel_size=(10, 10, 10))
    np.testing.assert_allclose(local_shape_descriptors(labels, 40, (10, 10, 10)), theirs, atol=1e-3)


@pytest.mark.slow
def test_descriptors_of_real_neurons(real_data):
    with h5py.File(real_data / "fibsem/train-gt.lzf.h5") as file:
        labels = file["stack"][10:26, 30:55, 100:127]
    expected = references.descriptors(labels, 80, (10, 10, 10))
    np.testing.assert_allclose(local_shape_descriptors(labels, 80, (10, 10, 10)), expected, atol=1e-4)
