import pickle

import numpy as np
from hypothesis import given
from references import generators, shapes

from voxmill.volumes.box import Box
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.volume import ChunkCache, Volume


class Counting:
    def __init__(self, array):
        self.array, self.shape, self.dtype, self.reads = array, array.shape, array.dtype, 0

    def __getitem__(self, index):
        self.reads += 1
        return self.array[index].copy()


@given(shapes, generators)
def test_a_cache_changes_no_value_and_keeps_its_bound(shape, rng):
    geometry, window = Geometry("zyx"[-len(shape) :], shape, shape), Box(tuple(n // 3 for n in shape), shape)
    volumes = [Volume.of(rng.random((*channels, *shape)), geometry).crop(window) for channels in ([], [2])]
    cache = ChunkCache(int(rng.integers(1, 900)), tuple(rng.integers(1, 5, len(shape)).tolist()))
    cached = [cache.through(volume) for volume in volumes]
    for plain, through in [*zip(volumes, cached), *zip(volumes, pickle.loads(pickle.dumps(cached)))] * 3:
        box = Box.of(rng.integers(1, 7, len(shape)).tolist()).shift(rng.integers(-2, 5, len(shape)).tolist())
        np.testing.assert_array_equal(through.read(box), plain.read(box))
        assert sum(chunk.nbytes for chunk in cache.held.values()) <= cache.held.maxsize


def test_a_chunk_is_read_once_until_it_is_dropped():
    data = Counting(np.zeros((4, 12), np.uint8))
    volume = ChunkCache(32, (4, 4)).through(Volume.of(data, Geometry("yx", (1, 1), (0, 0))))
    reads = []
    for x in (0, 1, 4, 2, 8, 0, 4):
        volume.read(Box((1, x), (3, x + 2)))
        reads.append(data.reads)
    assert reads == [1, 1, 2, 2, 3, 3, 4]
