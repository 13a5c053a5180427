"""What makes a step faster or smaller changes no number."""

import sys
from functools import partial

import pytest
import torch
from support.compare import adamw, assert_tensors_match, check, on_mesh, sgd
from support.diffusion import DIFFUSION, latent_batch, tiny_dit
from support.small import EAGER, Mlp, mse, start, vectors
from support.zoo import tiny_model, token_batch

import meshwright as mw
from meshwright.api import distribute
from meshwright.backends import matmul
from meshwright.backends.cpu import matmul_tuning
from meshwright.job.simulator import simulate
from meshwright.program.program import Accumulate, Compute
from meshwright.runtime import inductor
from meshwright.runtime.step_hooks import on_shares

BATCHES = [token_batch(4, 12, seed, ragged=True) for seed in range(2)]


@pytest.fixture
def as_if_compiled(monkeypatch):
    """The Program of a compiled run, without the wait for Inductor."""
    monkeypatch.setattr(inductor, "is_worth_compiling", lambda graph: False)


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setattr(matmul, "_SMALLEST_FOR_ONEDNN", 1)
    return lambda name: monkeypatch.setattr(distribute, "choose_kernel", lambda *_: name)


def program(run):
    return run._engine.compiled()[1]


def kept_bytes(run):
    """Of what the steps before the first gradient have made, and later ones read."""
    steps = [step.instruction for step in program(run).steps]
    turn = next(i for i, each in enumerate(steps) if isinstance(each, Accumulate))
    later = {slot for each in steps[turn:] for slot in each.reads}
    made = (zip(s.writes, s.graph.outputs) for s in steps[:turn] if isinstance(s, Compute))
    return sum(value.type.bytes for pairs in made for slot, value in pairs if slot in later)


@pytest.mark.parametrize(
    ("architecture", "sizes", "options"),
    [
        ("llama", {"dp": 2, "tp": 2}, {"sequence_parallel": True, "sharding_stage": 3}),
        ("gpt2", {"pp": 2, "tp": 2}, {"micro_batches": 2, "schedule": "zero_bubble"}),
        ("gemma2", {"pp": 2}, {"micro_batches": 3}),
        ("DiT", {"tp": 2}, DIFFUSION),
    ],
)
def test_repeating_elementwise_work_changes_no_gradient(
    as_if_compiled, architecture, sizes, options
):
    if architecture == "DiT":
        check(sizes, tiny_dit, [latent_batch()], compile=True, **options)
    else:
        check(sizes, lambda: tiny_model(architecture), BATCHES, compile=True, **options)


def test_a_compiled_run_keeps_less_and_repeats_no_product(as_if_compiled):
    def look(run):
        nodes = (node for graph in program(run).graphs() for node in graph.nodes)
        return kept_bytes(run), sum(node.call.name == "attention" for node in nodes)

    plain, less = (
        on_mesh(mw.init_mesh(), tiny_model, BATCHES[:1], look=look, compile=compile).seen
        for compile in (False, True)
    )
    assert less[0] < 0.7 * plain[0] and less[1] == plain[1]


def test_selective_recomputation_keeps_no_more_than_none_outside_the_blocks(as_if_compiled):
    options = {"look": kept_bytes, "compile": True, "precision": "bf16"}
    none, selective = (
        on_mesh(mw.init_mesh(), tiny_model, BATCHES[:1], recompute=how, **options).seen
        for how in ("none", "selective")
    )
    assert selective <= none


def test_each_linear_weights_gradient_is_multiplied_into_its_bucket():
    def look(run):
        steps = (step.instruction for step in program(run).steps)
        return {each.parameter for each in steps if isinstance(each, Accumulate) and each.views}

    record = check({"tp": 2}, tiny_model, BATCHES, look=look, micro_batches=2)[0]
    assert record.seen == {name for name in record.weights if "proj" in name or "head" in name}


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_onednn_gives_the_same_run(kernel, mode, monkeypatch):
    kernel("onednn")
    calls, true = [], matmul.onednn_linear
    monkeypatch.setattr(matmul, "onednn_linear", lambda *a: calls.append(a) or true(*a))
    check({"tp": 2}, tiny_model, BATCHES, mode=mode, micro_batches=2)
    assert len(calls) >= 2 * 2 * 2 * 3 * 15  # ranks, steps, micro-batches, products, layers


