"""Diffusion: a DiT or a LargeDiT learns to denoise images, or their latents from a VAE.

The data is a feature folder, which `meshwright prepare` makes from images.
"""

from __future__ import annotations

import dataclasses
import json
import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from meshwright.data.corpus import TEST, TRAIN, VALIDATION
from meshwright.data.features import Arrays, FeatureBatches, Features
from meshwright.data.images.feature_layout import Manifest
from meshwright.errors import InputError, warn
from meshwright.models.dit.config import DiTConfig
from meshwright.models.dit.source import is_dit, load_config
from meshwright.train.config.keys import (
    ARCHITECTURE,
    BETWEEN_STEPS,
    INDIRECT,
    NAME_OR_PATH,
    NEUTRAL,
    Count,
    Limit,
    Name,
    Real,
)
from meshwright.train.config.run_config import RunConfig, Size, TaskConfig
from meshwright.train.tasks import splits
from meshwright.train.tasks.base import Batch, DrawPreview, HeldOut, TaskData, TrainingTask
from meshwright.train.tasks.local_rows import ALL_ROWS, LocalRows

if TYPE_CHECKING:
    from torch import Tensor, nn

    from meshwright.api.dist_model import DistModel
    from meshwright.job.process_mesh import ProcessMesh

FEATURES_FILE = "features.json"
"""Beside a model's config: the manifest of the data that it was trained on."""

_SAME_AS = {"num_hidden_layers": "num_layers", "num_key_value_heads": "n_kv_heads"}
_NOT_IN_A_DIT = {"vocab_size": "num_classes", "intermediate_size": "mlp_ratio"}
_PREVIEWS, _EVALUATED = 16, 1024
_Ratio = Annotated[Real | None, INDIRECT, ARCHITECTURE]
_Switch = Annotated[bool | None, INDIRECT, ARCHITECTURE]


class DiffusionConfig(TaskConfig):
    ema_by_default: ClassVar[bool] = True

    sample_size: Size = None
    patch_size: Size = None
    in_channels: Size = None
    num_layers: Annotated[Size, Limit("layers")] = None
    attention_head_dim: Size = None
    mlp_ratio: _Ratio = None
    num_classes: Size = None
    class_dropout_prob: _Ratio = None
    learn_sigma: _Switch = None
    n_kv_heads: Size = None
    multiple_of: Size = None
    ffn_dim_multiplier: _Ratio = None
    norm_eps: _Ratio = None
    qk_norm: _Switch = None

    resolution: Annotated[Count | None, INDIRECT, Limit("pixels")] = None
    preview_every: Annotated[Count | None, NEUTRAL, BETWEEN_STEPS] = None
    preview_steps: Annotated[Count, Field(le=1000), NEUTRAL] = 25
    vae: Annotated[Name | None, NEUTRAL, NAME_OR_PATH] = None

    @property
    def overrides(self) -> dict[str, Any]:
        """The entries of the DiT's config that are overridden."""
        return {key: value for key, value in self.values(ARCHITECTURE).items() if value is not None}

    @classmethod
    def accepts(cls, model: str) -> bool:
        return is_dit(os.path.expanduser(model))

    def recognises(self, model: str, data: Path | None) -> bool:
        return True

    def check_unused(self, model: str) -> None:
        for key in self.overrides:
            raise InputError(
                f"{key} is a key of DiT, and this run does not train {model} as one. Leave it out"
                + (", and give num_hidden_layers." if key == "num_layers" else ".")
            )

    def check(self, config: RunConfig) -> None:
        for key in config.model.sizes.keys() & _NOT_IN_A_DIT:
            raise InputError(
                f"{config.model.name} is a DiT, and has no {key}. See {_NOT_IN_A_DIT[key]}."
            )


def _forward(model: nn.Module, batch: Batch) -> Any:
    from meshwright.models.dit.loss import diffusion_forward

    if "noisy" in batch:  # a step of a preview
        return model(batch["noisy"], batch["timesteps"], batch["labels"])
    return diffusion_forward(model, batch)


