"""Tensor parallelism for DiT and LargeDiT. Attention is split by heads, the rest by columns."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)

from meshwright.errors import BatchError, UnsupportedError
from meshwright.manual.axes import Axes
from meshwright.manual.family import Batch, Family, ModelPart
from meshwright.models.dit.config import LargeDiTConfig
from meshwright.models.dit.loss import diffusion_forward, diffusion_loss
from meshwright.strategy import Strategy


class SplitLayerNorm(nn.Module):
    """A norm over columns that several ranks hold. Only its two statistics travel."""

    def __init__(self, norm: nn.LayerNorm, mesh: DeviceMesh) -> None:
        super().__init__()
        self.mesh, self.eps = mesh, norm.eps
        self.weight, self.bias = (
            nn.Parameter(distribute_tensor(whole.detach(), mesh, [Shard(0)], src_data_rank=None))
            for whole in (norm.weight, norm.bias)
        )

    def forward(self, own: Tensor) -> Tensor:
        x: Tensor = DTensor.from_local(own.float(), self.mesh, [Shard(2)], run_check=False)
        x = x - self._mean(x)
        normed: Any = x * torch.rsqrt(self._mean(x * x) + self.eps) * self.weight + self.bias
        return normed.to_local().to(own.dtype)

    def _mean(self, x: Any) -> Tensor:
        return x.sum(2, keepdim=True).redistribute(placements=[Replicate()]) / x.shape[2]


class DiffusionFamily(Family):
    def __init__(self, model: Any, axes: Axes, strategy: Strategy) -> None:
        super().__init__(axes, strategy)
        self.config = config = model.config
        self._large = isinstance(config, LargeDiTConfig)
        self._draws = ["noise", "timesteps"]
        if config.has_null_label and model.training:
            self._draws.append("dropped")
        for option, asked in (
            ("pp", axes.pp > 1),
            ("pipeline_cuts", strategy.pipeline_cuts),
            ("sequence_parallel", strategy.sequence_parallel and axes.tp > 1),
        ):
            if asked:
                raise UnsupportedError(
                    f"the manual run has no {option} for {config.architecture}. Leave it out."
                )
        self.require_divisible(
            num_attention_heads=config.num_attention_heads,
            n_kv_heads=config.kv_heads if self._large else config.num_attention_heads,
            ffn_width=config.ffn_width,
        )

    def check_batch(self, batch: Batch) -> None:
        if missing := [key for key in ("latents", "labels", *self._draws) if key not in batch]:
            raise BatchError(
                f'the batch has no "{missing[0]}", and the manual run draws nothing itself. Pass '
                '"latents" and "labels" through with_draws.'
            )

    def take_stages(self, model: nn.Module, stages: list[int]) -> list[ModelPart]:
        # DiT's patches come transposed, and the residual stream would stay so. On that layout,
        # torch 2.13's Inductor for CPUs gives a wrong gradient of the layer norms.
        model.get_submodule("x_embedder").register_forward_hook(lambda _, __, x: x.contiguous())
        blocks = model.get_submodule("layers" if self._large else "blocks")
        return [
            ModelPart(model, list(blocks.children()), extras=[model.get_submodule("final_layer")])
        ]

    def apply_tensor_parallel(self, part: ModelPart, mesh: DeviceMesh) -> None:
        for block in part.blocks:
            plan = _large_dit_plan(block, mesh) if self._large else _dit_plan(block, mesh)
            plan["adaLN_modulation.1"] = ColwiseParallel(output_layouts=Replicate())
            parallelize_module(block, mesh, plan, src_data_rank=None)

    def prepare(self, batch: Batch) -> tuple[Batch, Tensor]:
        # Every micro-batch has as many elements, so the mean of their means is the global mean.
        return batch, torch.tensor(self.axes.dp * self.strategy.micro_batches)

    def loss(self, module: nn.Module, batch: Batch) -> Tensor:
        return diffusion_loss(diffusion_forward(module, batch), batch)["loss"]

    def restored(self, name: str, whole: Tensor) -> Tensor:
        return _regrouped(whole, self.axes.tp, 3) if ".attn.qkv." in name else whole


def _dit_plan(block: Any, mesh: DeviceMesh) -> dict[str, ParallelStyle]:
    """Reorders the fused projection, so that each rank's rows are q, k and v of its own heads."""
    attention = block.attn
    with torch.no_grad():
        for parameter in attention.qkv.parameters():
            parameter.copy_(_regrouped(parameter, 3, mesh.size()))
    heads, head_dim = attention.heads
    attention.heads = (heads // mesh.size(), head_dim)
    return {
        "attn.qkv": ColwiseParallel(),
        "attn.proj": RowwiseParallel(),
        "mlp.fc1": ColwiseParallel(),
        "mlp.fc2": RowwiseParallel(),
    }


def _large_dit_plan(block: Any, mesh: DeviceMesh) -> dict[str, ParallelStyle]:
    """Replaces the norms of q and k, which span all heads."""
    for name in ("q_norm", "k_norm"):
        if isinstance(norm := getattr(block.attention, name), nn.LayerNorm):
            setattr(block.attention, name, SplitLayerNorm(norm, mesh))
    # One DTensor feeds all sibling projections, so that their gradients are reduced once.
    first = (Replicate(), None, None)
    return {
        "attention": PrepareModuleInput(input_layouts=first, desired_input_layouts=first),
        **{f"attention.w{name}": ColwiseParallel() for name in "qkv"},
        "attention.wo": RowwiseParallel(),
        "feed_forward": PrepareModuleInput(
            input_layouts=Replicate(), desired_input_layouts=Replicate()
        ),
        "feed_forward.w1": ColwiseParallel(),
        "feed_forward.w3": ColwiseParallel(),
        "feed_forward.w2": RowwiseParallel(),
    }


def _regrouped(rows: Tensor, outer: int, inner: int) -> Tensor:
    """Rows in the order (outer, inner, rest), put in the order (inner, outer, rest)."""
    return rows.unflatten(0, (outer, inner, -1)).transpose(0, 1).flatten(0, 2).clone()
