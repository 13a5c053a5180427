"""The peak that MFU is a share of, on a clock that the test moves."""

from types import SimpleNamespace

import pytest
import torch

from meshwright.train import meters
from meshwright.train.config import RunConfig


@pytest.mark.parametrize("fastest", ["aten", "onednn"])
def test_a_processors_peak_is_that_of_its_fastest_kernel(monkeypatch, fastest):
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = clock.perf_counter = lambda: clock.now

    def product(kernel, a, b):
        clock.now += 2 * len(a) ** 3 / (200e9 if kernel == fastest else 80e9)
        return a

    monkeypatch.setattr(meters, "time", clock)
    monkeypatch.setattr(meters.products, "candidates", lambda dtype: ["aten", "onednn"])
    monkeypatch.setattr(meters.products, "product", product)
    found = meters.peak_flops(RunConfig(model="llama2-7b"), torch.device("cpu"))
    assert found == pytest.approx(200e9)
