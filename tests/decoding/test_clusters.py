import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from references import clusters_by_loop, generators, shapes
from videos import perfect, renaming

from voxmill.decoding.clusters import Foreground
from voxmill.decoding.embeddings import EmbeddingSpace


@settings(max_examples=150)
@given(shapes, generators, st.integers(0, 2), st.sampled_from([0.05, 0.3, 5]), st.sampled_from([0.3, 0.01]))
def test_the_grid_changes_nothing(shape, rng, free, spread, leftovers):
    recentre = int(rng.integers(3))
    ndim, steps = len(shape), rng.uniform(0.05, 0.5, len(shape))
    offsets, others = rng.normal(0, spread, (ndim, *shape)), rng.normal(0, 0.1, (free, *shape))
    bandwidths, (seediness, foreground) = rng.normal(0, 1.5, offsets.shape), rng.random((2, *shape))
    prediction = np.array([*offsets, *others, *bandwidths, seediness, foreground], np.float32)
    found = Foreground(prediction, EmbeddingSpace(steps, [0.3] * free), 0.3).clusters(0.6, 0, leftovers, recentre)

    inside = foreground > 0.3
    points = np.concatenate([offsets[:, inside] + np.argwhere(inside).T * steps[:, None], others[:, inside]])
    precisions = np.concatenate([10 * np.exp(bandwidths[:, inside]), np.full((free, inside.sum()), 0.3**-2)])
    np.testing.assert_array_equal(
        found[inside], clusters_by_loop(points, precisions, seediness[inside], 0.6, leftovers, recentre)
    )
    assert not found[~inside].any()


def test_there_is_no_cap_on_the_objects():
    y, x = np.indices((600, 600))
    prediction = np.array([1 - y % 3, 1 - x % 3, *np.ones((4, 600, 600))], np.float32)
    assert (
        len(renaming(Foreground(prediction, EmbeddingSpace((1, 1)), 0.5).clusters(0.5), y // 3 * 200 + x // 3))
        == 40_000
    )


def test_a_small_cluster_goes_to_a_neighbour_or_to_none():
    """The fifth voxel seeds first, and is so narrow that it takes no other."""
    prediction = perfect(np.array([[1, 1, 1, 1, 2, 0, 0, 0, 3]]), (0.02, 0.02))
    prediction[2:4, 0, 4], prediction[4, 0] = 9, [0.9, 0.9, 0.9, 0.9, 1, 0, 0, 0, 0.8]
    foreground = Foreground(prediction, EmbeddingSpace((0.02, 0.02)), 0.5)
    assert foreground.clusters(0.5).tolist() == [[2, 2, 2, 2, 1, 0, 0, 0, 3]]
    assert foreground.clusters(0.5, min_size=2).tolist() == [[1, 1, 1, 1, 1, 0, 0, 0, 0]]


def test_values_that_are_not_finite_do_no_harm():
    prediction = perfect(np.array([[1, 1, 1, 0, 2, 2]]), (1, 1))
    prediction[1, 0, 0], prediction[3, 0, 1], prediction[0, 0, 5] = np.inf, -np.inf, np.nan
    prediction[4, 0, :2] = 0
    found = Foreground(prediction, EmbeddingSpace((1, 1)), 0.5).clusters(0.5)[0]
    assert found[0] == 0
    assert 0 < found[1] == found[2] != found[4] == found[5]