class Diffusion(TrainingTask):
    forward_fn = staticmethod(_forward)
    random_inputs = "the latents and the labels"

    def __init__(self, config: RunConfig) -> None:
        from meshwright.models.dit.loss import diffusion_loss

        assert isinstance(config.task_config, DiffusionConfig)
        super().__init__(config)
        self._keys, location = config.task_config, os.path.expanduser(config.model.name)
        self.loss_fn, self.preview_every = diffusion_loss, config.task_config.preview_every
        self.dit = _sized(location, config, config.task_config.overrides)
        self.sample_tokens = self.dit.grid**2
        has_weights = any(Path(location).glob("*.safetensors"))
        if config.model.pretrained and not has_weights:
            raise InputError(
                f"pretrained is true, but {config.model.name} has no weights. Give a folder that "
                "`meshwright export` wrote, or set pretrained to false."
            )
        self.weights = location if has_weights and config.model.pretrained is not False else None

    def meta_model(self) -> nn.Module:
        import torch

        from meshwright.models.dit.build import build_model

        with torch.device("meta"):
            return build_model(self.dit)

    def whole_model(self) -> nn.Module:
        from meshwright.models.dit.build import build_model, load_weights

        return load_weights(self.dit, self.weights) if self.weights else build_model(self.dit)

    def blank_batch(self, rows: int) -> Batch:
        latents = np.zeros((rows, *self.dit.sample_shape), np.float32)
        return _tensors({"latents": latents, "labels": np.zeros(rows, np.int64)})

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
        from meshwright.models.dit.loss import with_draws

        return with_draws(batch, self.dit, seed)

    def identity(self) -> dict[str, Any]:
        return {f"model's {key}": value for key, value in json.loads(self.dit.to_json()).items()}

    def write_model_files(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(self.dit.to_json(), encoding="utf-8")
        (folder / FEATURES_FILE).write_text(self._manifest.to_json(), encoding="utf-8")

    @cached_property
    def _features(self) -> Features:
        config, dit = self._config, self.dit
        if config.data.path is None:
            raise InputError(
                "a DiT has no demo data. Add --data with a feature folder, which `meshwright "
                "prepare` makes from images."
            )
        return Features(config.data.path, dit.sample_shape, dit.num_classes, self._keys.resolution)

    @cached_property
    def _manifest(self) -> Manifest:
        from meshwright.models.dit.vae import USUAL_VAE

        features, vae = self._features, self._keys.vae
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
            warn(message)
        elif vae is not None:
            vae = os.path.abspath(vae) if os.path.exists(vae) else vae
            return dataclasses.replace(found, vae=vae)
        return found

    def read_data(self, own: LocalRows = ALL_ROWS) -> TaskData:
        config, features = self._config, self._features
        proportions = splits.proportions(config, (1, 0, 0))
        indices, held_out = _divided(len(features), proportions), {}
        tokens = self.sample_tokens
        counts = splits.evaluated_samples(config, proportions, tokens, _EVALUATED * tokens)
        for part, count in counts.items():
            if len(indices[part]):
                held_out[part] = self._held_out(indices[part][: count or None], own)
            else:
                splits.explain_empty(config, part)
        among = np.sort(indices[TRAIN])
        batches = (
            FeatureBatches(features, config.training.batch_size, among)
            if config.training.do_train
            else None
        )

        def batch(step: int) -> Batch:
            if batches is None:
                return {}
            return own.of(config.training.batch_size, lambda at: _tensors(batches.batch(step, at)))

        return TaskData(
            f"{len(among):,} images to train on, from {features.paths.features}",
            batch,
            {"fingerprint of the features": features.fingerprint, "number of images": len(among)},
            validation=held_out.get(VALIDATION),
            test=held_out.get(TEST),
        )

    def _held_out(self, indices: NDArray[np.integer], own: LocalRows) -> HeldOut:
        """An image has the same noise and time step in every evaluation."""
        import torch

        from meshwright.models.dit.loss import with_draws

        def read(at: slice) -> Batch:
            rows = [
                with_draws(_tensors(self._features.read([index])), self.dit, int(index))
                for index in indices[at]
            ]
            keys = ("latents", "labels", "noise", "timesteps")
            return {key: torch.cat([row[key] for row in rows]) for key in keys}

        return HeldOut(len(indices), read, own)

    def open_preview(self, mesh: ProcessMesh) -> DrawPreview | None:
        """The model stays on the mesh, so no rank holds it whole. Only rank 0 has the VAE."""
        from meshwright.models.dit.images import check_pixels, save_grid, to_images
        from meshwright.models.dit.sampling import (
            SamplingError,
            check_request,
            denoise,
            usual_guidance,
        )
        from meshwright.models.dit.vae import Vae

        config, dit, manifest = self._config, self.dit, self._manifest
        if not self._keys.preview_every:
            return None
        classes = len(manifest.classes) or dit.num_classes
        labels = [index * classes // _PREVIEWS for index in range(_PREVIEWS)]
        options: dict[str, Any] = {
            "guidance": usual_guidance(dit),
            "steps": self._keys.preview_steps,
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

            rows = config.eval_batch_size
            try:
                latents = denoise(model, dit, mesh.device, labels, batch_size=rows, **options)
            except SamplingError as error:
                warn(f"there is no preview: {error}")
                return
            with mesh.transport.failing_together():
                if mesh.is_main:
                    save_grid(to_images(latents, vae), picture)

        return preview


def _sized(location: str, config: RunConfig, overrides: dict[str, Any]) -> DiTConfig:
    """The DiT's config. The size keys of language models are taken for their DiT equivalents."""
    sizes = config.model.sizes
    width = sizes.pop("hidden_size", None)
    for key, size in sizes.items():
        if overrides.setdefault(_SAME_AS.get(key, key), size) != size:
            raise InputError(f"{key} and {_SAME_AS[key]} are both given. Keep one.")
    if width is not None:
        heads = config.model.num_attention_heads or load_config(location).num_attention_heads
        if overrides.setdefault("attention_head_dim", width // heads) * heads != width:
            raise InputError(
                f"hidden_size is {width}, which is not num_attention_heads ({heads}) times "
                "attention_head_dim. Give those two keys in its place."
            )
    return load_config(location, overrides)


def _divided(count: int, proportions: splits.Proportions) -> list[NDArray[np.integer]]:
    """The indices of each split. They are drawn at random, since the files lie class by class, and
    no key but the split changes them.
    """
    ends = np.round(np.cumsum(proportions) / sum(proportions) * count).astype(int)
    return np.split(np.random.RandomState(0).permutation(count), ends[:-1])


def _tensors(arrays: Arrays) -> dict[str, Tensor]:
    import torch

    return {name: torch.from_numpy(array) for name, array in arrays.items()}
