import numpy as np
import pytest

from meshwright.data.samples import Sampler, split_samples, spread
from meshwright.errors import InputError

ROWS = np.arange(10)[:, None]


@pytest.mark.parametrize(("share", "held_out"), [(0, 0), (0.001, 1), (0.2, 2), (0.99, 9)])
def test_the_last_rows_are_held_out(share, held_out):
    parts = split_samples(np.arange(43), 4, (1 - share, share, 0))
    assert list(map(len, parts)) == [10 - held_out, held_out, 0]
    assert np.concatenate([part[range(len(part))] for part in parts]).ravel().tolist() == list(
        range(40)
    )


def test_too_little_text_is_refused():
    with pytest.raises(InputError, match=r"7 tokens.*at least 8.*--seq-len"):
        split_samples(np.arange(7), 4, (0.95, 0.05, 0))


def test_spread_covers_the_range_and_repeats_nothing():
    assert spread(ROWS, 5).ravel().tolist() == [0, 2, 4, 6, 8]
    assert spread(ROWS, 50).tolist() == ROWS.tolist()
    assert len(spread(ROWS[:0], 5)) == 0


def test_a_batch_depends_on_the_seed_and_the_step_alone():
    sampler = Sampler(ROWS, 4, seed=1)
    in_order = [sampler.batch(step).tolist() for step in range(1, 9)]
    assert [sampler.batch(step).tolist() for step in range(8, 0, -1)] == in_order[::-1]
    assert Sampler(ROWS, 4, seed=1).batch(7).tolist() == in_order[6]
    assert Sampler(ROWS, 4, seed=2).batch(7).tolist() != in_order[6]


@pytest.mark.parametrize("batch_size", [4, 20])
def test_each_epoch_holds_each_row_once_in_a_new_order(batch_size):
    sampler = Sampler(ROWS, batch_size, seed=0)
    drawn = np.concatenate([sampler.batch(step) for step in range(1, 6)]).ravel().tolist()
    assert sorted(drawn[:10]) == sorted(drawn[10:20]) == list(range(10))
    assert drawn[:10] != drawn[10:20]
