"""A thread that has been waited for is gone or idle, so it cannot abort the interpreter's exit."""

import gc
import subprocess
import sys
import time

import pytest
import torch
from support import small
from torch.overrides import TorchFunctionMode

import meshwright as mw
from meshwright import threads
from meshwright.job.simulator import simulate

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and pins to a core")


class SlowToFree(TorchFunctionMode):
    """Once entered and not left, only torch's thread-local storage holds it."""

    def __init__(self, freed):
        super().__init__()
        self.freed = freed

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))

    def __del__(self):
        time.sleep(0.05)
        self.freed.append(True)


def test_a_thread_gives_its_result_or_raises_its_error():
    with torch.no_grad():
        assert threads.run(torch.is_grad_enabled)
    with pytest.raises(ZeroDivisionError):
        threads.run(lambda: 1 / 0)


@on_linux
def test_what_torch_keeps_for_a_thread_is_freed_before_the_wait_ends():
    freed = []
    simulate({"dp": 2}, lambda _: SlowToFree(freed).__enter__() and None)
    assert len(freed) == 2


def test_the_threads_of_micro_batches_keep_no_mode_of_their_step():
    def script(mesh):
        model, freed = small.Mlp(), []
        run = mw.distribute(
            model,
            small.sgd(model),
            small.vectors()[0],
            mesh,
            loss_fn=small.mse,
            strategy=mw.Strategy(micro_batches=2),
            mode="dynamic",
        )
        with SlowToFree(freed):
            run(small.vectors()[0])
        gc.collect()
        return freed

    assert simulate({"dp": 1}, script) == [[True]]


SCRIPT = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import torch
import meshwright as mw

model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 8))
batch = torch.randn(4, 8)
run = mw.distribute(
    model,
    torch.optim.SGD(model.parameters(), lr=0.1),
    batch,
    mw.init_mesh(dp=1),
    loss_fn=lambda output, batch: (output - batch).square().mean(),
    strategy=mw.Strategy(micro_batches=2),
    mode="dynamic",
)
run(batch)
"""


@on_linux
@pytest.mark.slow
def test_a_script_with_micro_batches_exits_cleanly_on_one_core():
    runs = (subprocess.run([sys.executable, "-c", SCRIPT], timeout=300) for _ in range(50))
    assert [done.returncode for done in runs] == [0] * 50
