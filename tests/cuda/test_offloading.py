"""Offloading frees a CUDA device's memory by what is predicted, and changes no number."""

import gc
from functools import partial

import pytest
import torch
from support.compare import adamw, assert_tensors_match, check, on_one_device
from support.cuda import COMPILED, only_emulated
from support.small import Mlp, mse, start, vectors
from support.zoo import tiny_model, token_batch

import meshwright as mw
from meshwright.api.preview import Predictor
from meshwright.api.specification import Specification
from meshwright.backends.async_copies import Copy
from meshwright.backends.cuda.backend import CudaBackend
from meshwright.job.simulator import simulate
from meshwright.layout.mesh import Mesh
from meshwright.predict.hardware import named
from meshwright.runtime import offloaded_activations
from meshwright.train.trainer.ema import DECAY, EMA, attach_ema

pytestmark = pytest.mark.cuda
BOTH = {"offload_optimizer": True, "offload_activations": True}
on_device = partial(simulate, device="cuda")


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(CudaBackend, "fill_elements", 32)


def peak_bytes(model, batch, **options):
    """The measured peak, the prediction, and the weights after two steps."""
    strategy = mw.Strategy(compile=False, **options)
    predictor = Predictor.of(Specification(model, adamw(model), mse, None, strategy), batch)
    preview = predictor.preview(Mesh.of({"dp": 1}), strategy, hardware=named("h100"))

    def script(mesh):
        torch.cuda.synchronize()
        gc.collect()
        before = torch.cuda.memory_allocated()
        run = mw.distribute(model, adamw(model), batch, mesh, loss_fn=mse, strategy=strategy)
        run(batch)
        torch.cuda.reset_peak_memory_stats()
        run(batch)
        return torch.cuda.max_memory_allocated() - before, run.full_state_dict()

    ((measured, weights),) = on_device({"dp": 1}, script)
    return measured, predictor.predict(preview, named("h100")), weights


@only_emulated
@pytest.mark.parametrize(
    ("field", "width", "rows", "share"),
    [("offload_optimizer", 96, 4, 0.6), ("offload_activations", 16, 2048, 0.45)],
)
def test_the_device_holds_less_by_what_is_predicted(field, width, rows, share):
    found = {}
    for is_on in False, True:
        model, (batch,) = Mlp(blocks=12, width=width), vectors(1, rows, width)
        measured, predicted, _ = found[is_on] = peak_bytes(model, batch, **{field: is_on})
        assert predicted.peak_memory_bytes == pytest.approx(measured, rel=0.02)
    (before, kept, weights), (after, offloaded, same) = found.values()
    assert after < share * before
    assert offloaded.host_memory_bytes >= 0.9 * (before - after) > kept.host_memory_bytes == 0
    assert offloaded.step_seconds >= kept.step_seconds
    torch.testing.assert_close(same, weights, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"dp": 2, "tp": 2}, {"sharding_stage": 3, "recompute": "full"}),
        ({"pp": 2}, {"micro_batches": 4, "compile": COMPILED}),
    ],
)
def test_a_run_that_offloads_equals_one_device(sizes, options):
    batches = [token_batch(4, 16, seed) for seed in range(2)]
    check(sizes, tiny_model, batches, device="cuda", make_optimizer=adamw, **BOTH, **options)


@only_emulated
@pytest.mark.parametrize("field", BOTH)
def test_a_copy_that_is_not_awaited_would_be_found(field, monkeypatch):
    monkeypatch.setattr(Copy, "finish", lambda copy: None)
    monkeypatch.setattr(Copy, "__del__", lambda copy: None)
    model, batches = partial(Mlp, blocks=4), vectors(2, 64)
    with pytest.raises(AssertionError):
        check({"dp": 1}, model, batches, device="cuda", loss_fn=mse, **{field: True})


def test_later_micro_batches_and_steps_pin_no_more_memory(monkeypatch):
    pinned, allocate = [], offloaded_activations.host_tensor
    monkeypatch.setattr(
        offloaded_activations, "host_tensor", lambda *a: pinned.append(a) or allocate(*a)
    )
    counts = []
    for parts in 1, 4:
        options = {"loss_fn": mse, "offload_activations": True, "micro_batches": parts}
        check(
            {"dp": 1}, partial(Mlp, blocks=4), vectors(parts, 64 * parts), device="cuda", **options
        )
        counts.append(len(pinned) - sum(counts))
    assert 0 < counts[1] <= counts[0]


@pytest.mark.parametrize("offloads", [(True, True), (True, False), (False, True)])
def test_a_checkpoint_resumes_on_another_mesh(offloads, small_pieces, tmp_path):
    batches = vectors(4)

    def first(mesh):
        run = start(mesh, adamw, sharding_stage=1, offload_optimizer=offloads[0])
        for batch in batches[:2]:
            run(batch)
        run.save(tmp_path)

    def second(mesh):
        run = start(mesh, adamw, offload_optimizer=offloads[1])
        run.load(tmp_path)
        for batch in batches[2:]:
            run(batch)
            run.set_state_dict(run.state_dict())
        return run.full_state_dict()

    on_device({"dp": 3}, first)
    for weights in on_device({"tp": 2}, second):
        assert_tensors_match(weights, on_one_device(Mlp, batches, adamw, mse).weights)


@only_emulated
def test_loading_a_checkpoint_does_not_bring_the_state_to_the_device(tmp_path):
    def script(mesh):
        model, (batch,) = Mlp(width=96), vectors(1, 4, 96)
        strategy = mw.Strategy(compile=False, offload_optimizer=True)
        run = mw.distribute(model, adamw(model), batch, mesh, loss_fn=mse, strategy=strategy)
        run(batch)
        run.save(tmp_path)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run.load(tmp_path)
        return torch.cuda.max_memory_allocated() - before

    assert on_device({"dp": 1}, script)[0] < 96 * 96 * 4


@pytest.mark.parametrize("sizes", [{"dp": 1}, {"dp": 2, "tp": 2}])
def test_the_user_reads_and_writes_the_state_and_hooks_keep_theirs(sizes, small_pieces):
    def script(mesh, offloads):
        made = []

        def make_optimizer(model):
            made.append(torch.optim.AdamW([{"params": model.parameters(), DECAY: 0.5}]))
            attach_ema(made[0])
            return made[0]

        stage = int(len(sizes) > 1)
        run = start(mesh, make_optimizer, sharding_stage=stage, offload_optimizer=offloads)
        seen, weight = [], made[0].param_groups[0]["params"][0]
        for batch in vectors():
            run(batch)
            state = made[0].state[weight]
            assert (state["exp_avg"].is_cpu, state[EMA].is_cuda) == (offloads, True)
            seen += [state["exp_avg_sq"].clone().cpu(), state["exp_avg"].norm().cpu()]
            state["exp_avg"].mul_(0.5)
            state["exp_avg_sq"][0] = 1
        return [*seen, state[EMA].clone().cpu()], run.full_state_dict()

    ours, plain = (on_device(sizes, partial(script, offloads=on)) for on in (True, False))
    torch.testing.assert_close(ours, plain)
