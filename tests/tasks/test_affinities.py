from dataclasses import replace

import numpy as np
import pytest
import references
from hypothesis import given, settings
from hypothesis import strategies as st
from references import IDS, blobs, generators, offset_lists, shapes, voxel_sizes

from voxmill.sampling.augment import Augmentation
from voxmill.sampling.item import Item
from voxmill.tasks.affinities import LSD_LEVELS, Affinities
from voxmill.volumes.box import Box
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.turn import Turn
from voxmill.volumes.volume import Volume

ONE_LEVEL = 1.01 / LSD_LEVELS


@st.composite
def cases(draw):
    shape, rng = draw(shapes), draw(generators)
    ndim = len(shape)
    task = Affinities(
        kind="affinities",
        offsets=draw(offset_lists(ndim)),
        lsds=draw(st.sampled_from([None, {"sigma": 6}, {"sigma": 6, "per_section": True}])),
        shrink=draw(st.integers(0, 2)),
        background_is_object=draw(st.booleans()),
        balance=draw(st.sampled_from(["dataset", "none"])),
    )
    geometry = Geometry("zyx"[-ndim:], draw(voxel_sizes(ndim)), (0,) * ndim)
    return task, blobs(shape, rng), rng.random(shape) < draw(st.sampled_from([0.8, 1])), geometry, rng


def with_targets(task, labels, mask, geometry, region=None):
    region = region or Box.of(labels.shape)
    item = Item.of(Volume.of(labels, geometry).crop(region), Volume.of(mask, geometry).crop(region))
    stored = task.targets(item, item.labels.box)
    return replace(item, targets={name: Volume.of(values, geometry) for name, values in stored.items()})


def target_and_weight(task, item, box=None, turn=None):
    counts = task.count({name: volume.read() for name, volume in item.targets.items()})
    target, known = task.patch(item, box or item.labels.box, turn or Turn.identity(item.geometry.ndim))
    return target, task.weights(target[None], known[None], counts, item.geometry)[0]


@given(cases())
def test_stored_targets_match_the_references(case):
    task, labels, mask, geometry, _ = case
    task = task.model_copy(update={"shrink": 0})
    stored = with_targets(task, labels, mask, geometry).targets
    foreground = np.ones(labels.shape, bool) if task.background_is_object else None
    values, known = references.edges(labels, task.offsets, mask, foreground)
    np.testing.assert_array_equal(stored["affinities"].read(), values)
    np.testing.assert_array_equal(stored["known"].read(), known)
    if task.lsds:
        if task.lsds.per_section and labels.ndim == 3:
            expected = np.stack([references.descriptors(s, 6, geometry.voxel_size[1:]) for s in labels * mask], axis=1)
        else:
            expected = references.descriptors(labels * mask, 6, geometry.voxel_size)
        np.testing.assert_allclose(stored["lsds"].read() / LSD_LEVELS, expected, atol=ONE_LEVEL)


@settings(max_examples=300)
@given(cases())
def test_the_augmentation_law(case):
    """Turning stored targets and weights gives what the turned labels give, in any patch."""
    task, labels, mask, geometry, rng = case
    turn = Augmentation(True, task.swappable(geometry), 0, 0).draw_turn(labels.ndim, rng)
    box = Box.of(rng.integers(1, 8, labels.ndim).tolist()).shift(rng.integers(-2, 5, labels.ndim).tolist())
    target, weight = target_and_weight(task, with_targets(task, labels, mask, geometry), box, turn)

    spans = [
        (labels.shape[axis] - box.stop[axis], labels.shape[axis] - box.start[axis])
        if flip
        else (box.start[axis], box.stop[axis])
        for axis, flip in zip(turn.order, turn.mirrored)
    ]
    turned = with_targets(task, turn.apply(labels), turn.apply(mask), geometry)
    expected, known = task.patch(turned, Box(*zip(*spans)), Turn.identity(labels.ndim))
    edges = len(task.offsets)
    np.testing.assert_array_equal(target[:edges], expected[:edges])
    np.testing.assert_allclose(target[edges:], expected[edges:], atol=ONE_LEVEL)
    np.testing.assert_array_equal(weight > 0, known > 0)


@given(generators)
def test_balanced_weights_obey_the_law_too(rng):
    task = Affinities(kind="affinities", offsets=[[1, 0], [0, 1], [3, 0], [0, 3], [1, 1], [1, -1]])
    geometry, labels, mask = Geometry("yx", (1, 1), (0, 0)), blobs((7, 12), rng), rng.random((7, 12)) < 0.9
    turn = Augmentation(True, [[0, 1]], 0, 0).draw_turn(2, rng)
    weight = target_and_weight(task, with_targets(task, labels, mask, geometry), turn=turn)[1]
    expected = target_and_weight(task, with_targets(task, turn.apply(labels), turn.apply(mask), geometry))[1]
    np.testing.assert_allclose(weight, expected, rtol=1e-6)


@given(cases())
def test_targets_do_not_depend_on_the_blocks(case):
    task, labels, mask, geometry, rng = case
    item = with_targets(task, labels, mask, geometry)
    for box in item.labels.box.blocks(rng.integers(2, 6, labels.ndim).tolist()):
        for name, values in task.targets(item, box).items():
            np.testing.assert_allclose(values.astype(int), item.targets[name].read(box), atol=name == "lsds")


@given(cases())
def test_labels_outside_the_mask_and_region_are_never_read(case):
    task, labels, mask, geometry, rng = case
    region = Box(tuple(side // 3 for side in labels.shape), labels.shape)
    usable = np.zeros_like(mask)
    usable[region.index] = mask[region.index]
    turn = Augmentation(True, task.swappable(geometry), 0, 0).draw_turn(labels.ndim, rng)
    before, after = (
        target_and_weight(task, with_targets(task, these, mask, geometry, region), turn=turn)
        for these in (labels, np.where(usable, labels, rng.choice(IDS, labels.shape)))
    )
    np.testing.assert_array_equal(before, after)


@pytest.mark.parametrize(
    ("balance", "apart", "together"),
    [("dataset", 0.5 / 0.05, 0.5 / 0.95), ("batch", 0.5 / 0.25, 0.5 / 0.75), ("none", 1, 1)],
)
def test_weights_by_hand(balance, apart, together):
    task = Affinities(kind="affinities", offsets=[[0, 1]], balance=balance)
    target, known = np.array([[[[1, 1, 1, 0, 0]]], [[[1, 1, 1, 1, 0]]]], np.float32)[:, None]
    found = task.weights(target, known, np.array([[1, 99]]), Geometry("yx", (1, 1), (0, 0)))
    np.testing.assert_allclose(found.ravel(), [together] * 3 + [apart, 0], rtol=1e-6)


def test_thick_sections_shrink_within_themselves_and_have_no_long_edge():
    geometry, labels = Geometry("zyx", (40, 4, 4), (0, 0, 0)), np.array([[[1, 1, 1, 1]], [[2, 2, 2, 3]]])
    task = Affinities(kind="affinities", offsets=[[0, 0, 1]], shrink=1)
    stored = with_targets(task, labels, labels > 0, geometry).targets["affinities"].read()
    assert stored[0, :, 0].tolist() == [[1, 1, 1, 0], [1, 0, 0, 0]]
    offsets = Affinities(kind="affinities").derive(geometry)["offsets"].value
    assert offsets == [[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 4, 0], [0, 0, 4]]
