"""Loss, gradient norm, gradients and weights of the manual run, against the plain model."""

import pytest
import torch
from support.diffusion import TINY, latent_batch, tiny_dit
from support.zoo import tiny_model, token_batch
from torch.func import functional_call

from meshwright.manual.run import ManualRun
from meshwright.models.causal_lm import as_batch, next_token_loss
from meshwright.models.dit.loss import diffusion_forward, diffusion_loss
from meshwright.strategy import Strategy

STEPS = 3
CLIP = 0.5
MODELS = {
    "llama": lambda: tiny_model("llama"),
    "qwen2": lambda: tiny_model("qwen2"),
    "tied": lambda: tiny_model("llama", tie_word_embeddings=True),
    "deep": lambda: tiny_model("qwen2", num_hidden_layers=5, tie_word_embeddings=True),
    "tall": lambda: tiny_model("llama", num_hidden_layers=10, tie_word_embeddings=True),
    "biased": lambda: tiny_model("llama", attention_bias=True, mlp_bias=True),
    "frozen": lambda: frozen(tiny_model("llama"), "embed_tokens", "input_layernorm", "k_proj"),
    "DiT": lambda: tiny_dit("DiT"),
    "LargeDiT": lambda: tiny_dit("LargeDiT"),
}


def frozen(model, *words):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not any(word in name for word in words))
    return model


def batch_of(kind, step):
    """Llama's rows count unequal numbers of tokens, and Qwen2's are padded."""
    if kind in TINY:
        return latent_batch(step)
    if kind == "tied":
        return as_batch(token_batch(8, 13, step)["input_ids"], 12)
    batch = token_batch(8, 12, step, ragged=True, padded=kind == "qwen2")
    batch["input_ids"][1, 0] = 0  # the padding token, whose embedding gets no gradient
    return batch


def groups(module):
    named = list(module.named_parameters())
    decays = {name: p.ndim > 1 and "embed_tokens" not in name for name, p in named}
    return [
        {"params": [p for name, p in named if decays[name] == key], "weight_decay": 0.1 * key}
        for key in (True, False)
    ]


def sgd(module):
    return torch.optim.SGD(groups(module), lr=0.1, momentum=0.9)


def fused_adamw(module):
    # With the default eps, a gradient that is zero but for rounding moves a weight by a whole step.
    return torch.optim.AdamW(groups(module), lr=1e-3, eps=1e-4, fused=True)


def plain_loss(kind, model, batch, low):
    def call(*args, **kwargs):
        if not low:
            return model(*args, **kwargs)
        copies = {name: p.bfloat16() for name, p in model.named_parameters()}
        with torch.autocast("cpu", torch.bfloat16):
            return functional_call(model, copies, args, kwargs)

    if kind in TINY:
        return diffusion_loss(diffusion_forward(call, batch), batch)["loss"]
    return next_token_loss(call, batch)


def on_one_device(kind, make_optimizer, clip, low=False):
    model, steps = MODELS[kind](), []
    optimizer = make_optimizer(model)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = plain_loss(kind, model, batch_of(kind, step), low)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip) if clip else None
        optimizer.step()
        named = dict(model.named_parameters())
        gradients = {name: p.grad.clone() for name, p in named.items() if p.grad is not None}
        weights = {name: p.detach().clone() for name, p in named.items()}
        steps.append((loss.detach(), norm, gradients, weights))
    return steps


def on_rank(kind, make_optimizer, sizes, strategy):
    torch.compiler.reset()
    run = ManualRun(MODELS[kind](), make_optimizer, batch_of(kind, 0), sizes, strategy, "cpu")
    return [
        (run(batch_of(kind, step)), run.grad_norm, run.gradients(), run.weights())
        for step in range(STEPS)
    ]


def joined(ranks):
    """The steps of the whole model. All replicas must agree bit for bit."""
    steps = []
    for records in zip(*ranks):
        loss, norm, gradients, weights = *records[0][:2], {}, {}
        for record in records:
            assert type(record[0]) is torch.Tensor and record[0].shape == ()
            assert (record[0], record[1]) == (loss, norm)
            for whole, own in zip((gradients, weights), record[2:]):
                for name, tensor in own.items():
                    assert type(tensor) is torch.Tensor and not tensor.requires_grad
                    assert torch.equal(whole.setdefault(name, tensor), tensor), name
        steps.append((loss, norm, gradients, weights))
    return steps


def distance(tensors, others):
    return torch.stack([(tensors[name] - others[name]).norm() for name in others]).norm()


def check(workers, kind, mesh, make_optimizer=sgd, **options):
    sizes = {axis[:2]: int(axis[2:]) for axis in mesh.split()}
    strategy = Strategy(**{"compile": False, "clip_grad_norm": CLIP, **options})
    pool = workers(sizes.get("pp", 1) * sizes.get("dp", 1) * sizes.get("tp", 1))
    actual = joined(pool.run(on_rank, kind, make_optimizer, sizes, strategy))
    exact = on_one_device(kind, make_optimizer, strategy.clip_grad_norm)
    assert strategy.clip_grad_norm is None or exact[0][1] > CLIP
    if strategy.precision == "fp32":
        torch.testing.assert_close(actual, exact, rtol=1e-5, atol=1e-6)
        return
    # In bf16, a run may be three times as far from fp32 as one device is, but must not be fp32.
    rounded = on_one_device(kind, make_optimizer, strategy.clip_grad_norm, low=True)
    for ours, low, high in zip(actual, rounded, exact):
        torch.testing.assert_close(ours[:2], high[:2], rtol=2**-6, atol=0)
        for got, near, wanted in zip(ours[2:], low[2:], high[2:]):
            assert got.keys() == wanted.keys()
            assert {tensor.dtype for tensor in got.values()} == {torch.float32}
            assert distance(got, wanted) > distance(near, wanted) / 10
            for name, tensor in wanted.items():
                assert (got[name] - tensor).norm() <= 3 * (near[name] - tensor).norm() + 1e-6, name


