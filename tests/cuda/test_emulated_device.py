"""The emulated device catches what a GPU would punish. Most of its rules are checked on one too."""

import inspect

import pytest
import torch
from emulated.waits import counting_host_waits
from support.compare import check
from support.cuda import only_emulated
from support.small import Mlp, mse, start, vectors

from meshwright.ir.call import Call
from meshwright.job.simulator import simulate

pytestmark = pytest.mark.cuda

MIXED = {
    "add": lambda x: x + torch.ones(4),
    "a scalar that is written": lambda x: torch.zeros(()).add_(x.sum()),
    "cat": lambda x: torch.cat([x, torch.ones(4, 4)]),
    "mm": lambda x: x @ torch.ones(4, 4),
    "embedding": lambda x: torch.nn.functional.embedding(torch.tensor([1]), x),
    "indices": lambda x: torch.ones(4)[x[0].long()],
    "generator": lambda x: x.normal_(generator=torch.Generator()),
}
WAITS = {
    "item": lambda x: x.sum().item(),
    "bool": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "nonzero": lambda x: x.nonzero(),
    "a mask": lambda x: x[x > 0],
    "the host's indices": lambda x: x[torch.tensor([1, 2])],
    "repeat_interleave": lambda x: x[0].long().repeat_interleave(x[1].long()),
    "a tensor for a number": lambda x: x.masked_fill_(x > 0, x[0, 0].clone()),
    "a literal": lambda x: torch.tensor([1.0], device="cuda"),
    "a blocking copy": lambda x: torch.ones(4).pin_memory().cuda(),
}
WAITS_UNREPORTED_ON_A_GPU = {
    "from pageable memory": lambda x: torch.ones(4).to("cuda", non_blocking=True),
    "to pageable memory": lambda x: torch.ones(4, 4).copy_(x, non_blocking=True),
    "device": lambda x: torch.cuda.synchronize(),
    "stream": lambda x: torch.cuda.current_stream().synchronize(),
    "event": lambda x: torch.cuda.current_stream().record_event().synchronize(),
}


@pytest.fixture
def x():
    return torch.ones(4, 4, device="cuda")


@pytest.mark.parametrize("name", MIXED)
def test_mixed_devices_are_refused(name, x):
    with pytest.raises(RuntimeError, match="device"):
        MIXED[name](x)


@only_emulated
@pytest.mark.parametrize("name", WAITS | WAITS_UNREPORTED_ON_A_GPU)
def test_a_host_wait_is_counted_at_its_line(name, x):
    action = (WAITS | WAITS_UNREPORTED_ON_A_GPU)[name]
    with counting_host_waits() as waits:
        action(x)
    assert {(wait.file, wait.line) for wait in waits} == {
        (__file__, action.__code__.co_firstlineno)
    }


@only_emulated
def test_work_in_the_order_of_streams_counts_no_wait(x):
    side, weight = torch.cuda.Stream(), torch.nn.Parameter(x.clone())
    with counting_host_waits() as waits:
        with torch.cuda.stream(side):
            assert torch.cuda.current_stream() == side
            up = torch.full((4,), 2.0, pin_memory=True).to("cuda", non_blocking=True)
        torch.cuda.current_stream().wait_stream(side)
        up.record_stream(torch.cuda.current_stream())
        (weight * up * torch.tensor(3.0))[up.long()].sum().backward()
        torch.optim.AdamW([weight], fused=True).step()
        down = weight.grad.sum().to("cpu", non_blocking=True)
        done = torch.cuda.current_stream().record_event()
    assert not waits
    assert down.isnan(), "it has not arrived before the host has waited"
    done.synchronize()
    assert down.item() == 96


@only_emulated
def test_pinned_memory_that_changes_under_a_copy_is_caught():
    pinned = torch.ones(4, pin_memory=True)
    pinned.to("cuda", non_blocking=True)
    pinned += 1
    with pytest.raises(RuntimeError, match="under way"):
        torch.cuda.synchronize()


@only_emulated
def test_an_upload_on_a_side_stream_is_there_only_once_it_is_awaited():
    with torch.cuda.stream(side := torch.cuda.Stream()):
        early = side.record_event()
        up = torch.ones(4, pin_memory=True).to("cuda", non_blocking=True)
    torch.cuda.current_stream().wait_event(early)
    too_soon = up + 1
    torch.cuda.current_stream().wait_event(side.record_event())
    assert too_soon.isnan().all() and (up + 1).tolist() == [2] * 4


def test_a_product_of_16_bit_matrices_adds_to_fp32(x):
    a = torch.full((4, 257), 1 + 2**-7, dtype=torch.bfloat16, device="cuda")
    torch.addmm(x, a, a.t(), out_dtype=torch.float32, out=x)
    assert x.unique().tolist() == [1 + 257 * (1 + 2**-7) ** 2]
    assert torch.equal(torch.mm(a, a.t(), out_dtype=torch.float32) + 1, x)


def test_a_planted_wrong_device_fails_a_step(monkeypatch):
    def ones_on_the_host(self, tensors, device, *rest):
        results = evaluate(self, tensors, device, *rest)
        return [results[0] * torch.ones(1)] if self.name == "gelu" else results

    evaluate = Call.evaluate
    monkeypatch.setattr(Call, "evaluate", ones_on_the_host)
    check({"dp": 2}, Mlp, vectors(1), loss_fn=mse)
    with pytest.raises(RuntimeError, match="same device"):
        check({"dp": 2}, Mlp, vectors(1), loss_fn=mse, device="cuda")


@only_emulated
def test_a_planted_host_wait_is_found_in_a_step(monkeypatch):
    def reading(self, *arguments):
        results = evaluate(self, *arguments)
        if self.name == "gelu" and results[0].is_cuda:
            lines.append(results[0].any().item() and inspect.currentframe().f_lineno)
        return results

    def script(mesh):
        run = start(mesh)
        with counting_host_waits() as waits:
            run(vectors()[0])
        return waits

    evaluate, lines = Call.evaluate, []
    monkeypatch.setattr(Call, "evaluate", reading)
    (waits,) = simulate({"dp": 1}, script, device="cuda")
    assert waits["_local_scalar_dense", __file__, lines[0]] == len(Mlp().blocks)
