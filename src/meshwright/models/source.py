"""What the name of a model stands for: a built-in size, a folder or a hub repository."""

import os
from dataclasses import dataclass
from pathlib import Path

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, PreTrainedConfig

from meshwright.errors import InputError, UnsupportedError
from meshwright.models.reading import as_input_error
from meshwright.models.sizes import SIZES

# Formats that we cannot load count too: such a folder must fail, not start from fresh weights.
_WEIGHTS = (".safetensors", ".index.json", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".pdparams")
_CHOICES = (
    f"Give a hub name, a folder that holds config.json, or a built-in size ({', '.join(SIZES)})."
)


@dataclass(frozen=True)
class ModelSource:
    """A model's architecture, and where its files are.

    Attributes:
        name: As the user wrote it.
        location: The folder or hub name. A built-in size has none.
        has_weights: False where the model starts from fresh weights.
    """

    name: str
    config: PreTrainedConfig
    location: str | None
    has_weights: bool

    @property
    def vocab_size(self) -> int:
        return self.config.get_text_config().vocab_size

    @property
    def longest_sequence(self) -> int | None:
        """The size of the position table. Rotary positions are computed, and have no limit."""
        config = self.config.get_text_config()
        if getattr(config, "rope_parameters", None):
            return None
        for key in ("max_position_embeddings", "max_seq_len"):
            if (limit := getattr(config, key, None) or 0) > 0:
                return limit
        return None


def find_model(name: str) -> ModelSource:
    """Read the config of `name`, and no weights. A folder wins over a built-in size."""
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        if not os.path.isfile(path / "config.json"):
            raise InputError(f"the folder {name} holds no config.json. {_CHOICES}")
        has_weights = any(file.name.lower().endswith(_WEIGHTS) for file in path.iterdir())
        return ModelSource(name, _read_config(name, str(path)), str(path), has_weights)
    if name.lower() in SIZES:
        return ModelSource(name, AutoConfig.for_model(**SIZES[name.lower()]), None, False)
    if os.path.exists(path):
        raise UnsupportedError(
            f"the model {name} is a file, and this version reads no DiT JSON or other "
            f"single-file model. {_CHOICES}"
        )
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise InputError(f"the model folder {name} does not exist. {_CHOICES}")
    return ModelSource(name, _read_config(name, name), name, True)


def _read_config(name: str, location: str) -> PreTrainedConfig:
    with as_input_error(f"cannot load the model {name}", _CHOICES):
        config = AutoConfig.from_pretrained(location, trust_remote_code=False)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(
            f"{name} is a {config.model_type} model, not a causal language model. "
            "Give one that is, or train this one from Python with meshwright.distribute."
        )
    if getattr(config, "quantization_config", None):
        raise InputError(f"{name} is quantized and cannot be trained. Give its unquantized form.")
    return config
