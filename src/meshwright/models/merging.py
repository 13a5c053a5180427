"""Merges a LoRA adapter into the weights of its base, one layer at a time, with PEFT's own code."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from meshwright.models import lora
from meshwright.models.causal_lm import meta_model
from meshwright.models.source import ModelSource


def merged(
    source: ModelSource, adapted: nn.Module, read: Callable[[str], Tensor]
) -> tuple[nn.Module, Callable[[str], Tensor]]:
    """A plain model on the meta device, and the function that makes each of its tensors.

    `adapted` is the model with its adapter, also on the meta device, and `read` gives its tensors.
    """
    from peft.tuners.lora import LoraLayer
    from peft.utils import ModulesToSaveWrapper

    first = lora.first_names(adapted)

    def tensor(name: str) -> Tensor:
        *parts, key = name.split(".")
        path = ""
        for part in parts:
            path = f"{path}.{part}".lstrip(".")
            if isinstance(adapted.get_submodule(path), ModulesToSaveWrapper):
                path += f".modules_to_save.{lora.NAME}"
        layer: Any = adapted.get_submodule(path)
        if not isinstance(layer, LoraLayer):
            return read(first[f"{path}.{key}".lstrip(".")])
        layer = copy.deepcopy(layer)
        state = {own: read(first[f"{path}.{own}"]).float().clone() for own in layer.state_dict()}
        layer.load_state_dict(state, assign=True)
        layer.requires_grad_(False).merge()
        return getattr(layer.get_base_layer(), key).detach()

    plain: Any = meta_model(source)
    paths = {module: path for path, module in plain.named_modules()}
    ends = (
        paths[end] for end in (plain.get_input_embeddings(), plain.get_output_embeddings()) if end
    )
    if any(isinstance(adapted.get_submodule(p), LoraLayer | ModulesToSaveWrapper) for p in ends):
        # The adapter changes the embedding and the head differently, so they cannot stay tied.
        config = copy.deepcopy(source.config)
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        plain = meta_model(replace(source, config=config))
    return plain, tensor
