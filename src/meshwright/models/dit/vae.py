"""Encodes images to latents and decodes them again, with a frozen VAE of diffusers."""

import os

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from meshwright.errors import InputError
from meshwright.extras import diffusion_extra
from meshwright.models.reading import as_input_error

USUAL_VAE = "stabilityai/sd-vae-ft-mse"
"""The VAE that made the feature folders that PaddleMIX and fast-DiT publish."""

_DECODED_AT_ONCE = 8


class Vae:
    """A frozen `AutoencoderKL`, from a hub name or a folder. `seed` is for `encode`'s draws.

    Latents are shifted and scaled as its config says: by 0.18215 for Stable Diffusion's.
    """

    def __init__(
        self, source: str | os.PathLike[str], device: str | torch.device = "cpu", seed: int = 0
    ) -> None:
        self.name = os.fspath(source)
        kind = diffusion_extra("diffusers", "a VAE").AutoencoderKL
        remedy = "Give the hub name or the folder of an AutoencoderKL of diffusers."
        with as_input_error(f"cannot load the VAE {self.name}", remedy):
            if (found := kind.load_config(self.name).get("_class_name")) != kind.__name__:
                raise InputError(f"the config of {self.name} is of a {found or 'model'}. {remedy}")
            model, report = kind.from_pretrained(
                self.name, low_cpu_mem_usage=False, output_loading_info=True
            )
        if report["missing_keys"]:
            raise InputError(f"the VAE {self.name} lacks {min(report['missing_keys'])}. {remedy}")
        self._model = model.to(device).eval().requires_grad_(False)
        self._scale, self._shift = model.config.scaling_factor, model.config.shift_factor or 0.0
        self._generator = torch.Generator().manual_seed(seed)
        self.image_channels: int = model.config.in_channels
        self.latent_channels: int = model.config.latent_channels
        self.downscale: int = 2 ** (len(model.config.block_out_channels) - 1)

    def encode(self, images: NDArray[np.float32]) -> NDArray[np.float32]:
        """One draw from the posterior of each image `[C, R, R]`, whose values are from -1 to 1."""
        if images.shape[1] != self.image_channels or images.shape[2] % self.downscale:
            raise InputError(
                f"the images have shape {list(images.shape[1:])}. The VAE {self.name} takes "
                f"{self.image_channels} channels, and a resolution that {self.downscale} divides."
            )
        posterior = self._model.encode(torch.from_numpy(images).to(self._model.device)).latent_dist
        return ((posterior.sample(self._generator) - self._shift) * self._scale).cpu().numpy()

    def check_latents(self, channels: int) -> None:
        if channels != self.latent_channels:
            raise InputError(
                f"the latents have {channels} channels, and the VAE {self.name} decodes "
                f"{self.latent_channels}. Give the VAE that made the training data."
            )

    def decode(self, latents: Tensor) -> Tensor:
        """Images whose values are about -1 to 1."""
        self.check_latents(latents.shape[1])
        unscaled = latents.to(self._model.device, torch.float32) / self._scale + self._shift
        return torch.cat([self._model.decode(z).sample for z in unscaled.split(_DECODED_AT_ONCE)])
