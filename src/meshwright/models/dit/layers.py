"""The layers that DiT and LargeDiT share: time and label embeddings, adaLN, and the last layer."""

import math

import torch
from torch import Tensor, nn

from meshwright.errors import InputError
from meshwright.models.dit.config import DiTConfig

_TIME_FEATURES = 256


def angles(positions: Tensor, count: int) -> Tensor:
    """`[positions, count]`: each position times 10000^(-i / count)."""
    steps = torch.arange(count, dtype=torch.float64, device=positions.device)
    return positions[:, None] * torch.exp(steps * (-math.log(10000) / count)).to(positions.dtype)


def modulated(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return x * (1 + scale) + shift


def plain_norm(width: int) -> nn.LayerNorm:
    return nn.LayerNorm(width, eps=1e-6, elementwise_affine=False)


class Modulation(nn.Sequential):
    """From the condition, `count` vectors `[B, 1, width]` that hold for all tokens."""

    def __init__(self, config: DiTConfig, count: int) -> None:
        super().__init__(nn.SiLU(), nn.Linear(config.condition_width, count * config.width))
        self.count = count

    def forward(self, condition: Tensor) -> tuple[Tensor, ...]:
        return super().forward(condition).unsqueeze(1).chunk(self.count, dim=2)


class TimeEmbedder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(_TIME_FEATURES, width), nn.SiLU(), nn.Linear(width, width)
        )

    def forward(self, t: Tensor, dtype: torch.dtype) -> Tensor:
        # bf16 cannot tell the time steps above 256 apart.
        turned = angles(t.to(torch.promote_types(dtype, torch.float32)), _TIME_FEATURES // 2)
        return self.mlp(torch.cat([turned.cos(), turned.sin()], dim=1).to(dtype))


class LabelEmbedder(nn.Module):
    def __init__(self, config: DiTConfig) -> None:
        super().__init__()
        self.null_label, self.dropout = config.num_classes, config.class_dropout_prob
        rows = config.num_classes + config.has_null_label
        self.embedding_table = nn.Embedding(rows, config.condition_width)

    def forward(self, labels: Tensor, dropped: Tensor | None) -> Tensor:
        if self.embedding_table.num_embeddings > self.null_label:
            if dropped is None and self.training:
                dropped = torch.rand_like(labels, dtype=torch.float32) < self.dropout
            if dropped is not None:
                labels = labels.masked_fill(dropped, self.null_label)
        elif dropped is not None:
            raise InputError(
                "labels are to be dropped, but with class_dropout_prob 0 the model has no null "
                'label. Leave "dropped" out.'
            )
        return self.embedding_table(labels)


class FinalLayer(nn.Module):
    def __init__(self, config: DiTConfig) -> None:
        super().__init__()
        self.norm_final = plain_norm(config.width)
        self.linear = nn.Linear(config.width, config.patch_size**2 * config.out_channels)
        self.adaLN_modulation = Modulation(config, 2)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        return self.linear(modulated(self.norm_final(x), *self.adaLN_modulation(condition)))


class DiffusionTransformer(nn.Module):
    """Maps `x [B, C, S, S]`, time steps `[B]` and labels `[B]` to noise, then a variance value."""

    final_layer: FinalLayer

    def __init__(self, config: DiTConfig) -> None:
        super().__init__()
        self.config = config
        self.t_embedder = TimeEmbedder(config.condition_width)
        self.y_embedder = LabelEmbedder(config)

    def forward(self, x: Tensor, t: Tensor, y: Tensor, dropped: Tensor | None = None) -> Tensor:
        """`dropped [B]` says which labels become the null label. Training draws it if None."""
        self._check(x, t=t, y=y, dropped=dropped)
        dtype = self.final_layer.linear.weight.dtype
        condition = self.t_embedder(t, dtype) + self.y_embedder(y, dropped)
        tokens = self.final_layer(self._transform(x.to(dtype), condition), condition)
        grid, patch, size = self.config.grid, self.config.patch_size, self.config.sample_size
        channels = self.config.out_channels
        patches = tokens.reshape(len(x), grid, grid, patch, patch, channels)
        return patches.permute(0, 5, 1, 3, 2, 4).reshape(len(x), channels, size, size)

    def _transform(self, x: Tensor, condition: Tensor) -> Tensor:
        """The tokens `[B, T, width]` after the last block."""
        raise NotImplementedError

    def _check(self, x: Tensor, **rows: Tensor | None) -> None:
        if x.shape[1:] != self.config.sample_shape:
            raise InputError(
                f"the latents have shape {list(x.shape)}. With its in_channels and sample_size, "
                f"the model takes rows of {list(self.config.sample_shape)}."
            )
        words = {"t": "time steps", "y": "labels", "dropped": "dropped labels"}
        for name, tensor in rows.items():
            if tensor is not None and tensor.shape != x.shape[:1]:
                raise InputError(
                    f"the {words[name]} have shape {list(tensor.shape)}. Give [{len(x)}], one for "
                    "each latent."
                )

    @torch.no_grad()
    def init_weights(self) -> None:
        """Every gate and the last layer start at zero, so a new model gives 0."""
        zero: set[nn.Module] = {self.final_layer.linear}
        zero |= {m.get_submodule("1") for m in self.modules() if isinstance(m, Modulation)}
        small = {*self.t_embedder.mlp, self.y_embedder.embedding_table}
        for module in self.modules():
            if not isinstance(module, nn.Linear | nn.Conv2d | nn.Embedding):
                continue
            if module in zero:
                module.weight.zero_()
            elif module in small:
                module.weight.normal_(std=0.02)
            else:  # Xavier's, with a convolution taken as the matrix that it applies to a patch
                fan_out, *fan_in = module.weight.shape
                bound = math.sqrt(6 / (fan_out + math.prod(fan_in)))
                module.weight.uniform_(-bound, bound)
            if (bias := getattr(module, "bias", None)) is not None:
                bias.zero_()
