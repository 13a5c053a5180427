"""The models on one device."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.diffusion import TINY, latent_batch, tiny_dit

from meshwright.errors import InputError
from meshwright.models.dit.loss import diffusion_forward, diffusion_loss

KINDS = pytest.mark.parametrize("kind", TINY)


def large_dit_by_its_equations(w, config, x, t, y):
    """One sample, patch by patch and head by head."""
    p, d, grid = config.patch_size, config.attention_head_dim, config.grid

    def linear(name, v):
        return v @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def norm(v, eps):
        return (v - v.mean(1, True)) / (v.var(1, correction=0, keepdim=True) + eps).sqrt()

    def rms(name, v):
        return v / (v.square().mean(1, True) + config.norm_eps).sqrt() * w[f"{name}.weight"]

    def turned(head):
        angle = torch.outer(torch.arange(grid**2), 1e4 ** (-torch.arange(0, d, 2).double() / d))
        pairs = torch.complex(head[:, : d // 2], head[:, d // 2 :]) * torch.exp(1j * angle)
        return torch.cat([pairs.real, pairs.imag], 1)

    f = t * 1e4 ** (-torch.arange(128).double() / 128)
    c = linear(
        "t_embedder.mlp.2", F.silu(linear("t_embedder.mlp.0", torch.cat([f.cos(), f.sin()])))
    )
    c = F.silu(c + w["y_embedder.embedding_table.weight"][y])
    places = [(i * p, j * p) for i in range(grid) for j in range(grid)]
    h = linear("x_embedder", torch.stack([x[:, i : i + p, j : j + p].flatten() for i, j in places]))
    for at in (f"layers.{n}" for n in range(config.num_layers)):
        m = linear(f"{at}.adaLN_modulation.1", c).chunk(6)
        a = rms(f"{at}.attention_norm", h) * (1 + m[1]) + m[0]
        q, k, v = (linear(f"{at}.attention.w{n}", a) for n in "qkv")
        if config.qk_norm:
            q, k = (
                norm(u, 1e-5) * w[f"{at}.attention.{n}.weight"] + w[f"{at}.attention.{n}.bias"]
                for u, n in ((q, "q_norm"), (k, "k_norm"))
            )
        heads = []
        for n, query in enumerate(q.split(d, 1)):
            key, value = (u.split(d, 1)[n * config.kv_heads * d // config.width] for u in (k, v))
            heads.append((turned(query) @ turned(key).T / math.sqrt(d)).softmax(1) @ value)
        h = h + m[2] * linear(f"{at}.attention.wo", torch.cat(heads, 1))
        a = rms(f"{at}.ffn_norm", h) * (1 + m[4]) + m[3]
        inner = F.silu(linear(f"{at}.feed_forward.w1", a)) * linear(f"{at}.feed_forward.w3", a)
        h = h + m[5] * linear(f"{at}.feed_forward.w2", inner)
    shift, scale = linear("final_layer.adaLN_modulation.1", c).chunk(2)
    image = x.new_zeros(config.out_channels, *x.shape[1:])
    for (i, j), token in zip(
        places, linear("final_layer.linear", norm(h, 1e-6) * (1 + scale) + shift)
    ):
        image[:, i : i + p, j : j + p] = token.view(p, p, -1).permute(2, 0, 1)
    return image


@pytest.mark.parametrize("changes", [{}, {"qk_norm": False, "n_kv_heads": None, "patch_size": 4}])
def test_large_dit_follows_its_equations(changes):
    model, batch = tiny_dit("LargeDiT", **changes).double().eval(), latent_batch(rows=3)
    inputs = (batch["latents"].double(), batch["timesteps"], batch["labels"])
    weights = model.state_dict()
    expected = [large_dit_by_its_equations(weights, model.config, *row) for row in zip(*inputs)]
    torch.testing.assert_close(model(*inputs), torch.stack(expected), rtol=0, atol=1e-10)


@KINDS
def test_a_new_model_gives_zero_and_learns_in_its_last_layer_first(kind):
    model, batch = tiny_dit(kind, random=False), latent_batch()
    output = diffusion_forward(model, batch)
    diffusion_loss(output, batch)["loss"].backward()
    assert not output["prediction"].any()
    moved = {name for name, parameter in model.named_parameters() if parameter.grad.any()}
    assert moved == {"final_layer.linear.weight", "final_layer.linear.bias"}


@KINDS
def test_weights_start_from_their_distributions(kind):
    model = tiny_dit(kind, random=False, attention_head_dim=32, num_layers=1, num_classes=20)
    for name, weight in model.state_dict().items():
        if name.endswith("bias") or "adaLN" in name or name.startswith("final_layer"):
            assert not weight.any(), name
        elif "norm" in name:
            assert (weight == 1).all(), name
        elif name.startswith(("t_embedder", "y_embedder")):
            assert weight.std() == pytest.approx(0.02, rel=0.05), name
        elif name != "pos_embed":
            bound = math.sqrt(6 / sum(weight.flatten(1).shape))
            assert 0.98 * bound < weight.abs().max() <= bound * (1 + 1e-6), name


@KINDS
def test_labels_are_dropped_in_training_at_their_rate_or_as_given(kind):
    embedder, labels = tiny_dit(kind).y_embedder, torch.zeros(5000, dtype=torch.long)

    def nulls(dropped=None):
        return (embedder(labels, dropped) == embedder.embedding_table.weight[-1]).all(1)

    torch.manual_seed(0)
    assert nulls().float().mean() == pytest.approx(0.3, abs=0.025)
    given = torch.arange(5000) % 7 == 0
    assert torch.equal(nulls(given), given)
    embedder.eval()
    assert not nulls().any()


def test_wrong_inputs_are_refused():
    batch = latent_batch()
    x, t, y = batch["latents"], batch["timesteps"], batch["labels"]
    with pytest.raises(InputError, match=r"sample_size.*\[3, 8, 8\]"):
        tiny_dit("LargeDiT")(x.reshape(8, 3, 4, 16), t, y)
    with pytest.raises(InputError, match=r"labels have shape \[8, 1\]"):
        tiny_dit()(x, t, y[:, None])
    with pytest.raises(InputError, match="no null label"):
        tiny_dit(class_dropout_prob=0)(x, t, y, batch["dropped"])
