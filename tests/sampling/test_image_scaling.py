import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scenes import balls
from videos import VIDEO

from voxmill.sampling import normalisation
from voxmill.sampling.normalisation import BRIGHTEST, ImageScaling, measure_ranges
from voxmill.volumes.box import Box
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.volume import Volume

FLAT = Geometry("yx", (1, 1), (0, 0))
RAW, LABELS = balls((96, 96))


def scaling_of(raw):
    return ImageScaling.fit([measure_ranges(Volume.of(raw, FLAT))])


def scaled(raw, trained_on=RAW):
    return scaling_of(trained_on).apply(Volume.of(raw, FLAT)).read()


def noise(mean, std, shape=(200, 200)):
    return np.random.default_rng(1).normal(mean, std, shape)


@given(st.floats(1e-6, 1e6), st.floats(-100, 100))
def test_gain_and_offset_change_nothing(gain, offset):
    np.testing.assert_allclose(scaled((RAW.astype(np.float64) + offset) * gain), scaled(RAW), atol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "gain", "offset"), [("u1", 255, 0), ("u2", 4095, 100), ("i2", 900, -3000), ("u4", 1000, 2**31)]
)
def test_the_type_changes_nothing_but_for_rounding(dtype, gain, offset):
    stored = np.rint(RAW.astype(np.float64) * gain + offset).astype(dtype)
    np.testing.assert_allclose(scaled(stored), scaled(RAW), atol=0.015)


def test_hot_pixels_leave_the_others_as_they_are():
    is_hot = np.random.default_rng(0).random(RAW.shape) < 0.01
    found = scaled(np.where(is_hot, 65535, RAW))
    np.testing.assert_allclose(found[~is_hot], scaled(RAW)[~is_hot], atol=0.02)
    assert (found[is_hot] == BRIGHTEST).all()


def test_the_noise_is_estimated_beside_edges_and_hot_pixels():
    raw = np.kron(np.eye(2), np.ones((150, 150))) * 500 + noise(100, 7, (300, 300))
    raw[::17, ::23] = 65535
    assert measure_ranges(Volume.of(raw, FLAT))[0].noise == pytest.approx(7, rel=0.06)


@pytest.mark.parametrize(
    "field",
    [noise(100, 5), noise(3, 0.3).round(), np.random.default_rng(0).poisson(0.02, (200, 200)), np.full((50, 50), 7)],
    ids=["gaussian", "rounded", "few photons", "constant"],
)
@pytest.mark.parametrize("trained_on", [RAW, 1 - RAW], ids=["dark background", "bright background"])
def test_an_empty_field_looks_like_the_background_of_training(field, trained_on):
    background, found = scaled(trained_on, trained_on)[LABELS == 0], scaled(field, trained_on)
    assert np.median(found) == pytest.approx(np.median(background), abs=0.05)
    assert found.std() < 0.14


def test_one_object_in_a_wide_field_is_as_bright_as_many():
    field = noise(0.2, 0.003, (900, 900))
    field[400:416, 400:416] += 0.5 * (LABELS[:16, :16] != 0)
    assert np.median(scaled(field)[field > 0.5]) == pytest.approx(1, abs=0.05)


def test_the_fill_around_a_stitched_image_plays_no_part():
    raw = RAW + 5
    np.testing.assert_allclose(scaled(np.pad(raw, 30))[30:-30, 30:-30], scaled(raw), atol=0.02)


@pytest.mark.parametrize("cut", [0.3, 0.45])
def test_a_background_that_is_clipped_to_zero_is_no_fill(cut):
    found = scaled(np.clip(RAW - cut, 0, None))
    assert (np.median(found[LABELS == 0]), np.median(found[LABELS != 0])) == pytest.approx((0, 1), abs=0.15)


def test_each_channel_is_scaled_on_its_own():
    colour = np.stack([RAW, 1000 * RAW + 7])
    one, other = scaled(colour, colour)
    np.testing.assert_allclose(one, other, atol=1e-4)


def test_a_video_that_bleaches_keeps_its_brightness():
    video = Volume.of(np.stack([100 + 1000 * 0.6**frame * RAW for frame in range(6)]), VIDEO)
    later = video.crop(Box((2, 0, 0), (6, 96, 96)))
    for volume in (scaling_of(RAW).apply(later), scaling_of(RAW).apply(later, held=later.in_memory())):
        np.testing.assert_allclose(volume.read(), np.broadcast_to(scaled(RAW), (4, 96, 96)), atol=1e-3)


@pytest.mark.parametrize("is_sampled", [False, True])
def test_regions_of_a_volume_share_its_range(monkeypatch, is_sampled):
    if is_sampled:
        monkeypatch.setitem(normalisation.TILE, 2, (12, 12))
    uneven = Volume.of(RAW * np.linspace(1, 3, 96), FLAT)
    whole, box = scaling_of(RAW).apply(uneven).read(), Box((5, 60), (40, 96))
    region = uneven.crop(box)
    np.testing.assert_array_equal(scaling_of(RAW).apply(region).read(), whole[box.index])
    np.testing.assert_array_equal(scaling_of(RAW).apply(region, held=region.in_memory()).read(), whole[box.index])
