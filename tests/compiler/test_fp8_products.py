"""precision="fp8": which products it rounds, and that every layout rounds them alike."""

import math
from functools import partial

import pytest
import torch
from support.compare import assert_tensors_match, distance, on_mesh, sgd
from support.fp8 import LAYOUTS, Exact, assert_exactly_fp8, exact_batch
from support.small import vectors
from support.zoo import tiny_model, token_batch
from torch import nn

import meshwright as mw
from meshwright.api.preview import Predictor, preview
from meshwright.api.specification import Specification
from meshwright.compiler.fp8_products import fp8_weights
from meshwright.errors import MeshwrightWarning, UnsupportedError
from meshwright.ir import fp8
from meshwright.job.simulator import simulate
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import REPLICATED
from meshwright.program.program import Accumulate, Start, Wait
from meshwright.verification.fp8_reference import Fp8Products

FP8 = mw.Strategy(precision="fp8", compile=False)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_has_the_bits_of_one_device(layout):
    assert_exactly_fp8(*LAYOUTS[layout])


@pytest.mark.slow
def test_compiled_code_rounds_too():
    assert_exactly_fp8({"tp": 2}, {"compile": True})


def test_scales_of_a_rank_s_own_part_would_be_found(monkeypatch):
    monkeypatch.setattr("meshwright.compiler.fp8_products._of_peaks", _kept_apart)
    with pytest.raises(AssertionError, match="not equal"):
        assert_exactly_fp8({"tp": 2}, {})


def _kept_apart(placement):
    return REPLICATED if getattr(placement, "dim", 0) else placement


def test_the_reference_of_verify_has_the_same_bits():
    model, batch = Exact().bfloat16(), exact_batch()
    with Fp8Products([model.up.weight, model.down.weight]):
        model(batch[0].bfloat16(), batch[1]).backward()
    written_out = Exact(by_hand=True).bfloat16()
    written_out(batch[0].bfloat16(), batch[1]).backward()
    for ours, theirs in zip(model.parameters(), written_out.parameters()):
        assert torch.equal(ours.grad, theirs.grad)


def test_rows_of_any_size_keep_their_digits_and_what_is_not_finite_stays_so():
    sizes = torch.tensor([0, 1e-15, 1, 3e30, math.inf, math.nan])[:, None]
    rows = (torch.linspace(0.5, 1, 16) * sizes).bfloat16()
    scales = fp8.scales(rows.abs().amax(1, keepdim=True).float())
    identity, ones = torch.eye(16).to(fp8.FP8), torch.ones(16, 1)
    found = fp8.scaled_mm(fp8.to_fp8(rows, scales), identity, scales, ones)
    torch.testing.assert_close(found[:4], rows[:4], rtol=2**-4, atol=0)
    assert found[4:].isnan().all()


def chosen(model, batch):
    spec = Specification(model, None, None, None, FP8, trains_all=True)
    return {name.split(".")[-2] for name in fp8_weights(Predictor.of(spec, batch).captured)}


def test_heads_routers_experts_and_narrow_matrices_stay_in_bf16():
    attention = {"q_proj", "k_proj", "v_proj", "o_proj"}
    model = tiny_model("mixtral", num_hidden_layers=1, num_local_experts=8)
    assert chosen(model, token_batch(2, 8)) == attention
    model = tiny_model(num_hidden_layers=1, intermediate_size=1, tie_word_embeddings=True)
    assert chosen(model, token_batch(2, 8)) == attention


def test_a_block_rounds_its_input_once_and_its_weights_gradients_are_not_rounded():
    model = tiny_model(num_hidden_layers=1)
    (program,) = preview(model, token_batch(2, 8), Mesh.of({"dp": 1}), strategy=FP8).programs
    counts = {}
    for compute in program.computes():
        for node in compute.graph.nodes:
            key = compute.block.split()[0], node.call.op
            counts[key] = counts.get(key, 0) + 1
    assert counts["forward", fp8.SCALED_MM] == counts["backward", fp8.SCALED_MM] == 7
    assert counts["forward", fp8.TO_FP8] == 7 + 4
    lefts = (getattr(step.instruction, "left", None) for step in program.steps)
    assert [left.dtype for left in lefts if left] == [torch.bfloat16] * 8


def test_weights_gradients_still_run_beside_the_large_collectives():
    def overlapped(strategy):
        model, mesh = tiny_model(num_hidden_layers=1), Mesh.of({"tp": 2})
        (program,) = preview(model, token_batch(2, 8), mesh, strategy=strategy).programs
        found, sent = set(), 0
        for _, instruction, _ in program.steps:
            if isinstance(instruction, Start | Wait):
                is_sum = isinstance(instruction, Start) and instruction.dtype == torch.bfloat16
                sent = instruction.bytes_sent(0) if is_sum else 0
            elif isinstance(instruction, Accumulate) and sent:
                found.add(instruction.parameter)
        return found

    in_bf16 = overlapped(mw.Strategy(precision="bf16", compile=False))
    assert overlapped(FP8) >= in_bf16 and len(in_bf16) >= 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"dp": 2, "tp": 2}, {"sharding_stage": 3, "sequence_parallel": True}),
        ({"tp": 4}, {"recompute": "full"}),
        ({"pp": 2, "cp": 2}, {"micro_batches": 2, "schedule": "zero_bubble", "autocast": True}),
    ],
)
def test_a_transformer_is_as_near_to_fp32_as_on_one_device(sizes, options):
    def gradients(sizes, **strategy):
        batches = [token_batch(4, 16)]
        run = partial(on_mesh, make_model=tiny_model, batches=batches, **strategy)
        return simulate(sizes, run)[0].gradients[0]

    exact = gradients({"dp": 1})
    in_bf16, alone = (gradients({"dp": 1}, precision=name) for name in ("bf16", "fp8"))
    found = gradients(sizes, precision="fp8", **options)
    assert_tensors_match(found, exact, 0.25)
    for name in (name for name in exact if "proj" in name):
        error = distance(found[name], exact[name])
        assert 2 * distance(in_bf16[name], exact[name]) < error
        assert error < 1.5 * distance(alone[name], exact[name])


def test_it_is_refused_where_nothing_would_run_in_it():
    def start(mesh, model, **options):
        mw.distribute(model, sgd(model), vectors()[0][:1], mesh, strategy=FP8, **options)

    total = lambda output, batch: output.sum()  # noqa: E731
    with pytest.raises(UnsupportedError, match="no product of this model would run in it"):
        simulate({"dp": 2}, lambda mesh: start(mesh, nn.Linear(6, 6), loss_fn=total))
    with pytest.raises(UnsupportedError, match='dynamic mode does not carry out precision="fp8"'):
        simulate({"dp": 1}, lambda mesh: start(mesh, nn.Linear(6, 6), mode="dynamic"))


@pytest.mark.slow
def test_experts_get_a_warning_and_train():
    model = partial(tiny_model, "mixtral", num_local_experts=4)
    run = partial(on_mesh, make_model=model, batches=[token_batch(2, 8)])
    with pytest.warns(MeshwrightWarning, match="experts stay in bf16"):
        found, _ = simulate({"ep": 2}, partial(run, precision="fp8"))
    assert found.losses == pytest.approx(simulate({"dp": 1}, run)[0].losses, rel=0.02)
