import h5py
import numpy as np
import pytest
from hypothesis import given
from references import IDS, blobs, generators
from skimage.metrics import adapted_rand_error, variation_of_information

from voxmill.metrics.instances import DENSE, dense_scores
from voxmill.volumes.ids import Overlaps


@given(generators)
def test_scores_match_scikit_image(rng):
    truth, found = blobs((9, 14), rng), blobs((9, 14), rng)
    truth[0] = 0
    scores = dict(zip(DENSE.names, dense_scores(Overlaps.of(truth, found))))
    truth, found = np.searchsorted(IDS, truth), np.searchsorted(IDS, found)
    split, merge = variation_of_information(truth, found, ignore_labels=[0])
    error = adapted_rand_error(truth, found)[0]
    assert scores == pytest.approx(
        {"voi_split": split, "voi_merge": merge, "voi": split + merge, "adapted_rand_error": error}
    )


@pytest.mark.slow
def test_galas_own_segmentation(real_data):
    with (
        h5py.File(real_data / "fibsem/test-gt.lzf.h5") as truth,
        h5py.File(real_data / "fibsem/test-seg4.lzf.h5") as found,
    ):
        scores = dict(zip(DENSE.names, dense_scores(Overlaps.of(truth["stack"][:], found["stack"][:]))))
    expected = {"voi_split": 0.2342, "voi_merge": 0.3950, "voi": 0.6292, "adapted_rand_error": 0.1238}
    assert scores == pytest.approx(expected, abs=1e-4)
