"""The model of a config."""

from meshwright.models.dit.config import DiTConfig, LargeDiTConfig
from meshwright.models.dit.dit import DiT
from meshwright.models.dit.large import LargeDiT
from meshwright.models.dit.parts import DiffusionTransformer


def build_model(config: DiTConfig) -> DiffusionTransformer:
    """With fresh weights. Under `torch.device("meta")`, `distribute` initialises it in shards."""
    return LargeDiT(config) if isinstance(config, LargeDiTConfig) else DiT(config)
