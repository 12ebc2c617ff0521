import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from voxmill.sampling.augment import Intensity

RAW = np.random.default_rng(0).standard_normal((2, 50, 12, 12), np.float32)


def changed(count=20, **settings):
    results = np.array([Intensity(**settings).change(RAW, np.random.default_rng(seed)) for seed in range(count)])
    assert results.dtype == np.float32
    return results


@pytest.mark.parametrize("per_section", [False, True])
def test_contrast_and_brightness_change_by_channel_or_by_section(per_section):
    results = changed(scale=0.3, shift=0.5, per_section=per_section)
    factors = results.std(axis=(3, 4)) / RAW.std(axis=(2, 3))
    shifts = results.mean(axis=(3, 4)) - factors * RAW.mean(axis=(2, 3))
    assert 0.25 < np.abs(factors - 1).max() < 0.301
    assert 0.4 < np.abs(shifts).max() < 0.501
    assert (factors.std(axis=2) > 0.01).all() == (factors.std(axis=2) > 0.01).any() == per_section


def test_gamma_keeps_the_range_and_bends_the_middle():
    unit = (changed(gamma=1)[:, 0] - RAW[0].min()) / np.ptp(RAW[0])
    exponents = np.log(np.median(unit, axis=(1, 2, 3))) / np.log((np.median(RAW[0]) - RAW[0].min()) / np.ptp(RAW[0]))
    np.testing.assert_allclose([unit.min(), unit.max()], [0, 1], atol=1e-6)
    assert 0.499 < exponents.min() < 0.7 < 1.4 < exponents.max() < 2.001
    assert not Intensity(gamma=1).change(np.zeros((1, 3, 3), np.float32), np.random.default_rng(0)).any()


def test_noise_and_blur_stay_within_their_bounds():
    assert 0.4 < (changed(noise=0.5) - RAW).std(axis=(1, 2, 3, 4)).max() < 0.51
    spreads, most = changed(blur=[0, 1, 1]).std(axis=(1, 2, 3, 4)), gaussian_filter(RAW, [0, 0, 1, 1]).std()
    assert most <= spreads.min() < 1.2 * most


def test_sections_go_missing_or_faint():
    contrast = changed(missing=0.1, faint=0.3).std(axis=(3, 4)) / RAW.std(axis=(2, 3))
    shares = [np.isclose(contrast, level, atol=1e-4).mean() for level in (0, 0.1, 1)]
    assert shares == pytest.approx([0.1, 0.27, 0.63], abs=0.04)
