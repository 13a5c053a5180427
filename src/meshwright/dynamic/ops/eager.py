"""Running a canonical operation at once: choose its layouts, move its operands, compute locally."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.comm.transport import Transport
from meshwright.dynamic import lockstep, micro_batches, randomness, whole
from meshwright.dynamic.ops import layout_hints, operands, propagation, recipes
from meshwright.dynamic.scope import scope_of
from meshwright.dynamic.shards import Piece, Shards
from meshwright.dynamic.tensors import MeshTensor, local_in, new_result, plain_copy
from meshwright.errors import BatchError
from meshwright.introspection import callsite
from meshwright.ir.call import Call, TensorType, call_of
from meshwright.ir.flops import KEPT_BY_SELECTIVE_RECOMPUTE
from meshwright.ir.kernels import KERNELS
from meshwright.layout import pieces
from meshwright.layout.placement import Layout, Pending

_DRAWS = ("mw.bits", "mw.uniform", "mw.normal")


@dataclass(frozen=True)
class Eager:
    """The context of one operation.

    Attributes:
        lead: Its first distributed operand. Random numbers of that shape get the same layout.
    """

    transport: Transport
    lead: Shards | None

    def emit(self, op: str, args: Sequence[Any], results: Sequence[TensorType]) -> list[Tensor]:
        if op in _DRAWS and self.lead is not None and self.lead.shape == results[0].shape:
            return [_draw(op, args[0], args[1:], self.lead, results[0].dtype)]
        if micro_batches.running() is None:
            return self._emit(op, args, results)
        context = Eager(self.transport, None)  # a recipe must not keep the operand alive
        return recipes.following(
            lambda given, _: context._emit(op, given, results), args, {}, repeatable=True
        )

    def _emit(self, op: str, args: Sequence[Any], results: Sequence[TensorType]) -> list[Tensor]:
        tensors: list[Tensor] = []
        key = op, operands.placed_signature(args, True, tensors)
        call, has_one_mesh = operands.remembered(key, _emitted, op, args, results, tensors)
        tensors = tensors if has_one_mesh else operands.on_one_mesh(op, tensors)
        if operands.first_distributed(tensors) is None:
            return call.evaluate(tensors, tensors[0].device)
        return [new_result(each, None, each.last_piece.local) for each in compute(call, tensors)]

    def assign(self, target: Tensor, source: Tensor) -> Tensor:
        if not isinstance(target, MeshTensor):
            return target.copy_(plain_copy(source))
        target._shards.prepare_write()  # batch norm's schema does not say that it writes
        shards, source = target._shards, source.to(target.dtype).expand(target.shape)
        if not isinstance(source, MeshTensor):
            layout = shards.layout.reduced()
            piece = Piece(whole.cut(source, layout, self.transport), layout)
        else:
            piece = source._shards.piece
            # Autograd's own buffers take on the layout of what is put into them.
            is_buffer = shards.root is shards and not shards.stored and _torch.in_backward()
            if is_buffer and (piece.layout.mesh, source.device) == (shards.mesh, target.device):
                shards.replace(Piece(piece.local.clone(), piece.layout))
                return target
        if piece.layout != shards.layout:
            shards.settle()
        if isinstance(source, MeshTensor) and source._shards.recipe is not None:
            piece = Piece(local_in(source, shards.layout, self.transport), shards.layout)
        shards.write(piece)
        return target

    def numbers(self, tensor: Tensor) -> Tensor | None:
        return None if isinstance(tensor, MeshTensor) or tensor.is_meta else tensor

    def require_none(self, violations: Tensor, message: str) -> None:
        if violations.is_meta:
            return
        distributed = isinstance(violations, MeshTensor)
        found = (
            violations._local_tensor if isinstance(violations, MeshTensor) else violations
        ).any()
        if (scope := scope_of(self.transport)) is not None:
            scope.checks.append((f"{callsite.here()}, {message}", found))
        elif not found.is_cpu:  # As torch's own kernels do, so that the host need not wait.
            _torch.assert_on_device(~found, f"{callsite.here()}, {message}")
        elif (distributed and not lockstep.same_everywhere(int(found), self.transport)) or found:
            raise BatchError(f"{callsite.here()}, {message}")

    def random_key(self) -> Tensor:
        scope = scope_of(self.transport)
        key = randomness.next_key(self.transport, scope.draws if scope else None)
        lockstep.of(self.transport).key = key
        device = self.transport.device if self.lead is None else self.lead.last_piece.local.device
        return torch.full((), key, dtype=torch.int64, device=device)


def _emitted(
    op: str, args: Sequence[Any], results: Sequence[TensorType], tensors: Sequence[Tensor]
) -> tuple[Call, bool]:
    meshes = {tensor._shards.mesh for tensor in tensors if isinstance(tensor, MeshTensor)}
    return call_of(op, args, {}, results), len(meshes) < 2


def compute(call: Call, tensors: Sequence[Tensor]) -> list[Shards]:
    """Run a canonical operation in the way that needs the least communication."""
    lead = operands.first_distributed(tensors)
    assert lead is not None
    scope = scope_of(lead.transport) if call.name in KEPT_BY_SELECTIVE_RECOMPUTE else None
    matmuls = (
        scope.matmuls if scope and scope.matmuls and call.name in scope.matmuls.names else None
    )
    if matmuls and matmuls.reuses and matmuls.kept and matmuls.kept[0][0] == call:
        kept = zip(matmuls.kept.popleft()[1], call.outputs)
        return [Shards(piece, result.shape, lead.transport) for piece, result in kept]
    results = _compute(call, tensors, lead)
    if matmuls and not matmuls.reuses:
        pieces_ = [Piece(shards.piece.local.clone(), shards.layout) for shards in results]
        matmuls.kept.append((call, pieces_))
    return results


def _compute(call: Call, tensors: Sequence[Tensor], lead: Shards) -> list[Shards]:
    transport, shards = lead.transport, [getattr(tensor, "_shards", None) for tensor in tensors]
    layouts = tuple([own.layout if own else Layout.replicated(lead.mesh) for own in shards])
    hint = layout_hints.for_result(lead.mesh, call.outputs[0].shape)
    known = tuple([bool(own and own.recipe) for own in shards])
    step = propagation.choose(call, layouts, tuple(map(operands.prices_of, tensors)), hint, known)
    inputs = []
    for t, own, arriving, layout in zip(tensors, shards, layouts, step.inputs):
        local = own.read(layout) if own else whole.cut(t, layout, transport)
        if step.moves and layout != arriving:
            if t.requires_grad and isinstance(t, MeshTensor):
                operands.scatter_gradient(t, layout)
            # Some backward kernels take for granted that what their forward saved is contiguous.
            local = local.contiguous()
        inputs.append(local)
    scope = scope_of(transport)
    device, kernel = lead.last_piece.local.device, scope.kernel if scope else "aten"
    outputs = step.evaluate(inputs, transport.rank, device, kernel)
    prices, results = operands.inherited_prices(tensors), []
    memories = [local.untyped_storage() for local in inputs]
    for local, layout, result in zip(outputs, step.outputs, call.outputs):
        if not all(local.stride()) or local.untyped_storage() in memories:
            local = local.clone(memory_format=torch.contiguous_format)
        results.append(made := Shards(Piece(local, layout), result.shape, transport))
        made.prices = prices
        if result.numel == 1 and layout.axes(Pending):
            # So that a rank holds the loss, or a micro-batch's part of it, and not a term of that.
            finished = micro_batches.placed_like(layout.reduced(), layout)
            if made.meet(layout, finished, "numbers"):
                made.settle(range(micro_batches.has_axis(layout.mesh), len(layout.placements)))
    return results


def _draw(
    op: str, key: Tensor, terms: Sequence[Tensor], lead: Shards, dtype: torch.dtype
) -> Tensor:
    """Only this rank's numbers. Term d holds each index along dimension d, times its stride."""
    layout, rank = lead.layout.reduced(), lead.transport.rank
    local = key.new_empty(0, dtype=dtype)
    if rank in layout.mesh:
        region = layout.region(lead.shape, rank)
        local = KERNELS[op](key, *(pieces.take(term, (runs,)) for term, runs in zip(terms, region)))
    return MeshTensor(Shards(Piece(local, layout), lead.shape, lead.transport))
