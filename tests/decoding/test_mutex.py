import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from references import generators, offset_lists

from voxmill.decoding.mutex_watershed import absorb_fragments, mutex_watershed


def plain_mutex_watershed(weights, offsets):
    shape = weights.shape[1:]
    segments, mutexes = np.arange(np.prod(shape)).reshape(shape), []
    for channel, *p in sorted(np.ndindex(weights.shape), key=lambda edge: -abs(weights[edge])):
        p, q = tuple(p), tuple(np.add(p, offsets[channel]))
        if not all(0 <= place < side for place, side in zip(q, shape)):
            continue
        if weights[channel, *p] < 0:
            mutexes.append((p, q))
        elif not any({segments[a], segments[b]} == {segments[p], segments[q]} for a, b in mutexes):
            segments[segments == segments[q]] = segments[p]
    return segments


@given(generators, st.sampled_from([(5, 7), (2, 4, 3)]), st.data())
def test_it_matches_a_plain_mutex_watershed(rng, shape, data):
    offsets = data.draw(offset_lists(len(shape)))
    affinities = rng.random((len(offsets), *shape))
    biases = np.reshape([0.3 if np.abs(offset).max() == 1 else 0.6 for offset in offsets], (-1, *[1] * len(shape)))
    found, expected = (
        mutex_watershed(affinities, offsets, 0.3, 0.6).ravel(),
        plain_mutex_watershed(affinities - biases, offsets).ravel(),
    )
    np.testing.assert_array_equal(found[:, None] == found, expected[:, None] == expected)
    assert set(found) == set(range(1, len(set(expected)) + 1))


def test_fragments_join_the_neighbour_on_their_side_of_the_weakest_edge():
    segments = np.array([[1, 1, 1, 2, 3, 4, 5, 5, 5]], np.uint64)
    affinities = np.array([[[1, 1, 1, 0.9, 0.8, 0.1, 0.7, 1, 1]]])
    found = absorb_fragments(segments, affinities, [(0, 1)], min_size=3)
    assert found[0, :5].tolist() == [1] * 5
    assert found[0, 6:].tolist() == [2] * 3
    np.testing.assert_array_equal(absorb_fragments(segments, affinities, [(0, 1)], min_size=99), segments)
