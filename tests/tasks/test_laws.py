"""What holds for every task on images."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from items import make_task, target_and_weight, with_targets
from references import IDS, blobs, generators, offset_lists, shapes, voxel_sizes

from voxmill.sampling.augment import Augmentation
from voxmill.tasks import kinds, task_class
from voxmill.tasks.affinities import LSD_LEVELS
from voxmill.volumes.box import Box
from voxmill.volumes.geometry import Geometry

ON_IMAGES = [kind for kind in kinds() if task_class(kind).data == "images"]


def settings_of(kind, ndim):
    classes = st.sampled_from([None, {"low": [0, 1], "high": [2**53 + 1, 2**64 - 1]}])
    switch, balance = st.booleans(), st.sampled_from(["dataset", "none"])
    distance = {"classes": classes, "scale": st.sampled_from([2.2, 3.5]), "inner": switch, "mask_distances": switch}
    lsds = st.sampled_from([None, {"sigma": 6}, {"sigma": 6, "per_section": True}])
    edges = {"offsets": offset_lists(ndim), "lsds": lsds, "shrink": st.integers(0, 2), "background_is_object": switch}
    by_kind = {
        "affinities": edges | {"balance": balance},
        "distance": distance,
        "embedding": {"scale": st.just(20)},
        "hot_distance": distance,
        "one_hot": {"classes": classes, "background": switch, "balance": balance},
        "zeros": {"channels": st.integers(1, 3)},
    }
    return st.fixed_dictionaries(by_kind[kind])


@st.composite
def cases(draw):
    shape, rng, kind = draw(shapes), draw(generators), draw(st.sampled_from([*ON_IMAGES, "affinities"]))
    ndim = len(shape)
    task = make_task(kind, **draw(settings_of(kind, ndim)))
    geometry = Geometry("zyx"[-ndim:], draw(voxel_sizes(ndim)), (0,) * ndim)
    return task, blobs(shape, rng), rng.random(shape) < draw(st.sampled_from([0.8, 1])), geometry, rng


@settings(max_examples=500)
@given(cases())
def test_the_augmentation_law(case):
    """Turning stored targets and weights gives what the turned labels give, in any patch."""
    task, labels, mask, geometry, rng = case
    turn = Augmentation(True, task.swappable(geometry)).draw_turn(labels.ndim, rng)
    box = Box.of(rng.integers(1, 8, labels.ndim).tolist()).shift(rng.integers(-2, 5, labels.ndim).tolist())
    target, weight = target_and_weight(task, with_targets(task, labels, mask, geometry), box, turn)

    spans = [
        (labels.shape[axis] - box.stop[axis], labels.shape[axis] - box.start[axis])
        if flip
        else (box.start[axis], box.stop[axis])
        for axis, flip in zip(turn.order, turn.mirrored)
    ]
    turned = with_targets(task, turn.apply(labels), turn.apply(mask), geometry)
    expected, known = target_and_weight(task, turned, Box(*zip(*spans)))
    assert target.shape == weight.shape == (len(task.target_names(geometry)), *turn.apply(np.empty(box.shape)).shape)
    np.testing.assert_allclose(target, expected, atol=1.01 / LSD_LEVELS if getattr(task, "lsds", None) else 1e-4)
    np.testing.assert_array_equal(weight > 0, known > 0)


@settings(max_examples=150)
@given(cases())
def test_targets_do_not_depend_on_the_blocks(case):
    """Descriptors are sums of floats, which may round to the next of their levels."""
    task, labels, mask, geometry, rng = case
    item = with_targets(task, labels, mask, geometry)
    for box in item.labels.box.blocks(rng.integers(2, 6, labels.ndim).tolist()):
        for name, values in task.targets(item, box).items():
            np.testing.assert_allclose(values.astype(int), item.targets[name].read(box), 0, atol=name == "lsds")


@settings(max_examples=150)
@given(cases())
def test_the_context_is_enough(case):
    task, labels, mask, geometry, rng = case
    voxel = Box.of([1] * labels.ndim).shift(rng.integers(0, labels.shape).tolist())
    around = voxel.grow(task.context(geometry)) & Box.of(labels.shape)
    whole, part = (with_targets(task, labels, mask, geometry, region) for region in (None, around))
    for name, stored in whole.targets.items():
        found = part.targets[name].read(voxel.relative_to(around))
        np.testing.assert_allclose(found.astype(int), stored.read(voxel), 0, atol=name == "lsds")


@settings(max_examples=150)
@given(cases())
def test_labels_outside_the_mask_and_region_are_never_read(case):
    task, labels, mask, geometry, rng = case
    region = Box(tuple(side // 3 for side in labels.shape), labels.shape)
    usable = np.zeros_like(mask)
    usable[region.index] = mask[region.index]
    turn = Augmentation(True, task.swappable(geometry)).draw_turn(labels.ndim, rng)
    before, after = (
        target_and_weight(task, with_targets(task, these, mask, geometry, region), turn=turn)
        for these in (labels, np.where(usable, labels, rng.choice(IDS, labels.shape)))
    )
    np.testing.assert_array_equal(before, after)
    assert not before[1][:, ~turn.apply(mask[region.index])].any()
