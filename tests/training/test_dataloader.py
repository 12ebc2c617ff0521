import multiprocessing
import os
from contextlib import closing

import numpy as np
import psutil
import pytest

from voxmill.sampling.batch import Batch
from voxmill.training.dataloader import load_batches


class Uneven:
    """Its batches differ in size and type, and some are far larger than the first."""

    def __getitem__(self, iteration):
        rng = np.random.default_rng(iteration)
        arrays = {
            "odd": rng.integers(0, 255, (1, 7), np.uint8),
            "growing": rng.random((1, 100 * 10 ** (iteration % 3))),
            "transposed": rng.random((3, 4), np.float32).T,
            "strided": rng.random((4, 6))[:, ::2],
            "empty": np.zeros((1, 0)),
        }
        return Batch(arrays, [iteration])


@pytest.mark.parametrize(("workers", "count"), [(1, 9), (3, 9), (3, 2), (2, 1), (2, 0)])
def test_batches_that_are_kept_stay_as_they_were_made(workers, count):
    iterations = range(3, 3 + count)
    batches = list(load_batches(Uneven(), iterations, workers))
    assert [batch.places for batch in batches] == [[iteration] for iteration in iterations]
    for batch, iteration in zip(batches, iterations):
        for name, array in Uneven()[iteration].arrays.items():
            np.testing.assert_array_equal(batch.arrays[name], array, strict=True)
            assert batch.arrays[name].flags.aligned
            assert batch.arrays[name].flags.writeable


def test_memory_is_used_again_but_not_while_a_view_of_it_is_left():
    sizes = []

    def allocate(size):
        sizes.append(size)
        return np.empty(size, np.uint8)

    for batch in load_batches(Uneven(), range(40), 2, allocate):
        if batch.places == [5]:
            kept = batch.split(1)[0].arrays["odd"][0, 2:]
    assert len(sizes) <= 4
    np.testing.assert_array_equal(kept, Uneven()[5].arrays["odd"][0, 2:])


class Large:
    def __init__(self):
        self.data = np.ones(2**27, np.uint8)

    def __getitem__(self, iteration):
        total = self.data.sum()
        return Batch(
            {"total": np.array([total]), "own": np.array([psutil.Process().memory_full_info().uss])}, [os.getpid()]
        )


def test_workers_share_the_data_whatever_pythons_default(monkeypatch):
    # From Python 3.14 on, this is the default.
    monkeypatch.setattr(
        multiprocessing.context._default_context, "_actual_context", multiprocessing.get_context("forkserver")
    )
    with closing(load_batches(Large(), range(3), 1)) as batches:
        *_, batch = batches
    assert batch.places != [os.getpid()]
    assert batch.arrays["total"] == 2**27
    assert batch.arrays["own"] < 2**26
