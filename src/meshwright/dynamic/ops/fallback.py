"""The fallback for an operation with no rule: gather its operands, and compute it on every rank."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from meshwright.backends.registry import backend_of
from meshwright.dynamic import micro_batches, whole
from meshwright.dynamic.ops import operands
from meshwright.dynamic.ops.eager import Eager
from meshwright.dynamic.shards import Piece, Shards
from meshwright.dynamic.tensors import MeshTensor, name_of, plain_copy
from meshwright.errors import UnsupportedError
from meshwright.introspection import callsite
from meshwright.ir.call import tensors_among
from meshwright.ir.schemas import written_by
from meshwright.layout.placement import Layout


def on_whole_tensors(context: Eager, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Every rank of the job runs the operation as one device would, and so sees the same result."""
    if kwargs.get("generator") is not None and micro_batches.running() is not None:
        raise UnsupportedError(
            f"the code {callsite.here()} draws from a generator of its own, which each micro-batch "
            "would draw from again. Leave out `generator=`, or give micro_batches=1."
        )
    tensors = {id(tensor): tensor for tensor in tensors_among(args, kwargs)}
    plain = {key: plain_copy(tensor) for key, tensor in tensors.items()}
    with ExitStack() as stack:
        if torch.Tag.nondeterministic_seeded in func.tags and kwargs.get("generator") is None:
            _seed(stack, context)
        given, options = operands.mapped(lambda tensor: plain[id(tensor)], (args, kwargs))
        results = func(*given, **options)

    written = list(written_by(func, args, kwargs))
    for tensor in written:
        if isinstance(tensor, MeshTensor):
            if tensor.shape != plain[id(tensor)].shape:
                raise UnsupportedError(
                    f"`{func.overloadpacket.__name__}` {callsite.here()} resizes "
                    f"{name_of(tensor)}, which is distributed. Compute a new tensor instead."
                )
            context.assign(tensor, plain[id(tensor)])
    originals = {id(plain[id(tensor)]): tensor for tensor in written}

    def distributed(result: Tensor) -> Tensor:
        if id(result) in originals or context.lead is None:
            return originals.get(id(result), result)
        layout = Layout.replicated(context.lead.mesh)
        piece = Piece(whole.cut(result, layout, context.transport), layout)
        return MeshTensor(Shards(piece, tuple(result.shape), context.transport), result)

    if func is torch.ops.aten._pack_padded_sequence.default:
        return distributed(results[0]), results[1]  # torch reads the sizes straight from memory
    return operands.mapped(distributed, results)


def _seed(stack: ExitStack, context: Eager) -> None:
    """Until the stack closes, torch's generators draw the same numbers on every rank."""
    key, device = int(context.random_key()), context.transport.device
    for generator in backend_of(device.type).generators(device):
        stack.callback(generator.set_state, generator.get_state())
        generator.manual_seed(key)
