"""Decodes sampled latents to images, and saves images as one PNG grid."""

import math
import os
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright.errors import InputError
from meshwright.extras import diffusion_extra
from meshwright.files import replacing
from meshwright.models.dit.vae import Vae

_SMALLEST_CELL, _BORDER = 64, 2


def check_pixels(channels: int, vae: Vae | None) -> None:
    """Raise unless latents with these channels can be shown."""
    if vae is not None:
        vae.check_latents(channels)
    elif channels not in (1, 3):
        raise InputError(
            f"the latents have {channels} channels, so they are not grey or RGB pixels. "
            "Give the VAE that made the training data."
        )


def to_images(latents: Tensor, vae: Vae | None = None) -> Tensor:
    """`[B, 1 or 3, R, R]` on the CPU, from 0 to 1. Without a VAE, the latents are pixels."""
    check_pixels(latents.shape[1], vae)
    decoded = latents if vae is None else vae.decode(latents)
    return (decoded.float() / 2 + 0.5).clamp(0, 1).cpu()


def save_grid(images: Tensor, path: str | os.PathLike[str], columns: int | None = None) -> None:
    """Write the result of `to_images` row by row, by default about as wide as high.

    Small images are enlarged by repeating their pixels.
    """
    pillow, path = diffusion_extra("PIL.Image", "writing a PNG"), Path(path)
    columns = math.ceil(math.sqrt(len(images))) if columns is None else columns
    if columns < 1:
        raise InputError(f"columns is {columns}. Give a whole number from 1.")
    zoom = math.ceil(_SMALLEST_CELL / images.shape[-1])
    cells = (images * 255).round().to(torch.uint8)
    cells = cells.repeat_interleave(zoom, 2).repeat_interleave(zoom, 3)
    cells = F.pad(cells, (_BORDER, 0, _BORDER, 0, 0, 0, 0, -len(images) % columns), value=255)
    grid = torch.cat([torch.cat(tuple(row), dim=2) for row in cells.split(columns)], dim=1)
    pixels = F.pad(grid, (0, _BORDER, 0, _BORDER), value=255).permute(1, 2, 0).squeeze(2)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            pillow.fromarray(pixels.contiguous().numpy()).save(partial, format="PNG")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Give another path.") from error
