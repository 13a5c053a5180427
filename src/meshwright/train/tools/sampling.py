"""`meshwright sample`: one device draws images from a DiT's run, checkpoint or export."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from meshwright.checkpoint.reading import Reader
from meshwright.data.images.feature_layout import Manifest
from meshwright.errors import InputError
from meshwright.files import explaining_write_errors
from meshwright.models.dit.build import build_model, filled, load_weights
from meshwright.models.dit.images import check_pixels, to_images
from meshwright.models.dit.layers import DiffusionTransformer
from meshwright.models.dit.sampling import check_request, sample
from meshwright.models.dit.source import is_dit, load_config
from meshwright.models.dit.vae import Vae
from meshwright.train.launch.devices import one_device
from meshwright.train.run_folder import MODEL_FOLDER, find_checkpoint, is_of_a_run
from meshwright.train.tasks.diffusion import FEATURES_FILE
from meshwright.train.tools.saved_model import stored_names
from meshwright.train.trainer.ema import EMA

_SHOWN_CLASSES = 16


@dataclass(frozen=True)
class SampledImages:
    """`images` are `[B, 1 or 3, R, R]`, from 0 to 1. `weights` says which were used."""

    images: Tensor
    labels: list[int]
    weights: str

    def save_arrays(self, path: Path) -> None:
        pixels = (self.images * 255).round().to(torch.uint8).permute(0, 2, 3, 1)
        with explaining_write_errors(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                np.savez(file, images=pixels.numpy(), labels=np.array(self.labels))


class TrainedDiT:
    """A DiT that can be sampled from. Making one reads its config, and no weights."""

    def __init__(self, source: Path) -> None:
        self._checkpoint: Path | None = None
        self._folder = source
        if is_of_a_run(source):
            self._checkpoint, run = find_checkpoint(source)
            self._folder = run / MODEL_FOLDER
        if not (self._folder.is_dir() and is_dit(self._folder)):
            raise InputError(
                f"{source} holds no trained DiT. Give the --out of a run that trained one, one of "
                "the checkpoints in it, or an export."
            )
        self.config, manifest = load_config(self._folder), self._folder / FEATURES_FILE
        self._manifest = Manifest.read(manifest) if manifest.exists() else None

    def labels(self, words: Sequence[str]) -> list[int]:
        """The label for each class name or number. With no words, those of up to 16 classes."""
        names = self._manifest.classes if self._manifest else ()
        if not words:
            count = len(names) or self.config.num_classes
            shown = min(count, _SHOWN_CLASSES)
            return [index * count // shown for index in range(shown)]
        for word in words:
            if word not in names and not word.isdecimal():
                known = f", or a name such as {', '.join(names[:5])}" if names else ""
                raise InputError(f'there is no class "{word}". Give a label from 0{known}.')
        return [names.index(word) if word in names else int(word) for word in words]

    def sample(
        self,
        labels: list[int],
        *,
        ema: bool | None,
        vae: str | None,
        device: str,
        request: dict[str, Any],
        **options: Any,
    ) -> SampledImages:
        """With `ema` None, the moving average is used if there is one."""
        check_request(self.config, labels, **request)
        where, vae = one_device(device), vae or (self._manifest.vae if self._manifest else None)
        decoder = Vae(vae, where) if vae else None
        check_pixels(self.config.in_channels, decoder)
        model, is_ema = self._load(ema is not False)
        if ema and not is_ema:
            raise InputError("--ema is given, but the run kept no moving average. Leave it out.")
        latents = sample(model.to(where), labels, **request, **options)
        kind = "the moving average" if is_ema else "the weights"
        return SampledImages(
            to_images(latents, decoder), labels, f"{kind} in {self._checkpoint or self._folder}"
        )

    def _load(self, ema: bool) -> tuple[DiffusionTransformer, bool]:
        if self._checkpoint is None:
            is_ema = ema and (self._folder / EMA).is_dir()
            folder = self._folder / EMA if is_ema else self._folder
            return load_weights(self.config, folder), is_ema
        with torch.device("meta"):
            model = build_model(self.config)
        reader = Reader(self._checkpoint)
        names = stored_names(reader, model, ema)
        tensors = {name: reader.whole(stored) for name, stored in names.items()}
        is_ema = names != stored_names(reader, model, False)
        return filled(self.config, tensors, self._checkpoint), is_ema
