"""A dense step only queues work for its device: the host never waits for it."""

from contextlib import contextmanager, nullcontext
from functools import partial

import emulated
import pytest
import torch
from emulated.waits import counting_host_waits
from support.compare import adamw
from support.cuda import COMPILED, only_emulated
from support.zoo import tiny_model, token_batch
from train.in_process import checkpoints, logged, train, warned

import meshwright as mw
from meshwright.backends.async_copies import Download
from meshwright.backends.cuda.backend import CudaBackend
from meshwright.dynamic.lockstep import FIRST_STEPS
from meshwright.job.simulator import simulate

pytestmark = pytest.mark.cuda
DROPOUT = dict.fromkeys(("resid_pdrop", "embd_pdrop"), 0.1)
gpt2 = partial(tiny_model, "gpt2", pad_token_id=None, **DROPOUT)
CASES = {
    "one device": ({"dp": 1}, tiny_model, {"precision": "bf16"}),
    "cp, bf16": ({"cp": 2}, partial(tiny_model, num_key_value_heads=1), {"precision": "bf16"}),
    "dropout": ({"dp": 1}, gpt2, {}),
    "dp x tp, ZeRO-3": ({"dp": 2, "tp": 2}, tiny_model, {"sharding_stage": 3}),
    "pp x cp, ZeRO-1": ({"pp": 2, "cp": 2}, tiny_model, {"sharding_stage": 1, "micro_batches": 2}),
    "offloaded state": ({"dp": 1}, tiny_model, {"offload_optimizer": True}),
}


@contextmanager
def no_host_wait():
    if emulated.is_on():
        with counting_host_waits() as waits:
            yield
        assert not waits
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def steps_without_a_wait(case, mode, loss_fn=lambda output, batch, weight: output.loss * weight):
    sizes, make_model, options = CASES[case]

    def script(mesh):
        # Given a mask, the model's own code reads it, and dynamic mode runs that code in each step.
        batches = [token_batch(4, 16, seed, padded=mode == "static") for seed in range(3)]
        model = make_model()
        compile = COMPILED and case == "one device"
        strategy = mw.Strategy(**options, clip_grad_norm=1.0, compile=compile)
        run = mw.distribute(
            model, adamw(model), batches[0], mesh, loss_fn=loss_fn, strategy=strategy, mode=mode
        )
        for _ in range(FIRST_STEPS if mode == "dynamic" else 1):  # These compare plain tensors.
            run(batches[0], weight=1.0)
        mesh.transport.largest(0)
        with no_host_wait() if mesh.is_main else nullcontext():
            mesh.transport.largest(0)
            losses = [run(batch, weight=0.5) for batch in batches[1:]]
            mesh.transport.largest(0)
        mesh.transport.largest(0)
        return [loss.item() for loss in losses]

    return simulate(sizes, script, device="cuda")


def test_chunks_of_logits_and_tiles_of_attention_need_no_wait(monkeypatch):
    monkeypatch.setattr(CudaBackend, "masked_rows", 4)
    monkeypatch.setattr(CudaBackend, "chunk_rows", 24)
    monkeypatch.setitem(CASES, "large", ({"tp": 2}, partial(tiny_model, vocab_size=1030), {}))
    first, second = steps_without_a_wait("large", "static")
    assert first == second


@pytest.mark.parametrize("mode", ["static", "dynamic"])
@pytest.mark.parametrize("case", CASES)
def test_a_dense_step_has_no_host_wait(case, mode):
    for losses in steps_without_a_wait(case, mode):
        assert all(2 < loss < 4 for loss in losses)  # half of about log(257)


def test_fp8_and_offloaded_activations_need_no_wait(monkeypatch):
    options = {"precision": "fp8", "offload_activations": True, "micro_batches": 2}
    monkeypatch.setitem(CASES, "both", ({"tp": 2}, tiny_model, options))
    first, second = steps_without_a_wait("both", "static")
    assert first == second and all(2 < loss < 4 for loss in first)


def test_a_planted_host_wait_is_found():
    def loss_fn(output, batch, weight):
        return output.loss * float(weight)

    with pytest.raises((AssertionError, RuntimeError), match=r"_local_scalar_dense at|synchroniz"):
        steps_without_a_wait("one device", "dynamic", loss_fn)


@only_emulated
def test_the_trainer_reads_each_step_only_when_the_next_is_queued(
    tiny_folder, tmp_path, monkeypatch
):
    order, call, wait = [], mw.DistModel.__call__, Download.wait

    def calling(run, batch):
        with no_host_wait():
            order.append("queue")
            return call(run, batch)

    monkeypatch.setattr(mw.DistModel, "__call__", calling)
    monkeypatch.setattr(Download, "wait", lambda self: order.append("read") or wait(self))
    keys = {"steps": 6, "save_every": 4, "do_eval": False, "peak_tflops": 67}
    events = train(model=str(tiny_folder), out=tmp_path, **keys)
    assert " ".join(order) == "queue read queue queue read queue read read queue queue read read"
    assert logged(tmp_path, "step") == [1, 2, 3, 4, 5, 6] and checkpoints(tmp_path) == [4, 6]
    assert "In bf16, the" in warned(events) and "--precision bf16" in warned(events)
