"""On the device too, a bitwise run has the same bits on every layout."""

from functools import partial

import pytest
import torch
from support.bits import assert_same_bits, history
from support.cuda import COMPILED
from support.zoo import tiny_model, token_batch

from meshwright.job.simulator import simulate

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def deterministic_for_one_test():
    yield
    torch.use_deterministic_algorithms(False)


def test_a_pipeline_with_zero_has_the_bits_of_one_device():
    batches = [token_batch(4, 16, seed, ragged=True, padded=True) for seed in range(2)]
    options = {"precision": "bf16", "compile": COMPILED}
    script = partial(history, make_model=tiny_model, batches=batches, **options)
    on_gpu = partial(simulate, device="cuda")
    found = on_gpu({"pp": 2, "dp": 2}, partial(script, sharding_stage=2))
    assert_same_bits(found, on_gpu({"dp": 1}, script)[0])
    assert torch.are_deterministic_algorithms_enabled()
