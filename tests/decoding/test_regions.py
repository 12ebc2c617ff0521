import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from references import generators, shapes
from scipy import ndimage
from skimage.morphology import local_maxima, reconstruction

from voxmill.decoding.regions import seeded_watershed


@given(shapes, generators, st.sampled_from([0.05, 0.2, 0.6]))
def test_each_object_is_one_piece_around_one_of_scikit_images_prominent_peaks(shape, rng, prominence):
    distance, foreground = np.pad(rng.random(shape), 1), np.pad(rng.random(shape) < 0.8, 1)
    heights, faces = np.where(foreground, distance, -9), ndimage.generate_binary_structure(len(shape), 1)
    levelled = reconstruction(heights - prominence, heights, footprint=faces)
    seeds, count = ndimage.label(local_maxima(levelled, connectivity=1) & foreground)
    found = seeded_watershed(foreground, distance, prominence)
    np.testing.assert_array_equal(found != 0, foreground)
    peaks = [found[peak] for peak in ndimage.maximum_position(distance, seeds, range(1, count + 1))] if count else []
    assert sorted(peaks) == list(range(1, found.max() + 1))
    assert all(ndimage.label(found == id_)[1] == 1 for id_ in peaks)


def test_a_plateau_is_one_object():
    assert seeded_watershed(np.ones((5, 7), bool), np.ones((5, 7)), prominence=0.1).max() == 1
