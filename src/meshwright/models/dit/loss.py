"""The diffusion loss with learned variance, as `forward_fn` and `loss_fn` of `distribute`.

A batch has "latents" `[B, C, S, S]` and "labels" `[B]`. It may bring its own draws: "noise" like
the latents, integer "timesteps" `[B]`, and boolean "dropped" `[B]`. The rest is drawn here.
"""

import difflib
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.errors import BatchError
from meshwright.models.dit.config import DiTConfig
from meshwright.models.dit.schedule import STEPS, coefficients

Batch = Mapping[str, Tensor]
_KEYS = ("latents", "labels", "noise", "timesteps", "dropped")
_HALF_BIN = 1 / 255


def diffusion_forward(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    noisy, draws = add_noise(batch)
    prediction = model(noisy, draws["timesteps"], batch["labels"], batch.get("dropped"))
    return {"prediction": prediction, **draws}


def add_noise(batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """The noisy latents, and the "noise" and "timesteps" that made them."""
    _check(batch)
    latents = _widened(batch["latents"])
    timesteps, noise = batch.get("timesteps"), batch.get("noise")
    if timesteps is None:
        timesteps = torch.randint_like(batch["labels"], STEPS, dtype=torch.int64)
    noise = torch.randn_like(latents) if noise is None else _widened(noise)
    at = coefficients(timesteps, latents.dtype)
    return at.signal * latents + at.noise * noise, {"noise": noise, "timesteps": timesteps}


def diffusion_loss(output: Batch, batch: Batch) -> dict[str, Tensor]:
    """The "loss" is "mse" on the noise plus "vb", the variational bound in bits, all in fp32.

    `output` has "prediction", "noise" and "timesteps". A prediction with no variance half, as
    with `learn_sigma` off, has no "vb": its loss is the "mse" alone.
    """
    prediction, noise = _widened(output["prediction"]), output["noise"]
    if prediction.shape == noise.shape:
        mse = (prediction - noise).square().mean()
        return {"loss": mse, "mse": mse}
    predicted_noise, variance = prediction.chunk(2, dim=1)
    error = predicted_noise - noise
    mse = error.square().mean()
    nats = _bound(error.detach(), variance, _widened(batch["latents"]), output["timesteps"])
    vb = nats.mean() / math.log(2)
    return {"loss": mse + vb, "mse": mse, "vb": vb}


def with_draws(batch: Batch, config: DiTConfig, seed: int) -> dict[str, Tensor]:
    """The batch with all its draws, so that plain PyTorch can train on the very same numbers."""
    generator, latents = torch.Generator().manual_seed(seed), batch["latents"]
    draws = {
        "timesteps": torch.randint(STEPS, latents.shape[:1], generator=generator),
        "noise": torch.randn(latents.shape, generator=generator),
    }
    if config.has_null_label:
        draws["dropped"] = torch.rand(len(latents), generator=generator) < config.class_dropout_prob
    return {**{name: drawn.to(latents.device) for name, drawn in draws.items()}, **batch}


def _bound(error: Tensor, variance: Tensor, latents: Tensor, timesteps: Tensor) -> Tensor:
    """For each element: KL(true posterior, the model's), or at step 0 the negative log-likelihood.

    The two means differ by a multiple of the noise's error. Taking their gap from that, and the
    log-variances' from the model's value, spares fp32 the differences of near-equal numbers.
    """
    at = coefficients(timesteps, error.dtype)
    excess = (variance + 1) / 2 * at.log_range
    precision = torch.exp(-(at.log_variance + excess) / 2)
    gap = at.gap * error
    divergence = (excess + torch.expm1(-excess) + (gap * precision).square()) / 2
    first = (timesteps == 0)[:, None, None, None]
    return torch.where(first, -_bin_mass(latents, gap, precision).log(), divergence)


def _bin_mass(latents: Tensor, gap: Tensor, precision: Tensor) -> Tensor:
    """A normal's mass on the 8-bit bin of each value. The two end bins reach to infinity.

    With the normal's distribution function as a sigmoid, s(a) - s(b) = s(a) s(-b) (1 - e^(b - a)),
    which keeps its digits in the tails.
    """
    upper, lower = (_logit((gap + edge) * precision) for edge in (_HALF_BIN, -_HALF_BIN))
    below, above = upper.sigmoid(), (-lower).sigmoid()
    inside = below * above * -torch.expm1(lower - upper)
    mass = torch.where(latents < -0.999, below, torch.where(latents > 0.999, above, inside))
    return mass.clamp(min=1e-12)


def _logit(z: Tensor) -> Tensor:
    return 2 * math.sqrt(2 / math.pi) * (z + 0.044715 * z**3)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _check(batch: Any) -> None:
    if not isinstance(batch, Mapping) or not {"latents", "labels"} <= batch.keys():
        raise BatchError('a batch for diffusion is a dict with "latents" and "labels". Give both.')
    latents = batch["latents"]
    if latents.dim() != 4 or not latents.is_floating_point():
        raise BatchError(
            f'"latents" is {latents.dtype} of shape {list(latents.shape)}. Give floats of shape '
            "[batch, channels, size, size]."
        )
    for key, tensor in batch.items():
        if key not in _KEYS:
            (near,) = difflib.get_close_matches(str(key), _KEYS, 1, 0)
            raise BatchError(f'the diffusion loss reads no "{key}". The nearest is "{near}".')
        if key in ("latents", "noise"):
            shape, kind, fits = latents.shape, "floats", tensor.is_floating_point()
        elif key == "dropped":
            shape, kind, fits = latents.shape[:1], "booleans", tensor.dtype == torch.bool
        else:
            shape, kind = latents.shape[:1], "int64"
            fits = tensor.dtype in (torch.int32, torch.int64)
        if tensor.shape != shape or not fits:
            raise BatchError(
                f'"{key}" is {tensor.dtype} of shape {list(tensor.shape)}. Give {kind} of shape '
                f"{list(shape)}."
            )