@pytest.mark.parametrize("strides", [(32, 1), (1, 32), (0, 1), (1, 8)])
def test_onednn_never_gets_a_factor_with_gaps(kernel, monkeypatch, strides):
    """It would give the right product, by its reference kernel."""
    seen, true = [], torch.ops.mkldnn._linear_pointwise
    monkeypatch.setattr(
        torch.ops.mkldnn, "_linear_pointwise", lambda *a: seen.append(a[1].stride()) or true(*a)
    )
    a, b = torch.randn(4, 8), torch.randn(512).as_strided((8, 16), strides)
    torch.testing.assert_close(matmul.product("onednn", a, b), a @ b)
    assert seen == [(8, 1)]


def test_autocast_leaves_a_widened_product_wide_in_dynamic_mode(kernel, monkeypatch):
    kernel("widened")
    types, true = set(), matmul.wide_product

    def noting(*args):
        types.add((result := true(*args)).dtype)
        return result

    monkeypatch.setattr(matmul, "wide_product", noting)
    on_mesh(mw.init_mesh(), tiny_model, BATCHES[:1], mode="dynamic", precision="bf16")
    assert types == {torch.float32}


def test_inductor_compiles_onednn_with_weights_that_change(kernel):
    kernel("onednn")
    check({"dp": 1}, Mlp, vectors(2), loss_fn=mse, compile=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["onednn", "widened onednn"])
def test_a_kernel_is_compiled_in(kernel, name):
    kernel(name)
    strategy = mw.Strategy(precision="fp32" if name == "onednn" else "bf16")
    report = mw.verify(tiny_model, adamw, BATCHES, mw.init_mesh(), strategy=strategy, mode="static")
    assert report.same, report


@pytest.mark.parametrize("name", ["aten", "widened", "widened onednn"])
def test_each_kernel_is_right_in_bf16(kernel, name):
    kernel(name)
    strategy = mw.Strategy(precision="bf16", compile=False)
    assert (report := mw.verify(tiny_model, adamw, BATCHES, mw.init_mesh(), strategy=strategy)), (
        report
    )


def test_a_resumed_run_keeps_its_kernel_on_the_same_processor(kernel, tmp_path, monkeypatch):
    def started(name):
        kernel(name)
        model = Mlp()
        return mw.distribute(
            model, adamw(model), vectors()[0], mw.init_mesh(), loss_fn=mse, strategy=EAGER
        )

    started("onednn").save(tmp_path)
    (run := started("aten")).load(tmp_path)
    assert run._updater.kernel == "onednn"
    monkeypatch.setattr("meshwright.api.state.saving.processor", lambda: "another")
    (run := started("aten")).load(tmp_path)
    assert run._updater.kernel == "aten"


def test_the_fastest_kernel_is_chosen_unless_it_is_barely_faster(monkeypatch):
    for seconds, wanted in (
        ((1, 0.5, 0.45), "widened"),
        ((1, 0.9, 0.3), "widened onednn"),
        ((1, 0.9, 1), "aten"),
    ):
        times = dict(zip(matmul.candidates(torch.bfloat16), seconds))
        monkeypatch.setattr(
            matmul_tuning, "_time", lambda multiply, *_, t=times: t[multiply.args[0]]
        )
        assert matmul_tuning.fastest(torch.bfloat16) == wanted


def test_adam_is_fused_unless_its_user_has_chosen():
    def script(mesh, **options):
        seen = []

        def make(model):
            optimizer = torch.optim.AdamW(model.parameters(), eps=1e-6, **options)
            note = on_shares(lambda o, *_: seen.append(o.param_groups[0]["fused"]))
            optimizer.register_step_pre_hook(note)
            return optimizer

        def look(run):
            return seen, run._spec.optimizer.param_groups[0]["fused"]

        return on_mesh(mesh, Mlp, vectors(2), make, mse, look=look, sharding_stage=1)

    fused, looped = (
        simulate({"dp": 2}, lambda m, o=o: script(m, **o))[0] for o in ({}, {"foreach": False})
    )
    assert (fused.seen, looped.seen) == (([True, True], None), ([None, None], None))
    assert_tensors_match(fused.weights, looped.weights)


