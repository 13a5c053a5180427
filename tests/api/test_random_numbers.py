"""Initial weights and dropout masks are the same on every layout."""

import pytest
import torch
from support.compare import assert_same_run, on_mesh, sgd
from support.small import EAGER, Mlp, mse, vectors
from support.zoo import tiny_config, tiny_model, token_batch
from torch import nn
from transformers import AutoModelForCausalLM

import meshwright as mw
from meshwright.job.simulator import simulate
from meshwright.layout import random

pytestmark = pytest.mark.filterwarnings("ignore:attention with dropout")
LAYOUTS = [
    ({"tp": 2}, {"sequence_parallel": True, "recompute": "full"}),
    ({"dp": 3}, {"micro_batches": 2, "sharding_stage": 3}),
    ({"pp": 2, "tp": 2}, {"micro_batches": 3, "recompute": "selective", "sharding_stage": 1}),
]


def test_the_generator_is_uniform_and_independent():
    index = torch.arange(1 << 18)
    a, b = (random.uniform(torch.tensor(random.draw_key(0, step, "x#0")), index) for step in (0, 1))
    counts = torch.histc(a, 256, 0, 1)
    assert ((counts - 1024).square() / 1024).sum() < 350  # chi-squared with 255 degrees
    for first, second in ((a, b), (a[1:], a[:-1]), (a[64:], a[:-64])):
        assert torch.corrcoef(torch.stack([first, second]))[0, 1].abs() < 0.01
    normal = random.normal(torch.tensor(1), index + (1 << 40))
    assert abs(normal.mean()) < 0.01 and abs(normal.std() - 1) < 0.01


def with_dropout(checkpointing=False):
    model = tiny_model("gpt2", resid_pdrop=0.1, attn_pdrop=0.1, embd_pdrop=0.1, use_cache=False)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


@pytest.fixture(scope="module")
def one_device():
    batches = [token_batch(7)] * 2
    return batches, simulate({"dp": 1}, lambda mesh: on_mesh(mesh, with_dropout, batches))[0]


@pytest.mark.parametrize("mode", ["static", "dynamic"])
@pytest.mark.parametrize(("sizes", "options"), LAYOUTS)
def test_dropout_does_not_depend_on_the_layout(one_device, sizes, options, mode):
    batches, expected = one_device
    records = simulate(
        sizes, lambda mesh: on_mesh(mesh, with_dropout, batches, mode=mode, **options)
    )
    assert_same_run(records, expected)


def test_a_model_that_checkpoints_itself_repeats_its_masks(one_device):
    batches, expected = one_device
    records = simulate({"tp": 2}, lambda mesh: on_mesh(mesh, lambda: with_dropout(True), batches))
    assert_same_run(records, expected)


def test_masks_differ_between_steps_calls_and_seeds():
    def script(mesh, seed):
        def forward(model, batch):
            return model(*batch), [nn.functional.dropout(torch.ones(4000), 0.25) for _ in range(2)]

        def loss_fn(output, batch):
            return {"loss": mse(output[0], batch), "masks": torch.stack(output[1])}

        model = Mlp(seed)
        run = mw.distribute(
            model,
            sgd(model),
            vectors()[0],
            mesh,
            loss_fn=loss_fn,
            forward_fn=forward,
            strategy=EAGER,
        )
        return torch.cat([(run(batch), run.metrics["masks"])[1] for batch in vectors(2)])

    masks = torch.cat(
        [simulate({"dp": 1}, lambda mesh, s=seed: script(mesh, s))[0] for seed in (0, 1)]
    )
    assert masks.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (masks.mean(1) - 1).abs().max() < 0.04
    assert (torch.corrcoef(masks) - torch.eye(8)).abs().max() < 0.06


def materialised(sizes, build, batch, loss_fn=None, **options):
    def script(mesh):
        with torch.device("meta"):
            model = build()
        torch.manual_seed(3 + mesh.rank)
        strategy = mw.Strategy(compile=False, **options)
        run = mw.distribute(model, sgd(model), batch, mesh, loss_fn=loss_fn, strategy=strategy)
        return run.full_state_dict(), dict(model.named_buffers()), run(batch)

    return simulate(sizes, script)[-1]


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma"])
def test_a_meta_model_gets_the_same_weights_on_every_mesh(architecture):
    def build():
        return AutoModelForCausalLM.from_config(tiny_config(architecture, tie_word_embeddings=True))

    weights, buffers, loss = materialised({"dp": 1}, build, token_batch())
    for sizes, options in LAYOUTS:
        found = materialised(sizes, build, token_batch(), **options)
        torch.testing.assert_close(found[0], weights, rtol=0, atol=0)

    plain = build()
    torch.testing.assert_close(buffers, dict(plain.named_buffers()))
    for name, tensor in plain.state_dict().items():
        torch.testing.assert_close(
            torch.std_mean(weights[name]), torch.std_mean(tensor), rtol=0.1, atol=2e-3
        )
    matrices = {
        tuple(weights[name][-1, :4].tolist()) for name, p in plain.named_parameters() if p.ndim == 2
    }
    assert len(matrices) == sum(p.ndim == 2 for p in plain.parameters())
    plain.load_state_dict(weights)
    torch.testing.assert_close(loss, plain(**token_batch()).loss)


def test_torchs_own_initialisers_work_on_the_meta_device():
    class Custom(Mlp):
        def reset_parameters(self):
            nn.init.trunc_normal_(self.blocks[0].up.weight, std=0.5, a=-0.6, b=0.6)
            nn.init.xavier_uniform_(self.blocks[1].up.weight)
            nn.init.orthogonal_(self.blocks[1].down.weight)
            nn.init.zeros_(self.blocks[1].down.bias)

    weights = materialised({"dp": 1}, Custom, vectors()[0], mse)[0]
    torch.testing.assert_close(
        materialised({"tp": 4}, Custom, vectors()[0], mse)[0], weights, rtol=0, atol=0
    )
    assert 0.5 < weights["blocks.0.up.weight"].abs().max() <= 0.6
    assert 0.2 < weights["blocks.0.down.weight"].abs().max() <= 12**-0.5
    rows = weights["blocks.1.down.weight"]
    torch.testing.assert_close(rows @ rows.T, torch.eye(6))
    assert not weights["blocks.1.down.bias"].any()


def test_a_tensor_that_nothing_initialises_is_named():
    def build():
        model = Mlp()
        model.register_buffer("table", torch.arange(6.0))
        return model

    with pytest.raises(mw.InputError, match=r"table is on the meta device.*reset_parameters"):
        materialised({"tp": 2}, build, vectors()[0], mse)


@pytest.mark.slow
def test_compiled_code_draws_the_same_masks_on_uneven_shards(workers, one_device):
    batches, expected = one_device
    options = {"sequence_parallel": True, "sharding_stage": 3, "micro_batches": 4, "compile": True}

    def script():
        return on_mesh(mw.init_mesh(dp=2, tp=2), with_dropout, batches, **options)

    assert_same_run(workers(4).run(script), expected)


def test_attention_uses_up_no_draw_in_either_mode():
    def forward(model, batch):
        heads = model(batch[0]).view(1, 1, -1, 6)
        mixed = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
        return torch.nn.functional.dropout(mixed, 0.5).square().mean()

    static, dynamic = (
        on_mesh(mw.init_mesh(), Mlp, vectors(1), forward_fn=forward, mode=mode)
        for mode in ("static", "dynamic")
    )
    assert_same_run([dynamic], static)
