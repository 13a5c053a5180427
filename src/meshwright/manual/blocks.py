"""Activation checkpointing and `torch.compile`, applied to one transformer block at a time.

Both replace a module's `forward`. So its parameters keep their names, and FSDP2's hooks run outside
of both.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from meshwright._torch import dynamo_settings, without_autograd_cache
from meshwright.manual.family import ModelPart
from meshwright.strategy import Strategy

Function = Callable[..., Any]


def compiled(function: Function) -> Function:
    """Compile as one graph, or fail. A peer that fell back to eager mode would flatter us."""
    return torch.compile(function, fullgraph=True, dynamic=False)


@contextmanager
def compiling() -> Iterator[None]:
    """The settings under which the functions from `compiled` must be called.

    AOTAutograd's cache does not tell the ranks of a DTensor apart, so a rank would load the loss
    that another had compiled for its own part of the vocabulary.
    """
    settings = dynamo_settings(
        # The limit is on a block's code, which all the runs of a process share.
        recompile_limit=64,
        # With the `kernels` package installed, attention sets a variable and then resets it.
        skip_fwd_side_effects_in_bwd_under_checkpoint=True,
    )
    with settings, without_autograd_cache():
        yield


def wrap_blocks(part: ModelPart, strategy: Strategy) -> None:
    if strategy.recompute != "none":
        for block in part.blocks:
            block.forward = _recomputed(block.forward, strategy.recompute == "selective")
    if strategy.compile:
        for module in (*part.blocks, *part.extras):
            module.forward = compiled(module.forward)


def _recomputed(forward: Function, selective: bool) -> Function:
    options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
    if selective:
        options["context_fn"] = partial(create_selective_checkpoint_contexts, _costly_operations())

    def recomputing(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(forward, *args, **options, **kwargs)

    return recomputing


def _costly_operations() -> list[Any]:
    aten, collectives = torch.ops.aten, torch.ops._c10d_functional
    return [
        aten.mm.default,
        aten.addmm.default,
        aten._scaled_dot_product_flash_attention.default,
        aten._scaled_dot_product_flash_attention_for_cpu.default,
        aten._scaled_dot_product_efficient_attention.default,
        aten._scaled_dot_product_cudnn_attention.default,
        collectives.all_reduce.default,
        collectives.reduce_scatter_tensor.default,
    ]
