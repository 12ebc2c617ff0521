import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from voxmill.sampling.event_batches import Order

arguments = st.tuples(
    st.lists(st.integers(1, 20), min_size=1, max_size=12).map(np.array),
    st.integers(1, 9),
    st.integers(0, 5),
    st.integers(0, 200),
)


def rows(order, iterations):
    return np.concatenate([order(iteration, range(order.batch_size)) for iteration in iterations])


@given(arguments)
def test_each_epoch_has_each_row_once(arguments):
    order = Order(*arguments)
    epochs = rows(order, range(1, 3 * order.rows // order.batch_size + 2))[: 3 * order.rows].reshape(3, -1)
    assert (np.sort(epochs) == np.arange(order.rows)).all()


@given(arguments, st.integers(1, 40))
def test_a_batch_depends_neither_on_earlier_ones_nor_on_who_shares_it(arguments, iteration):
    size = arguments[1]
    shared = [row for part in (range(size // 2), range(size // 2, size)) for row in Order(*arguments)(iteration, part)]
    assert rows(Order(*arguments), range(1, iteration + 1))[-size:].tolist() == shared


def test_without_a_pool_the_rows_stay_in_order():
    assert rows(Order(np.array([2, 3]), 2, 0, 0), range(1, 5)).tolist() == [0, 1, 2, 3, 4, 0, 1, 2]


def test_batches_mix_files_and_differ_with_epoch_and_seed():
    one, other = (rows(Order(np.full(400, 16), 64, seed, 2048), range(1, 201)).reshape(2, 100, 64) for seed in (0, 1))
    of_first_file = (one < 3200).mean(axis=2)
    assert ((of_first_file > 0.05) & (of_first_file < 0.95)).mean() > 0.95
    assert max((one[0] == one[1]).mean(), (one == other).mean()) < 0.01
