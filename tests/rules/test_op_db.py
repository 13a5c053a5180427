"""Every operation of torch's own test database, on split inputs, in both modes.

It gives one device's values and gradients, or one of our errors.
"""

from collections import Counter

import pytest

PARTS = 16
ONCE_WRONG = (
    *("transpose", "quantile", "tensor_split", "stft", "polygamma.polygamma_n_0", "gather"),
    *("addbmm", "native_batch_norm", "diagonal", "split_with_sizes_copy", "nn.functional.linear"),
)


def check(workers, choose, **options):
    """In a process of its own, which a crash ends, and whose settings the database may change."""
    pytest.importorskip("expecttest")

    def script():
        from support import op_db

        return op_db.check(choose(op_db), **options)

    [(counts, faults)] = workers(1).run(script)
    assert not faults, "\n".join(faults)
    outcomes = Counter()
    for (_, outcome), count in counts.items():
        outcomes[outcome] += count
    return outcomes


@pytest.mark.slow
def test_a_sample_of_the_operations(workers):
    outcomes = check(workers, lambda db: [*ONCE_WRONG, *db.drawn(30, seed=0)], dynamic=4, static=1)
    assert outcomes["right"] > 10 * outcomes["refused"]


def test_complex_numbers_and_integers(workers):
    names = ["linalg.lstsq.grad_oriented", "linalg.pinv", "addmv", "baddbmm"]
    assert check(workers, lambda db: names, dynamic=4, static=1, seed=1)["right"] >= 8


@pytest.mark.sweep
@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("part", range(PARTS))
def test_all_operations(workers, part, seed):
    check(workers, lambda db: list(db.OPS)[part::PARTS], dynamic=8, static=4 - 2 * seed, seed=seed)
