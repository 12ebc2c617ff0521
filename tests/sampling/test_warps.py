import numpy as np
import pytest
from hypothesis import given
from items import make_task, source_of, target_and_weight, with_targets
from references import blobs, generators, shapes
from scipy.ndimage import map_coordinates

from voxmill.sampling.interpolation import Places
from voxmill.training.expansion import batch_on_host
from voxmill.volumes.box import Box
from voxmill.volumes.geometry import Geometry

ALL = {"rotate": 180, "scale": 0.3, "elastic": {"spacing": 40, "jitter": 5}, "warp_share": 1}
TASKS = [
    make_task("affinities", offsets=[[1, 0, 0], [0, 2, -1], [0, 0, 3]], lsds={"sigma": 5}, shrink=1, balance="none"),
    make_task("hot_distance", classes={"some": [1, 7]}, scale=4, mask_distances=True, balance="none"),
    make_task("one_hot", classes={"some": [1, 7], "others": [0]}),
]


def sources_of_voxels(voxel_size, axes="zyx", side=14, **augment):
    """For some samples, the place in the item of each voxel, in world units."""
    task, geometry = make_task("zeros"), Geometry(axes[-len(voxel_size) :], voxel_size, (0,) * len(voxel_size))
    shape = (40,) * len(voxel_size)
    mask = np.zeros(shape, bool)
    mask[(20,) * len(shape)] = True
    raw = np.moveaxis(np.moveaxis(np.indices(shape), 0, -1) * voxel_size, -1, 0).astype(np.float32)
    item, settings = with_targets(task, mask.astype(np.uint64), mask, geometry), {"mirror": False, "swap": False}
    source = source_of(task, item, raw, (side,) * len(shape), batch_size=40, **settings | augment)
    return source[1].arrays["raw"]


@given(shapes, generators)
def test_interpolation_matches_scipy(shape, rng):
    coordinates, origin = rng.uniform(-4, 4, (len(shape), *shape)).astype(np.float32), (7,) * len(shape)
    places, values = Places(coordinates, origin), rng.random((2, *[16] * len(shape)), np.float32)
    expected = [map_coordinates(channel, coordinates + 7, order=1) for channel in values]
    np.testing.assert_allclose(places.linear(values[places.box.index]), expected, atol=1e-5)
    ids, box = blobs(values.shape[1:], rng), Box.of([4] * len(shape)).shift([6] * len(shape))
    inside = np.zeros_like(ids)
    inside[box.index] = ids[box.index]
    np.testing.assert_array_equal(places.nearest(ids[box.index], box), inside[*np.rint(coordinates + 7).astype(int)])


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.kind)
@pytest.mark.parametrize("voxel_size", [(4, 4, 4), (10, 4, 4)])
def test_a_warp_that_moves_nothing_gives_the_stored_targets(task, voxel_size):
    rng, geometry = np.random.default_rng(0), Geometry("zyx", voxel_size, (0, 0, 0))
    labels, mask = blobs((9, 14, 17), rng), rng.random((9, 14, 17)) < 0.97
    setup = task, with_targets(task, labels, mask, geometry), rng.random(labels.shape), (4, 6, 8), (1, 2, 3), 20
    plain, warped = (source_of(*setup, **augment)[1] for augment in ({}, {"rotate": 1e-9, "warp_share": 1}))
    assert plain.places == warped.places
    for name, array in batch_on_host(plain).items():
        np.testing.assert_allclose(
            batch_on_host(warped)[name], array, atol=4e-3 if name == "target" else 1e-4, err_msg=name
        )


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.kind)
def test_warped_targets_are_those_of_the_warped_labels(task):
    rng, geometry = np.random.default_rng(0), Geometry("zyx", (10, 4, 4), (0, 0, 0))
    labels = np.kron(blobs((12, 15, 15), rng), np.ones((1, 2, 2), np.uint64))
    raw = np.searchsorted(np.unique(labels), labels)
    item = with_targets(task, labels, rng.random(labels.shape) < 0.99, geometry)
    batch = batch_on_host(source_of(task, item, raw, (8, 20, 20), misaligned_sections=0.2, **ALL)[1])
    inner = Box.of((8, 20, 20)).grow([-side for side in task.context(geometry)]).index
    for gt, mask, again, *found in zip(*(batch[name] for name in ("gt", "mask", "again", "target", "weight"))):
        expected = target_and_weight(task, with_targets(task, gt, mask, geometry))
        np.testing.assert_allclose(np.array(found)[inner], np.array(expected)[inner], atol=4e-3)
        assert (np.unique(labels)[again[0]] == gt)[mask].mean() > 0.999


@pytest.mark.parametrize("voxel_size", [(4, 9), (4, 5, 6), (40, 4, 5)])
def test_rotation_and_scaling_keep_shapes_in_the_world(voxel_size):
    places, thick = sources_of_voxels(voxel_size, side=4, rotate=30, scale=0.5, warp_share=1), voxel_size[0] == 40
    ndim = len(voxel_size)
    corner = places[:, :, *[0] * ndim]
    steps = [places[:, :, *unit] - corner for unit in np.eye(ndim, dtype=int)]
    matrices = np.stack(steps, axis=-1) / voxel_size
    if thick:
        np.testing.assert_allclose([matrices[:, 0], matrices[:, :, 0]], np.tile([1, 0, 0], (2, 40, 1)), atol=1e-4)
        matrices = matrices[:, 1:, 1:]
    factors = np.linalg.det(matrices) ** (1 / (ndim - thick))
    rotations = matrices / factors[:, None, None]
    np.testing.assert_allclose(rotations @ rotations.mT - np.eye(ndim - thick), 0, atol=1e-3)
    angles = np.degrees(np.arccos(((np.trace(rotations, axis1=1, axis2=2) - (ndim - thick - 2)) / 2).clip(-1, 1)))
    assert 25 < angles.max() < 30.1
    assert 1 / 1.501 < factors.min() < 0.75 < 1.35 < factors.max() < 1.501


def test_elastic_warps_are_smooth_and_alike_in_all_frames():
    places = sources_of_voxels((1, 1, 1), "tyx", elastic={"spacing": 8, "jitter": 1}, warp_share=1)
    steps = np.diff(places[:, 2], axis=-1)
    assert 0.02 < steps.std() < 0.2
    assert np.abs(np.diff(steps, axis=-1)).max() < 0.1
    np.testing.assert_allclose(np.diff(places[:, 1:], axis=2), 0, atol=0.02)
    np.testing.assert_allclose(np.diff(places[:, 0], axis=1), 1, atol=1e-5)


def test_only_a_share_is_warped():
    places = sources_of_voxels((1, 1), rotate=90, warp_share=0.25)
    assert 4 < (places != np.rint(places)).any(axis=(1, 2, 3)).sum() < 17


def test_sections_slip_by_whole_voxels():
    places = sources_of_voxels((40, 4, 4), side=6, misaligned_sections=0.2, misalignment=8)
    slips = np.diff(places[:, 1:], axis=2)
    np.testing.assert_allclose(slips - slips[..., :1, :1], 0, atol=1e-4)
    assert {-8, -4, 0, 4, 8} <= set(np.unique(slips)) <= set(range(-16, 17, 4))
    assert 0.1 < slips.any(axis=(1, 3, 4)).mean() < 0.4
