"""Draws latents from a trained DiT with classifier-free guidance, on a scheduler of diffusers."""

import difflib
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.errors import InputError, MeshwrightError
from meshwright.extras import diffusion_extra
from meshwright.models.dit.config import DiTConfig
from meshwright.models.dit.layers import DiffusionTransformer
from meshwright.models.dit.schedule import FIRST_BETA, LAST_BETA, STEPS

SCHEDULERS = {
    "ddim": "DDIMScheduler",
    "ddpm": "DDPMScheduler",
    "deis": "DEISMultistepScheduler",
    "dpm-solver": "DPMSolverMultistepScheduler",
    "euler": "EulerDiscreteScheduler",
    "euler-ancestral": "EulerAncestralDiscreteScheduler",
    "heun": "HeunDiscreteScheduler",
    "unipc": "UniPCMultistepScheduler",
}
"""Either name of a scheduler is accepted."""

_GUIDANCE = 4.0

Denoiser = Callable[[Tensor, Tensor, Tensor], Tensor]
"""A model's call: noisy latents, time steps and labels in, its prediction out."""


class SamplingError(MeshwrightError):
    pass


def sample(model: DiffusionTransformer, labels: Sequence[int], **options: Any) -> Tensor:
    """`denoise` with a plain, whole model, which is in evaluation mode during the call."""
    modes = {module: module.training for module in model.modules()}
    try:
        device = next(model.parameters()).device
        return denoise(model.eval(), model.config, device, labels, **options)
    finally:
        for module, training in modes.items():
            module.training = training


@torch.no_grad()
def denoise(
    model: Denoiser,
    config: DiTConfig,
    device: torch.device,
    labels: Sequence[int],
    *,
    guidance: float = _GUIDANCE,
    steps: int = 25,
    scheduler: str = "ddim",
    seed: int = 0,
    batch_size: int = 64,
    progress: Callable[[int, int], None] | None = None,
) -> Tensor:
    """One latent for each label, in fp32. Torch's generator is not touched.

    Args:
        guidance: The noise is null + guidance * (labelled - null). Up to 1 it is the labelled one.
        batch_size: The most rows in one call of the model.
        progress: Called with the steps done, and all steps.
    """
    check_request(config, labels, guidance=guidance, steps=steps, scheduler=scheduler)
    if batch_size < 1:
        raise InputError(f"batch_size is {batch_size}. Give a whole number from 1.")
    solver = _scheduler(scheduler)
    solver.set_timesteps(steps, device=device)
    generator = torch.Generator().manual_seed(seed)  # on the CPU: the same noise on any device
    x = torch.randn(len(labels), *config.sample_shape, generator=generator).to(device)
    x = x * solver.init_noise_sigma
    y = torch.as_tensor(labels, device=device).long()
    for done, t in enumerate(solver.timesteps, start=1):
        scaled = solver.scale_model_input(x, t)
        noise = _noise(model, scaled, t, y, batch_size)
        if guidance > 1:
            null = _noise(model, scaled, t, torch.full_like(y, config.num_classes), batch_size)
            noise = null + guidance * (noise - null)
        x = solver.step(noise, t, x, **_accepted(solver.step, generator=generator)).prev_sample
        if progress is not None:
            progress(done, len(solver.timesteps))
    if not x.isfinite().all():
        raise SamplingError(
            "sampling gave values that are not finite. Check the weights, or lower the guidance."
        )
    return x


def usual_guidance(config: DiTConfig) -> float:
    return _GUIDANCE if config.has_null_label else 1.0


def check_request(
    config: DiTConfig, labels: Sequence[int], *, guidance: float, steps: int, scheduler: str
) -> None:
    """Raise what `sample` would raise, before there is a model to sample from."""
    if not len(labels):
        raise InputError("there are no labels to sample. Give at least one class.")
    for label in labels:
        if not 0 <= label < config.num_classes or label != int(label):
            raise InputError(
                f"the label {label} is no class of the model. Give 0 to {config.num_classes - 1}."
            )
    if not math.isfinite(guidance):
        raise InputError(f"guidance is {guidance}. Give a finite number, such as 4.")
    if guidance > 1 and not config.has_null_label:
        raise InputError(
            f"guidance is {guidance}, but with class_dropout_prob 0 the model has no null label "
            "to guide away from. Give guidance 1."
        )
    if not 1 <= steps <= STEPS:
        raise InputError(f"steps is {steps}. Give 1 to {STEPS}.")
    solver = _scheduler(scheduler)
    solver.set_timesteps(steps)
    if solver.order == 1 and len(solver.timesteps.unique()) < len(solver.timesteps):
        raise InputError(f"with {steps} steps, {scheduler} repeats a time step. Give fewer.")


def _noise(model: Denoiser, x: Tensor, t: Tensor, y: Tensor, rows: int) -> Tensor:
    parts = [model(a, t.expand(len(a)), b) for a, b in zip(x.split(rows), y.split(rows))]
    return torch.cat(parts)[:, : x.shape[1]].float()


def _scheduler(name: str) -> Any:
    class_name = SCHEDULERS.get(name.lower(), name)
    if class_name not in SCHEDULERS.values():
        (near,) = difflib.get_close_matches(name.lower(), list(SCHEDULERS), 1, 0)
        raise InputError(
            f'there is no scheduler "{name}". The nearest is "{near}", of {", ".join(SCHEDULERS)}.'
        )
    kind = getattr(diffusion_extra("diffusers", "sampling"), class_name)
    return kind(
        num_train_timesteps=STEPS,
        beta_start=FIRST_BETA,
        beta_end=LAST_BETA,
        beta_schedule="linear",
        **_accepted(kind.__init__, clip_sample=False),
    )


def _accepted(function: Callable[..., Any], **options: Any) -> dict[str, Any]:
    return {k: v for k, v in options.items() if k in inspect.signature(function).parameters}
