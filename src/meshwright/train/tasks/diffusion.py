"""Denoising images or their latents, with a DiT or a LargeDiT."""

import dataclasses
import json
import os
import warnings
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from meshwright.api.dist_model import DistModel
from meshwright.data.corpus import TEST, TRAIN, VALIDATION
from meshwright.data.features import Arrays, FeatureBatches, Features
from meshwright.data.images.feature_layout import Manifest
from meshwright.errors import InputError, MeshwrightWarning
from meshwright.job.process_mesh import ProcessMesh
from meshwright.models.dit.build import build_model, load_weights
from meshwright.models.dit.config import DiTConfig
from meshwright.models.dit.images import check_pixels, save_grid, to_images
from meshwright.models.dit.loss import diffusion_forward, diffusion_loss, with_draws
from meshwright.models.dit.sampling import SamplingError, check_request, denoise, usual_guidance
from meshwright.models.dit.source import load_config
from meshwright.models.dit.vae import USUAL_VAE, Vae
from meshwright.train.config.run_config import RunConfig
from meshwright.train.tasks import splits
from meshwright.train.tasks.base import Batch, Data, HeldOut, Preview, TrainingTask
from meshwright.train.tasks.local_rows import ALL_ROWS, LocalRows

FEATURES_FILE = "features.json"
"""Beside a model's config: the manifest of the data that it was trained on."""

_SAME_AS = {"num_hidden_layers": "num_layers", "num_key_value_heads": "n_kv_heads"}
_PREVIEWS, _EVALUATED = 16, 1024


def _forward(model: nn.Module, batch: Batch) -> Any:
    if "noisy" in batch:  # a step of a preview
        return model(batch["noisy"], batch["timesteps"], batch["labels"])
    return diffusion_forward(model, batch)


