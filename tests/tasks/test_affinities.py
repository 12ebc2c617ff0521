import numpy as np
import pytest
import references
from hypothesis import given
from hypothesis import strategies as st
from items import expanded, target_and_weight, with_targets
from references import blobs, generators, offset_lists, shapes, voxel_sizes

from voxmill.sampling.augment import Augmentation
from voxmill.tasks.affinities import LSD_LEVELS, Affinities
from voxmill.volumes.geometry import Geometry

ONE_LEVEL = 1.01 / LSD_LEVELS


@st.composite
def cases(draw):
    shape, rng = draw(shapes), draw(generators)
    ndim = len(shape)
    task = Affinities(
        kind="affinities",
        offsets=draw(offset_lists(ndim)),
        lsds=draw(st.sampled_from([None, {"sigma": 6}, {"sigma": 6, "per_section": True}])),
        background_is_object=draw(st.booleans()),
    )
    geometry = Geometry("zyx"[-ndim:], draw(voxel_sizes(ndim)), (0,) * ndim)
    return task, blobs(shape, rng), rng.random(shape) < draw(st.sampled_from([0.8, 1])), geometry


@given(cases())
def test_stored_targets_match_the_references(case):
    task, labels, mask, geometry = case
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


@given(generators)
def test_balanced_weights_obey_the_law_too(rng):
    task = Affinities(kind="affinities", offsets=[[1, 0], [0, 1], [3, 0], [0, 3], [1, 1], [1, -1]])
    geometry, labels, mask = Geometry("yx", (1, 1), (0, 0)), blobs((7, 12), rng), rng.random((7, 12)) < 0.9
    turn = Augmentation(True, [[0, 1]]).draw_turn(2, rng)
    weight = target_and_weight(task, with_targets(task, labels, mask, geometry), turn=turn)[1]
    expected = target_and_weight(task, with_targets(task, turn.apply(labels), turn.apply(mask), geometry))[1]
    np.testing.assert_allclose(weight, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("balance", "apart", "together"),
    [("dataset", 0.5 / 0.05, 0.5 / 0.95), ("batch", 0.5 / 0.25, 0.5 / 0.75), ("none", 1, 1)],
)
def test_weights_by_hand(balance, apart, together):
    task = Affinities(kind="affinities", offsets=[[0, 1]], balance=balance)
    target, known = np.array([[[[1, 1, 1, 0, 0]]], [[[1, 1, 1, 1, 0]]]], np.float32)[:, None]
    found = expanded(task, target, known, np.array([[1, 99]]), Geometry("yx", (1, 1), (0, 0)))[1]
    np.testing.assert_allclose(found.ravel(), [together] * 3 + [apart, 0], rtol=1e-6)


def test_thick_sections_shrink_within_themselves_and_have_no_long_edge():
    geometry, labels = Geometry("zyx", (40, 4, 4), (0, 0, 0)), np.array([[[1, 1, 1, 1]], [[2, 2, 2, 3]]])
    task = Affinities(kind="affinities", offsets=[[0, 0, 1]], shrink=1)
    stored = with_targets(task, labels, labels > 0, geometry).targets["affinities"].read()
    assert stored[0, :, 0].tolist() == [[1, 1, 1, 0], [1, 0, 0, 0]]
    offsets = Affinities(kind="affinities").derive(geometry)["offsets"].value
    assert offsets == [[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 4, 0], [0, 0, 4]]
