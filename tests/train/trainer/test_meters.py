"""The peak that MFU is a share of, on a clock that the test moves."""

from types import SimpleNamespace

import pytest
import torch

from meshwright.train.config_loader import load_run_config
from meshwright.train.trainer import meters


@pytest.fixture
def peak_of(monkeypatch):
    """Takes the FLOPs a second that a kernel reaches at a given time."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(meters, "time", clock)
    monkeypatch.setattr(meters, "_measured_flops", meters._measured_flops.__wrapped__)
    monkeypatch.setattr(meters.matmul, "candidates", lambda dtype: ["aten", "onednn"])

    def peak_of(speed):
        def product(kernel, a, b):
            clock.now += 2 * len(a) ** 3 / speed(kernel, clock.now)
            return a

        monkeypatch.setattr(meters.matmul, "product", product)
        return meters.peak_flops(load_run_config(None, {"model": "llama2-7b"}), torch.device("cpu"))

    return peak_of


@pytest.mark.parametrize("fastest", ["aten", "onednn"])
def test_a_processors_peak_is_that_of_its_fastest_kernel(peak_of, fastest):
    found = peak_of(lambda kernel, now: 200e9 if kernel == fastest else 80e9)
    assert found == pytest.approx(200e9)


@pytest.mark.parametrize("slow", [100e9, 1e8], ids=["a busy moment", "a cold first call"])
def test_a_slow_start_does_not_lower_the_peak(peak_of, slow):
    assert peak_of(lambda kernel, now: slow if now < 0.1 else 200e9) == pytest.approx(200e9)
