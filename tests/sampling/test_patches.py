import itertools
from dataclasses import replace

import numpy as np
import pytest
from items import make_task, source_of, with_targets
from references import blobs

from voxmill.sampling.augment import Augmentation
from voxmill.sampling.normalisation import Normalisation
from voxmill.targets import affinities
from voxmill.tasks.affinities import Affinities
from voxmill.training.dataloader import load_batches
from voxmill.training.expansion import batch_on_host
from voxmill.volumes.flip_transpose import FlipTranspose
from voxmill.volumes.geometry import Geometry

GEOMETRY = Geometry("zyx", (8, 4, 4), (0, 0, 100))
TASK = Affinities(kind="affinities", offsets=[[1, 0, 0], [0, 1, 0], [0, 2, -1]])


def source(shape, patch, batch_size=3, margin=None, **augment):
    """Raw is the labels themselves, so that it shows whether the two were turned alike."""
    labels = blobs(shape, np.random.default_rng(0)) % 5 + 1
    item = with_targets(TASK, labels, labels > 0, GEOMETRY)
    return source_of(TASK, item, labels, patch, margin, batch_size, **augment)


@pytest.mark.parametrize("shape", [(9, 14, 11), (3, 5, 20)], ids=["larger", "smaller than the patch"])
def test_raw_labels_and_targets_lie_on_one_another(shape):
    patches = source(shape, (4, 6, 8))
    for iteration in range(1, 20):
        batch = batch_on_host(patches[iteration])
        assert batch["raw"].shape == (3, 1, 4, 6, 8)
        for raw, gt, mask, target, weight in zip(*(batch[n] for n in ("raw", "gt", "mask", "target", "weight"))):
            assert mask.sum() in ({4 * 6 * 8} if shape[0] > 4 else {3 * 5 * 8, 3 * 5 * 6})
            np.testing.assert_array_equal(raw[0] * mask, gt)
            assert not weight[:, ~mask].any()
            within = affinities(mask, TASK.offsets) == 1
            assert weight[within].all()
            np.testing.assert_array_equal(target[within], affinities(gt, TASK.offsets)[within])


def test_inputs_have_a_margin_around_the_targets():
    patches = source((9, 14, 11), (4, 6, 8), margin=(1, 2, 3))
    for iteration in range(1, 20):
        batch = batch_on_host(patches[iteration])
        assert batch["raw"].shape == (3, 1, 6, 10, 14)
        np.testing.assert_array_equal(batch["again"], batch["raw"])
        np.testing.assert_array_equal(batch["raw"][:, 0, 1:-1, 2:-2, 3:-3], batch["gt"])
        assert batch["mask"][:, 1:-1, 2:-2, 3:-3].all()


def test_a_sample_depends_on_seed_iteration_and_position_alone():
    three, five = (source((9, 14, 11), (4, 6, 8), size, noise=0.2, rotate=90) for size in (3, 5))
    for batch, iteration in zip(load_batches(three, range(7, 10), workers=2), range(7, 10), strict=True):
        for name, array in batch.arrays.items():
            np.testing.assert_array_equal(array, five[iteration].arrays[name][:3])
    raws = [
        three[7].arrays["raw"][0],
        three[7].arrays["raw"][1],
        three[8].arrays["raw"][0],
        replace(three, seed=4)[7].arrays["raw"][0],
    ]
    assert len({raw.tobytes() for raw in raws}) == 4


def test_every_allowed_turn_is_drawn_and_no_other():
    rng = np.random.default_rng(0)
    turns = {Augmentation(True, TASK.swappable(GEOMETRY)).draw_turn(3, rng) for _ in range(300)}
    assert len(turns) == 16
    assert {turn.order for turn in turns} == {(0, 1, 2), (0, 2, 1)}


def test_validation_patches_cover_the_item_from_within():
    batches = source((9, 14, 11), (4, 6, 8)).patches.tiling(batch_size=4, most=99)
    corners = {place.geometry.offset for batch in batches for place in batch.places}
    assert corners == {(8 * z, 4 * y, 100 + 4 * x) for z in (0, 4, 5) for y in (0, 6, 8) for x in (0, 3)}


def test_statistics_of_unequal_parts_add_up():
    raw = np.random.default_rng(0).normal([[[1e6]], [[3]]], [[[2]], [[0]]], (2, 10, 9))
    merged = Normalisation.merge(Normalisation.of(part, 2) for part in np.split(raw, [1, 4], axis=1))
    np.testing.assert_allclose([merged.mean, merged.std], [raw.mean((1, 2)), raw.std((1, 2))], atol=1e-9)
    assert not merged.apply(raw, 2)[1].any()


@pytest.mark.parametrize("largest", [200, 2**16, 2**64 - 1])
@pytest.mark.parametrize("kind", ["affinities", "distance", "one_hot"])
def test_narrowed_labels_give_the_same_batches(kind, largest):
    settings = {
        "affinities": {"offsets": TASK.offsets, "lsds": {"sigma": 6}},
        "distance": {"scale": 8},
        "one_hot": {"classes": {"low": [1], "high": [largest, 2**63]}},
    }
    task = make_task(kind, **settings[kind])
    labels = np.array([0, 1, largest - 1, largest], np.uint64)[blobs((9, 14, 11), np.random.default_rng(0)) % 4]
    item = with_targets(task, labels, labels >= 0, GEOMETRY)
    wide, narrow = (source_of(task, it, labels > 1, (4, 6, 8), None, 8, rotate=90)[1] for it in (item, item.narrowed()))
    assert narrow.arrays["gt"].itemsize == {200: 1, 2**16: 4, 2**64 - 1: 8}[largest]
    assert narrow.arrays["target"].itemsize == (2 if kind == "distance" else 1)
    assert narrow.arrays["weight"].nbytes <= narrow.arrays["target"].size
    np.testing.assert_array_equal(batch_on_host(narrow)["gt"], wide.arrays["gt"], strict=True)
    for name, array in batch_on_host(wide).items():
        np.testing.assert_array_equal(batch_on_host(narrow)[name], array, strict=True)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_large_volumes_are_copied_as_small_ones_are(order):
    channels = np.random.default_rng(0).integers(0, 2, (11, 60, 66, 70), np.uint8)
    turn = FlipTranspose(order, (True, False, True))
    expected = np.flip(channels.transpose(0, *np.add(order, 1)), (1, 3))
    np.testing.assert_array_equal(turn.copy(channels), expected)
    as_bits = np.empty(expected.shape, np.uint8)
    turn.copy_binary(list(channels), out=as_bits)
    np.testing.assert_array_equal(as_bits, expected)
