"""The keys that belong to one task: language or diffusion. This module does not load torch."""

from collections.abc import Mapping

from meshwright.errors import InputError
from meshwright.train.config.run_config import RunConfig

_OF_LANGUAGE = ("seq_len", "tokenizer", "text_key", "data_format", "fit_vocabulary")
_OF_DIFFUSION = ("resolution", "preview_every", "preview_steps", "vae")
_NOT_IN_A_DIT = {"vocab_size": "num_classes", "intermediate_size": "mlp_ratio"}


def fitted_to_task(config: RunConfig, origins: Mapping[str, str]) -> RunConfig:
    """With the task's defaults, and the keys that do nothing put back to theirs and listed."""
    diffusion = config.is_diffusion
    if diffusion:
        for key in config.sizes.keys() & _NOT_IN_A_DIT:
            raise InputError(
                f"{config.model} is a DiT, and has no {key}. See {_NOT_IN_A_DIT[key]}."
            )
        idle = dict.fromkeys(_OF_LANGUAGE, "a DiT reads no text, and its tokens are its patches")
    else:
        for key in config.dit_keys:
            raise InputError(
                f"{key} is a key of DiT, and {config.model} is a language model. Leave it out"
                + (", and give num_hidden_layers." if key == "num_layers" else ".")
            )
        idle = dict.fromkeys(_OF_DIFFUSION, "it is for diffusion models")
    use_ema = diffusion if config.use_ema is None else config.use_ema
    if not use_ema:
        idle["ema_decay"] = "use_ema is false"
    if not config.save:
        idle |= dict.fromkeys(
            ("save_minutes", "keep_checkpoints", "save_optimizer"), "save is false"
        )
    if not config.tensorboard:
        idle["tensorboard_dir"] = "tensorboard is false"
    defaults = {key: RunConfig.model_fields[key].default for key in idle}
    changed = (key for key, default in defaults.items() if getattr(config, key) != default)
    no_effect = {origins.get(key, key): idle[key] for key in changed}
    return config.model_copy(update={**defaults, "use_ema": use_ema, "no_effect": no_effect})
