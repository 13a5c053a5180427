"""diffusers' DiTTransformer2DModel, as a reference for our DiT and as a model to distribute."""

from functools import partial

import pytest
import torch
from support.compare import adamw, assert_same_run, check, on_mesh
from support.diffusion import DIFFUSION, TINY, latent_batch, tiny_dit

from meshwright.job.simulator import simulate
from meshwright.models.dit.loss import add_noise

diffusers = pytest.importorskip("diffusers")
pytestmark = pytest.mark.filterwarnings("error::meshwright.MeshwrightWarning")
slow = pytest.mark.slow
TARGET = {"pp": 2, "dp": 2, "tp": 2}
_RENAMED = {
    "x_embedder": "pos_embed",
    "final_layer.adaLN_modulation.1": "proj_out_1",
    "final_layer.linear": "proj_out_2",
    "blocks": "transformer_blocks",
    "adaLN_modulation.1": "norm1.linear",
    "attn.proj": "attn1.to_out.0",
    "mlp.fc1": "ff.net.0.proj",
    "mlp.fc2": "ff.net.2",
    "t_embedder.mlp.0": "norm1.emb.timestep_embedder.linear_1",
    "t_embedder.mlp.2": "norm1.emb.timestep_embedder.linear_2",
    "y_embedder": "norm1.emb.class_embedder",
}


def theirs(layers=2):
    config = TINY["DiT"]
    same = ("sample_size", "patch_size", "in_channels", "out_channels")
    torch.manual_seed(0)
    return diffusers.DiTTransformer2DModel(
        config.num_attention_heads,
        config.attention_head_dim,
        num_layers=layers,
        num_embeds_ada_norm=config.num_classes,
        norm_eps=1e-6,
        **{key: getattr(config, key) for key in same},
    )


def under_their_names(ours):
    """Each of their blocks has its own copy of the two embedders."""
    weights = {}
    for name, tensor in ours.state_dict().items():
        for old, new in _RENAMED.items():
            name = name.replace(old, new)
        if "attn.qkv" in name:
            parts = zip("qkv", tensor.chunk(3))
            weights |= {name.replace("attn.qkv", f"attn1.to_{n}"): part for n, part in parts}
        elif name.startswith("norm1.emb"):
            weights |= {f"transformer_blocks.{n}.{name}": tensor for n in range(len(ours.blocks))}
        elif name != "pos_embed":
            weights[name] = tensor
    return weights


def test_with_our_weights_it_gives_our_output():
    ours, reference, batch = tiny_dit().eval(), theirs().eval(), latent_batch()
    ours.pos_embed = tiny_dit(random=False).pos_embed  # theirs is computed, and never trained
    reference.load_state_dict(under_their_names(ours))
    x, t, y = batch["latents"], batch["timesteps"], batch["labels"]
    y[1] = ours.config.num_classes
    torch.testing.assert_close(ours(x, 0 * t, y), reference(x, 0 * t, y).sample, rtol=0, atol=1e-5)
    # Their time features have the frequencies 10000^(-i/127), and DiT's have 10000^(-i/128).
    assert (ours(x, t, y) - reference(x, t, y).sample).abs().max() > 1e-2
    for block in reference.transformer_blocks:
        block.norm1.emb.time_proj.downscale_freq_shift = 0
    ours, reference, x = ours.double(), reference.double(), x.double()
    # They compute those features in fp32 whatever the model's type, with angles of up to 1000.
    torch.testing.assert_close(ours(x, t, y), reference(x, t, y).sample, rtol=0, atol=1e-4)


def forward(model, batch):
    noisy, draws = add_noise(batch)
    return {"prediction": model(noisy, draws["timesteps"], batch["labels"]).sample, **draws}


TRAINING = {**DIFFUSION, "forward_fn": forward, "make_optimizer": adamw, "clip": 1.0}


def placements(run):
    return {row["name"]: row for row in run.plan.placements()}


@pytest.mark.parametrize("mode", ["static", pytest.param("dynamic", marks=slow)])
def test_it_trains_unmodified_as_in_plain_pytorch(mode):
    batches = [latent_batch(seed) for seed in range(2)]
    options = {"mode": mode, "micro_batches": 2, "sharding_stage": 1, "look": placements}
    plan = check(TARGET, lambda: theirs().eval(), batches, **options, **TRAINING)[0].seen
    for name in ("attn1.to_q", "attn1.to_out.0", "ff.net.0.proj", "ff.net.2", "norm1.linear"):
        rows = [plan[f"transformer_blocks.{n}.{name}.weight"] for n in range(2)]
        assert [row["stage"] for row in rows] == [0, 1]
        assert all(row["placements"]["tp"].startswith("shard") for row in rows)


@slow
@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_its_own_label_dropout_does_not_depend_on_the_layout(mode):
    batches = [latent_batch(seed, rows=16, draws=False) for seed in range(2)]
    script = partial(on_mesh, make_model=theirs, batches=batches, **TRAINING)
    (expected,) = simulate({"dp": 1}, script)
    options = {"mode": mode, "micro_batches": 2, "sharding_stage": 3}
    assert_same_run(simulate(TARGET, partial(script, **options)), expected)
