"""The arrangement of a step's examples in rows, and their order over the steps."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from meshwright.data.chat.packing import Packer
from meshwright.data.chat.selection import Epochs

LENGTHS = st.lists(st.integers(2, 700), min_size=1, max_size=40)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(LENGTHS, st.none() | st.integers(1, 8), st.booleans())
def test_each_item_is_in_one_row_that_it_fits(lengths, pieces, is_tight):
    rows, length = Packer(1000, pieces, is_tight).arrange(lengths)
    assert sorted(item for row in rows for item in row) == list(range(len(lengths)))
    fullest = max(sum(lengths[item] for item in row) for row in rows)
    assert all(rows) and fullest <= length <= min(1000, fullest * 1.125 + 8)
    if pieces and not is_tight:
        assert len(rows) % pieces == 0 or len(rows) == len(lengths)
    if pieces and is_tight:
        assert (rows, length) == Packer(1000, 1, True).arrange(lengths)


def test_uneven_examples_leave_little_padding_in_few_shapes():
    steps = np.random.default_rng(0).lognormal(5.5, 0.8, (300, 32)).clip(8, 4096).astype(int)
    found = [Packer(4096, 4).arrange(lengths.tolist()) for lengths in steps]
    assert steps.sum() / sum(each.positions for each in found) > 0.9
    assert len({(len(rows), length) for rows, length in found}) <= 20


def test_each_epoch_takes_each_example_once_in_an_order_of_the_seed_alone():
    def order(batch_size, seed, epoch):
        epochs = Epochs(10, batch_size, seed)
        steps = range(epoch * epochs.steps_each + 1, (epoch + 1) * epochs.steps_each + 1)
        return np.concatenate([epochs.places(step) for step in steps]).tolist()

    assert sorted(order(4, 0, 1)) == list(range(10))
    assert order(4, 0, 1) == order(3, 0, 1) and order(4, 1, 1) != order(4, 0, 1) != order(4, 0, 0)
    assert [len(Epochs(10, 4, 0).places(step)) for step in range(1, 5)] == [4, 4, 2, 4]