class Diffusion(TrainingTask):
    forward_fn = staticmethod(_forward)
    loss_fn = staticmethod(diffusion_loss)
    has_perplexity = False

    def __init__(self, config: RunConfig) -> None:
        self._config, location = config, os.path.expanduser(config.model)
        self.dit = _sized(location, config)
        self.sample_tokens = self.dit.grid**2
        has_weights = any(Path(location).glob("*.safetensors"))
        if config.pretrained and not has_weights:
            raise InputError(
                f"pretrained is true, but {config.model} has no weights. Give a folder that "
                "`meshwright export` wrote, or set pretrained to false."
            )
        self.weights = location if has_weights and config.pretrained is not False else None

    def meta_model(self) -> nn.Module:
        with torch.device("meta"):
            return build_model(self.dit)

    def whole_model(self) -> nn.Module:
        return load_weights(self.dit, self.weights) if self.weights else build_model(self.dit)

    def blank_batch(self, rows: int) -> Batch:
        latents = torch.zeros(rows, *self.dit.sample_shape)
        return {"latents": latents, "labels": torch.zeros(rows, dtype=torch.int64)}

    def random_batch(self, rows: int, seed: int) -> Batch:
        random = np.random.default_rng(seed)
        latents = random.standard_normal((rows, *self.dit.sample_shape), np.float32)
        return _tensors(
            {"latents": latents, "labels": random.integers(self.dit.num_classes, size=rows)}
        )

    def smaller(self, layers: int, tp: int) -> tuple[dict[str, int], dict[str, int]]:
        dit, head = self.dit, min(self.dit.attention_head_dim, 8)
        depth = dict.fromkeys(("num_layers", "num_hidden_layers"), min(layers, dit.num_layers))
        return depth, {"attention_head_dim": head, "hidden_size": head * dit.num_attention_heads}

    def for_comparison(self, batch: Batch, seed: int) -> Batch:
        return with_draws(batch, self.dit, seed)

    def identity(self) -> dict[str, Any]:
        return {f"model's {key}": value for key, value in json.loads(self.dit.to_json()).items()}

    def describe(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(self.dit.to_json(), encoding="utf-8")
        (folder / FEATURES_FILE).write_text(self._manifest.to_json(), encoding="utf-8")

    @cached_property
    def _features(self) -> Features:
        config, dit = self._config, self.dit
        if config.data is None:
            raise InputError(
                "a DiT has no demo data. Add --data with a feature folder, which `meshwright "
                "prepare` makes from images."
            )
        return Features(config.data, dit.sample_shape, dit.num_classes, config.resolution)

    @cached_property
    def _manifest(self) -> Manifest:
        features, vae = self._features, self._config.vae
        found = features.manifest or Manifest(
            "pixel" if features.in_pixel_space else "latent",
            None if features.in_pixel_space else USUAL_VAE,
            features.paths.resolution,
            self.dit.sample_shape,
            len(features),
            (),
        )
        if vae is not None and found.space == "pixel":
            message = f"{features.paths.features} holds pixels, so the VAE {vae} is not used."
            warnings.warn(message, MeshwrightWarning, stacklevel=1)
        elif vae is not None:
            vae = os.path.abspath(vae) if os.path.exists(vae) else vae
            return dataclasses.replace(found, vae=vae)
        return found

    def read_data(self, own: LocalRows = ALL_ROWS) -> Data:
        config, features = self._config, self._features
        shares = splits.shares(config, (1, 0, 0))
        indices, held_out = _divided(len(features), shares), {}
        tokens = self.sample_tokens
        counts = splits.evaluated_samples(config, shares, tokens, _EVALUATED * tokens)
        for part, count in counts.items():
            if len(indices[part]):
                held_out[part] = self._held_out(indices[part][: count or None], own)
            else:
                splits.explain_empty(config, part)
        among = np.sort(indices[TRAIN])
        batches = FeatureBatches(features, config.batch_size, among) if config.do_train else None

        def batch(step: int) -> Batch:
            if batches is None:
                return {}
            return own.of(config.batch_size, lambda at: _tensors(batches.batch(step, at)))

        return Data(
            f"{len(among):,} images to train on, from {features.paths.features}",
            batch,
            {"fingerprint of the features": features.fingerprint, "number of images": len(among)},
            validation=held_out.get(VALIDATION),
            test=held_out.get(TEST),
        )

    def _held_out(self, indices: NDArray[np.integer], own: LocalRows) -> HeldOut:
        """An image has the same noise and time step in every evaluation."""

        def read(at: slice) -> Batch:
            rows = [
                with_draws(_tensors(self._features.read([index])), self.dit, int(index))
                for index in indices[at]
            ]
            keys = ("latents", "labels", "noise", "timesteps")
            return {key: torch.cat([row[key] for row in rows]) for key in keys}

        return HeldOut(len(indices), read, own)

    def open_preview(self, mesh: ProcessMesh) -> Preview | None:
        """The model stays on the mesh, so no rank holds it whole. Only rank 0 has the VAE."""
        config, dit, manifest = self._config, self.dit, self._manifest
        if not config.preview_every:
            return None
        classes = len(manifest.classes) or dit.num_classes
        labels = [index * classes // _PREVIEWS for index in range(_PREVIEWS)]
        options: dict[str, Any] = {
            "guidance": usual_guidance(dit),
            "steps": config.preview_steps,
            "scheduler": "ddim",
        }
        check_request(dit, labels, **options)
        vae = Vae(manifest.vae, mesh.device) if manifest.vae and mesh.is_main else None
        if mesh.is_main:
            check_pixels(dit.in_channels, vae)

        def preview(run: DistModel, picture: Path) -> None:
            def model(noisy: Tensor, timesteps: Tensor, labels: Tensor) -> Tensor:
                batch = {"noisy": noisy, "timesteps": timesteps.contiguous(), "labels": labels}
                return run.predict()(batch)

            rows = config.eval_batch_size or config.batch_size
            try:
                latents = denoise(model, dit, mesh.device, labels, batch_size=rows, **options)
            except SamplingError as error:
                warnings.warn(f"there is no preview: {error}", MeshwrightWarning, stacklevel=1)
                return
            with mesh._transport.failing_together():
                if mesh.is_main:
                    save_grid(to_images(latents, vae), picture)

        return preview


def _sized(location: str, config: RunConfig) -> DiTConfig:
    """The size keys of language models mean the same here."""
    overrides, sizes = config.dit_keys, config.sizes
    width = sizes.pop("hidden_size", None)
    for key, size in sizes.items():
        if overrides.setdefault(_SAME_AS.get(key, key), size) != size:
            raise InputError(f"{key} and {_SAME_AS[key]} are both given. Keep one.")
    if width is not None:
        heads = config.num_attention_heads or load_config(location).num_attention_heads
        if overrides.setdefault("attention_head_dim", width // heads) * heads != width:
            raise InputError(
                f"hidden_size is {width}, which is not num_attention_heads ({heads}) times "
                "attention_head_dim. Give those two keys in its place."
            )
    return load_config(location, overrides)


def _divided(count: int, shares: splits.Shares) -> list[NDArray[np.integer]]:
    """At random, since the files lie class by class. No key but the split changes the parts."""
    ends = np.round(np.cumsum(shares) / sum(shares) * count).astype(int)
    return np.split(np.random.RandomState(0).permutation(count), ends[:-1])


def _tensors(arrays: Arrays) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
