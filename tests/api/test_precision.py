"""bf16 and fp16, with fp32 master weights and gradient sums."""

import pytest
import torch
from support.compare import adamw, distance, on_mesh, on_one_device, sgd
from support.small import Mlp, mse, start, vectors
from support.zoo import tiny_model, token_batch
from torch import nn

import meshwright as mw
from meshwright.job.simulator import simulate

pytestmark = pytest.mark.filterwarnings("error::meshwright.MeshwrightWarning")
MODES = pytest.mark.parametrize("mode", ["static", "dynamic"])


def under_autocast(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return model(**batch)


def on_bf16_copies(model, batch):
    copies = {name: parameter.bfloat16() for name, parameter in model.named_parameters()}
    return torch.func.functional_call(model, copies, (), batch)


def flat(tensors):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


@MODES
@pytest.mark.parametrize(
    "autocast",
    [False, pytest.param(True, marks=pytest.mark.slow)],
    ids=["bf16 weights", "autocast"],
)
def test_bf16_on_a_mesh_is_as_close_to_fp32_as_bf16_on_one_device(autocast, mode):
    batches = [token_batch(8, 12, seed, ragged=True) for seed in range(6)]
    exact = on_one_device(tiny_model, batches, adamw, clip=1.0)
    forward = under_autocast if autocast else on_bf16_copies
    plain = on_one_device(tiny_model, batches, adamw, forward_fn=forward, clip=1.0)
    options = {"precision": "bf16", "autocast": autocast, "micro_batches": 2, "sharding_stage": 2}

    def script(mesh):
        return on_mesh(
            mesh, tiny_model, batches, adamw, clip=1.0, sequence_parallel=True, mode=mode, **options
        )

    ours = simulate({"pp": 2, "dp": 2, "tp": 2}, script)[0]
    for measure in (
        lambda r: torch.tensor(r.losses),
        lambda r: flat(r.gradients[0]),
        lambda r: flat(r.weights),
    ):
        assert (
            0
            < distance(measure(ours), measure(exact))
            <= 2 * distance(measure(plain), measure(exact))
        )
    assert {tensor.dtype for tensor in ours.weights.values()} == {torch.float32}


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma"])
def test_products_are_low_and_statistics_tables_and_the_loss_stay_in_fp32(architecture):
    def script(mesh):
        model = tiny_model(architecture)
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        strategy = mw.Strategy(compile=False, precision="bf16", micro_batches=2)
        run = mw.distribute(model, sgd(model), token_batch(), mesh, strategy=strategy)
        assert run(token_batch()).dtype == torch.float32
        torch.testing.assert_close(dict(model.named_buffers()), buffers, rtol=0, atol=0)
        return [node.call for node in run._engine.compiled()[0].nodes]

    calls = simulate({"dp": 2}, script)[0]

    def types(*names):
        return {call.inputs[0].dtype for call in calls if call.name in names}

    assert types("mm", "attention") == {torch.bfloat16}
    assert types("rsqrt", "native_layer_norm", "cos", "exp", "log", "sum") - {torch.int64} == {
        torch.float32
    }


@pytest.mark.parametrize(
    ("options", "product", "activation"),
    [
        ({}, torch.bfloat16, torch.bfloat16),
        ({"high_precision_ops": ["gelu"]}, torch.bfloat16, torch.float32),
        (
            {"high_precision_ops": ["linear"], "low_precision_ops": ["gelu"]},
            torch.float32,
            torch.bfloat16,
        ),
    ],
)
def test_operations_can_be_forced_high_or_low(options, product, activation):
    graph = simulate(
        {"dp": 1}, lambda mesh: start(mesh, precision="bf16", **options)._engine.compiled()[0]
    )[0]
    types = {node.call.name: node.call.inputs[0].dtype for node in graph.nodes if node.inputs}
    assert (types["mm"], types["gelu"]) == (product, activation)


@pytest.mark.parametrize("mode", ["static", pytest.param("dynamic", marks=pytest.mark.slow)])
@pytest.mark.parametrize("stage", range(4))
def test_many_small_gradients_add_up_in_fp32(stage, mode):
    def script(mesh):
        model, x = nn.Linear(1, 1, bias=False), torch.full((1024, 1), 1 / 1024)
        strategy = mw.Strategy(
            compile=False, precision="bf16", micro_batches=512, sharding_stage=stage
        )
        run = mw.distribute(
            model, sgd(model), x, mesh, loss_fn=lambda y, _: y.sum(), strategy=strategy, mode=mode
        )
        run(x)
        return run.full_gradients()["weight"].item()

    assert simulate({"dp": 2}, script) == [1.0, 1.0]


@MODES
def test_an_overflow_on_one_stage_skips_the_step_on_all(mode):
    class Spike(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.save_for_backward(factor)
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0], None

    class Spiking(Mlp):
        def forward(self, x, y, factor):
            bias = Spike.apply(self.blocks[0].down.bias, factor)
            return super().forward(x + bias)

    def script(mesh):
        model = Spiking()
        batches = [(*batch, torch.tensor(f)) for batch, f in zip(vectors(), [1, torch.inf, 1.0])]
        batches[0] = (*batches[0][:2], torch.tensor(1.0))
        strategy = mw.Strategy(compile=False, precision="fp16", loss_scale=1024, clip_grad_norm=9.0)
        run = mw.distribute(
            model, sgd(model), batches[0], mesh, loss_fn=mse, strategy=strategy, mode=mode
        )
        history = []
        for batch in batches:
            run(batch)
            history.append(
                (run.steps, run.loss_scale, flat(run.full_state_dict()), run.grad_norm.item())
            )
        return history

    norm = on_one_device(Spiking, [(*vectors()[0], torch.tensor(1.0))], loss_fn=mse).norms[0]
    for history in simulate({"pp": 2}, script):
        assert [entry[:2] for entry in history] == [(1, 1024), (1, 512), (2, 512)]
        assert torch.equal(history[0][2], history[1][2]) and history[2][2].isfinite().all()
        assert history[0][3] == pytest.approx(norm, rel=5e-3)  # fp16 has 11 bits


@pytest.mark.parametrize(("precision", "enabled"), [("bf16", False), ("fp32", True)])
def test_a_models_own_autocast_for_cuda_is_captured(precision, enabled):
    def forward(model, batch):
        # What torch.autocast("cuda", ...) does on entry and exit, where there is a GPU.
        before = torch.is_autocast_enabled("cuda")
        torch.set_autocast_enabled("cuda", enabled)
        product = batch[0] @ torch.ones(6, 6)
        torch.set_autocast_enabled("cuda", before)
        assert product.dtype == (torch.float16 if enabled else torch.float32)
        return model(product.float())

    def script(mesh):
        model, strategy = Mlp(), mw.Strategy(compile=False, precision=precision)
        options = {"loss_fn": mse, "forward_fn": forward, "strategy": strategy}
        run = mw.distribute(model, sgd(model), vectors()[0], mesh, **options)
        assert not torch.is_autocast_enabled("cuda")
        return run(vectors()[0])

    assert simulate({"dp": 1}, script)[0].isfinite()
