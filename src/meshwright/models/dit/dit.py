"""DiT: a vision transformer whose norms are modulated by the time step and the label."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from meshwright.models.dit.config import DiTConfig
from meshwright.models.dit.layers import (
    DiffusionTransformer,
    FinalLayer,
    Modulation,
    angles,
    modulated,
    plain_norm,
)


class PatchEmbedder(nn.Module):
    def __init__(self, config: DiTConfig) -> None:
        super().__init__()
        patch = config.patch_size
        self.proj = nn.Conv2d(config.in_channels, config.width, patch, stride=patch)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(x).flatten(2).transpose(1, 2)


class Attention(nn.Module):
    def __init__(self, config: DiTConfig) -> None:
        super().__init__()
        self.heads = (config.num_attention_heads, config.attention_head_dim)
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.proj = nn.Linear(config.width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            part.unflatten(2, self.heads).transpose(1, 2) for part in self.qkv(x).chunk(3, 2)
        )
        return self.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, config: DiTConfig) -> None:
        super().__init__()
        self.fc1 = nn.Linear(config.width, config.ffn_width)
        self.fc2 = nn.Linear(config.ffn_width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x), approximate="tanh"))


class Block(nn.Module):
    def __init__(self, config: DiTConfig) -> None:
        super().__init__()
        self.norm1, self.attn = plain_norm(config.width), Attention(config)
        self.norm2, self.mlp = plain_norm(config.width), Mlp(config)
        self.adaLN_modulation = Modulation(config, 6)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2 = self.adaLN_modulation(condition)
        x = x + gate1 * self.attn(modulated(self.norm1(x), shift1, scale1))
        return x + gate2 * self.mlp(modulated(self.norm2(x), shift2, scale2))


class DiT(DiffusionTransformer):
    """`pos_embed` is trained, as in PaddleMIX. Freeze it to follow the original DiT."""

    def __init__(self, config: DiTConfig) -> None:
        super().__init__(config)
        self.x_embedder = PatchEmbedder(config)
        self.pos_embed = nn.Parameter(torch.empty(config.grid**2, config.width))
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.num_layers))
        self.final_layer = FinalLayer(config)
        self.init_weights()

    @torch.no_grad()
    def init_weights(self) -> None:
        super().init_weights()
        grid = self.config.grid
        tokens = torch.arange(grid**2, device=self.pos_embed.device)
        waves = []
        for place in (tokens % grid, tokens // grid):
            turned = angles(place.double(), self.config.width // 4)
            waves += [turned.sin(), turned.cos()]
        self.pos_embed.copy_(torch.cat(waves, dim=1))

    def _transform(self, x: Tensor, condition: Tensor) -> Tensor:
        x = self.x_embedder(x) + self.pos_embed
        for block in self.blocks:
            x = block(x, condition)
        return x