def test_a_rank_with_an_empty_piece_still_runs_its_local_map():
    def script(mesh):
        calls = []

        def doubled(piece):
            calls.append(type(piece))
            return 2 * piece

        def loss(output, batch):
            rows = [[mw.Shard(0)]]
            return mw.local_map(doubled, rows, rows, mesh, True)(output).square().sum()

        on_mesh(mesh, Mlp, vectors(1, rows=3), loss_fn=loss)
        return calls.count(torch.Tensor)

    assert simulate({"tp": 4}, script) == [2] * 4


@pytest.mark.slow
def test_the_gradient_of_a_compiled_maximum_finds_its_element():
    def forward(model, batch):
        x = batch[0].bfloat16()
        return (model(x)[:, None, :] * 1.3 * x[:, :, None]).amax(1)

    options = {"forward_fn": forward, "loss_fn": mse, "strategy": mw.Strategy(precision="bf16")}
    report = mw.verify(Mlp, adamw, vectors(1), mw.init_mesh(), mode="static", **options)
    assert report.same, report


@pytest.mark.parametrize("stage", [0, 1])
def test_a_checkpoint_mends_a_run_whose_gradient_was_not_finite(stage, tmp_path):
    def script(mesh):
        run, batch = start(mesh, clip_grad_norm=1.0, sharding_stage=stage), vectors()[0]
        run.save(tmp_path)
        run((batch[0] * torch.nan, batch[1]))
        run.load(tmp_path)
        run(batch)
        return run.grad_norm.isfinite()

    assert all(simulate({"dp": 2}, script))


@pytest.mark.parametrize(
    ("mode", "options", "narrow"),
    [
        ("static", {}, True),
        ("static", {"micro_batches": 2}, False),
        ("static", {"sharding_stage": 1}, True),
        ("static", {"sharding_stage": 3, "micro_batches": 2}, True),
        ("dynamic", {"sharding_stage": 2}, True),
    ],
)
def test_gradients_that_travel_in_16_bits_have_the_same_fp32_sum(workers, mode, options, narrow):
    def script(widens):
        mesh = mw.init_mesh(dp=2)
        transport, before = mesh.transport, mesh.transport.shared_memory.sent[1]
        with pytest.MonkeyPatch.context() as patch:
            # A widened kernel writes fp32 products unrounded, so it has no 16-bit term to compare.
            patch.setattr(distribute, "choose_kernel", lambda *_: "aten")
            if not widens:
                patch.setattr(transport, "widens", lambda _: False)
            batches = vectors(2, rows=3, width=64)
            make = partial(Mlp, width=64)
            record = on_mesh(mesh, make, batches, sgd, mse, mode=mode, precision="bf16", **options)
        return record, transport.shared_memory.sent[1] - before

    for (ours, sent), (wide, more) in zip(*(workers(2).run(script, w) for w in (True, False))):
        torch.testing.assert_close(ours.gradients, wide.gradients, rtol=0, atol=0)
        assert (sent < more) == (narrow and sys.platform == "linux")


def test_a_long_16_bit_term_is_added_exactly():
    term, total = torch.randn(300, 701).bfloat16(), torch.randn(300, 701)
    expected = total + term.float()
    assert torch.equal(matmul.add_into(total, term), expected)


@pytest.mark.parametrize("sizes", [{"dp": 2}, {"tp": 2}])
def test_a_dynamic_linear_layer_has_a_second_derivative(sizes):
    def forward(model, batch):
        x = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return slope.square().mean()

    check(sizes, Mlp, vectors(1), forward_fn=forward, mode="dynamic")


def test_a_stage_begins_inside_a_block_where_the_head_makes_the_last_one_slow():
    def make_model():
        return tiny_model(num_hidden_layers=4, vocab_size=512)

    def look(run):
        parts = ("self_attn.o_proj", "post_attention_layernorm")
        stages = [run.plan.parameters[f"model.layers.2.{part}.weight"].stage for part in parts]
        return stages, sum(e.kind == "send" and e.bytes > 64 for e in run.collectives())

    batches = [*BATCHES, token_batch(4, 9)]
    assert check({"pp": 2}, make_model, batches, look=look, micro_batches=2)[0].seen == ([0, 1], 2)
