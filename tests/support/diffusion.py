"""Tiny diffusion transformers, and batches for them."""

import torch

from meshwright.models.dit.build import build_model
from meshwright.models.dit.config import DiTConfig, LargeDiTConfig
from meshwright.models.dit.loss import diffusion_forward, diffusion_loss, with_draws

_SIZES = {
    "sample_size": 8,
    "in_channels": 3,
    "num_layers": 2,
    "num_attention_heads": 4,
    "attention_head_dim": 8,
    "num_classes": 5,
    "class_dropout_prob": 0.3,
}
TINY = {
    "DiT": DiTConfig(**_SIZES),
    "LargeDiT": LargeDiTConfig(**_SIZES, n_kv_heads=2, multiple_of=16),
}
DIFFUSION = {"forward_fn": diffusion_forward, "loss_fn": lambda o, b: diffusion_loss(o, b)["loss"]}


def tiny_dit(kind="DiT", random=True, **changes):
    """A new model's zero gates hide most gradients, so by default every weight is disturbed."""
    with torch.random.fork_rng():
        torch.default_generator.set_state(torch.Generator().manual_seed(0).get_state())
        model = build_model(TINY[kind].changed(changes))
        if random:
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter += 0.08 * torch.randn_like(parameter)
    return model


def latent_batch(seed=0, rows=8, draws=True, config=TINY["DiT"]):
    """With `draws`, its first row is at time step 0, where the loss has another form."""
    generator = torch.Generator().manual_seed(1000 + seed)
    batch = {
        "latents": torch.randn(rows, *config.sample_shape, generator=generator),
        "labels": torch.randint(config.num_classes, (rows,), generator=generator),
    }
    if draws:
        batch = with_draws(batch, config, seed)
        batch["timesteps"][0] = 0
    return batch
