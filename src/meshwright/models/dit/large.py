"""LargeDiT: DiT's conditioning on Llama's blocks, with rotary positions over the token index."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from meshwright.models.dit.config import LargeDiTConfig
from meshwright.models.dit.layers import (
    DiffusionTransformer,
    FinalLayer,
    Modulation,
    angles,
    modulated,
)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Element i of a head is paired with element i + d/2."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Attention(nn.Module):
    def __init__(self, config: LargeDiTConfig) -> None:
        super().__init__()
        self.head_dim = config.attention_head_dim
        width, kv_width = config.width, config.kv_heads * self.head_dim
        self.grouped = kv_width != width
        self.wq = nn.Linear(width, width, bias=False)
        self.wk = nn.Linear(width, kv_width, bias=False)
        self.wv = nn.Linear(width, kv_width, bias=False)
        self.wo = nn.Linear(width, width, bias=False)
        self.q_norm = nn.LayerNorm(width) if config.qk_norm else nn.Identity()
        self.k_norm = nn.LayerNorm(kv_width) if config.qk_norm else nn.Identity()

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        projected = self.q_norm(self.wq(x)), self.k_norm(self.wk(x)), self.wv(x)
        q, k, v = (part.unflatten(2, (-1, self.head_dim)).transpose(1, 2) for part in projected)
        q, k = (_rotated(part, cos, sin).to(v.dtype) for part in (q, k))
        mixed = F.scaled_dot_product_attention(q, k, v, enable_gqa=self.grouped)
        return self.wo(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, config: LargeDiTConfig) -> None:
        super().__init__()
        self.w1 = nn.Linear(config.width, config.ffn_width, bias=False)
        self.w2 = nn.Linear(config.ffn_width, config.width, bias=False)
        self.w3 = nn.Linear(config.width, config.ffn_width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Block(nn.Module):
    def __init__(self, config: LargeDiTConfig) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(config.width, config.norm_eps)
        self.attention = Attention(config)
        self.ffn_norm = nn.RMSNorm(config.width, config.norm_eps)
        self.feed_forward = FeedForward(config)
        self.adaLN_modulation = Modulation(config, 6)

    def forward(self, x: Tensor, condition: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2 = self.adaLN_modulation(condition)
        x = x + gate1 * self.attention(modulated(self.attention_norm(x), shift1, scale1), cos, sin)
        return x + gate2 * self.feed_forward(modulated(self.ffn_norm(x), shift2, scale2))


class LargeDiT(DiffusionTransformer):
    def __init__(self, config: LargeDiTConfig) -> None:
        super().__init__(config)
        self.x_embedder = nn.Linear(config.in_channels * config.patch_size**2, config.width)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.num_layers))
        self.final_layer = FinalLayer(config)
        self.init_weights()

    def _transform(self, x: Tensor, condition: Tensor) -> Tensor:
        grid, patch = self.config.grid, self.config.patch_size
        exact = torch.promote_types(x.dtype, torch.float32)
        positions = torch.arange(grid**2, dtype=exact, device=x.device)
        turned = angles(positions, self.config.attention_head_dim // 2)
        cos, sin = turned.cos(), turned.sin()
        patches = x.reshape(*x.shape[:2], grid, patch, grid, patch).permute(0, 2, 4, 1, 3, 5)
        # Under autocast this keeps the residual stream, and its norms, in the weights' type.
        x = self.x_embedder(patches.flatten(3).flatten(1, 2)).to(x.dtype)
        for layer in self.layers:
            x = layer(x, condition, cos, sin)
        return x