def case(kind, mesh, slow=False, **options):
    words = [f"{key}={getattr(value, '__name__', value)}" for key, value in options.items()]
    marks = [pytest.mark.slow] if slow else []
    return pytest.param(
        kind, mesh, options, marks=marks, id="-".join([kind, *mesh.split(), *words])
    )


LANES = [
    ("dp2", {}),
    ("dp2", {"sharding_stage": 2}),
    ("dp2", {"sharding_stage": 3}),
    ("tp2", {}),
    ("pp2", {"micro_batches": 4}),
]


@pytest.mark.parametrize(
    ("kind", "mesh", "options"),
    [
        *(case("llama", mesh, make_optimizer=fused_adamw, **lane) for mesh, lane in LANES),
        *(
            case("llama", mesh, slow=mesh != "dp2", precision="bf16", **lane)
            for mesh, lane in LANES
        ),
        *(case("tied", mesh, slow=mesh == "dp2", **lane) for mesh, lane in LANES),
        *(case("qwen2", "dp2", sharding_stage=stage, micro_batches=2) for stage in range(4)),
        case("llama", "dp2", clip_grad_norm=None),
        case("tied", "dp2", precision="bf16", micro_batches=2, recompute="full"),
        case("llama", "pp2", precision="bf16", autocast=True, micro_batches=2),
        case("qwen2", "tp2", sequence_parallel=True, micro_batches=2, recompute="full"),
        case(
            "qwen2",
            "tp2",
            slow=True,
            sequence_parallel=True,
            precision="bf16",
            recompute="selective",
        ),
        case("biased", "tp2", slow=True, recompute="selective"),
        case("frozen", "tp2", slow=True, sequence_parallel=True),
        case("frozen", "pp2", schedule="gpipe"),
        case("deep", "pp2", micro_batches=2, pipeline_cuts=("model.layers.1",)),
        *(
            case("deep", "pp2", slow=True, micro_batches=4, schedule=schedule, virtual_stages=2)
            for schedule in ("interleaved", "zero_bubble", "zbv")
        ),
        *(case(kind, mesh, **lane) for kind in TINY for mesh, lane in LANES[:4]),
        case("DiT", "dp2", precision="bf16", micro_batches=2),
        case("DiT", "tp2", slow=True, precision="bf16"),
        case("LargeDiT", "dp2", precision="bf16", sharding_stage=3, recompute="full"),
        case("LargeDiT", "tp2", slow=True, precision="bf16"),
    ],
)
def test_two_ranks(workers, kind, mesh, options):
    check(workers, kind, mesh, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "mesh", "options"),
    [
        case("llama", "dp4", sharding_stage=3, sharding_degree=2, micro_batches=2),
        case("tied", "dp2 tp2", sharding_stage=1, micro_batches=2, sequence_parallel=True),
        case("deep", "pp4", micro_batches=4),
        case("deep", "pp4", micro_batches=4, schedule="interleaved"),
        *(
            case("deep", mesh, micro_batches=4, schedule=schedule, virtual_stages=2, **more)
            for schedule in ("interleaved", "zero_bubble", "zbv")
            for mesh, more in (
                ("pp2 dp2", {"sharding_stage": 3 if schedule == "interleaved" else 2}),
                ("pp2 tp2", {"precision": "bf16", "recompute": "full"}),
            )
        ),
        *(
            case(kind, "dp2 tp2", sharding_stage=stage, precision=precision)
            for kind in TINY
            for stage, precision in ((0, "fp32"), (3, "fp32"), (2, "bf16"))
        ),
    ],
)
def test_four_ranks(workers, kind, mesh, options):
    check(workers, kind, mesh, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "mesh", "options"),
    [
        *(
            case(kind, "pp2 dp2 tp2", sharding_stage=stage, **more)
            for stage in range(4)
            for kind, more in (
                ("llama", {"make_optimizer": fused_adamw}),
                ("qwen2", {"sequence_parallel": True}),
            )
        ),
        case("llama", "pp2 dp2 tp2", precision="bf16"),
        case("qwen2", "pp2 dp2 tp2", precision="bf16", sharding_stage=3, sequence_parallel=True),
        case("tied", "pp2 dp2 tp2", sharding_stage=2, recompute="selective"),
        case("tied", "dp4 tp2", sharding_stage=3, sharding_degree=2),
    ],
)
def test_eight_ranks(workers, kind, mesh, options):
    check(workers, kind, mesh, micro_batches=2, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "mesh", "options"),
    [
        *(
            case("llama", mesh, precision=precision, **lane)
            for precision in ("fp32", "bf16")
            for mesh, lane in LANES
        ),
        # More layers than Dynamo would compile one by one.
        case("tall", "dp2", precision="bf16", recompute="full"),
        case("tall", "dp2", sharding_stage=3),
        case("qwen2", "tp2", sequence_parallel=True, recompute="selective"),
        case("DiT", "dp2"),
        case("DiT", "dp2", sharding_stage=3),
        case("DiT", "tp2"),
        case("LargeDiT", "tp2"),
    ],
)
def test_compiled(workers, kind, mesh, options):
    check(workers, kind, mesh, compile=True, **options)


@pytest.mark.slow
def test_compiled_again_from_the_cache_on_disk(workers):
    """Each rank must find its own loss there: their parts of the vocabulary differ."""
    for _ in range(2):
        check(workers, "llama", "tp2", compile=True)
