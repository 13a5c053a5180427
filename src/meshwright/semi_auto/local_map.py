"""`local_map`, which runs the user's own function on each rank's pieces of distributed tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed.tensor import Placement

from meshwright import _torch
from meshwright.capture import marks as captured
from meshwright.comm.transport import Transport
from meshwright.dynamic import lineage, lockstep, micro_batches, reshard
from meshwright.dynamic.assembly import Assembly, PieceType
from meshwright.dynamic.placements import Placements, SegmentedShard, Shard, has_order, to_layout
from meshwright.dynamic.shards import Piece, Shards
from meshwright.dynamic.tensors import MeshTensor, grid_of, layout_of, mesh_of, name_of, shards_of
from meshwright.errors import ShardingError
from meshwright.introspection.original_tensors import autograd_leaves
from meshwright.ir.local_function import gradient_layout
from meshwright.job.process_mesh import ProcessMesh
from meshwright.job.unmarked import marks_are_off
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import Pending
from meshwright.semi_auto.captured_local_map import captured_call


def local_map(
    func: Callable[..., Any],
    out_placements: Sequence[Placements | None] | Placements,
    in_placements: Sequence[Placements | None] | None = None,
    process_mesh: ProcessMesh | None = None,
    reshard_inputs: bool = False,
) -> Callable[..., Any]:
    """A function on distributed tensors that runs `func` on each rank's pieces.

    Pieces may be uneven or empty, and so may the results. Along a mesh axis on which some result
    is not replicated, the gradients of replicated and plain arguments are summed over the ranks.
    Tensors that need a gradient must be arguments. Ranks outside the mesh do not call `func`.

    Args:
        func: Takes and gives plain tensors, alone or in tuples, lists and dicts.
        out_placements: A list of placements for each result; None for one that is not a tensor.
        in_placements: The same for the positional arguments. None takes one as it comes.
        process_mesh: The mesh, needed where no argument is distributed.
        reshard_inputs: Move an argument that has other placements, where the default is to raise.
    """
    name = getattr(func, "__name__", type(func).__name__)
    results, arguments = _one_for_each(out_placements), _one_for_each(in_placements or [])
    if in_placements is None and any(has_order(p) for own in results for p in own or ()):
        raise ShardingError(
            f"out_placements of {name} has a shard_order. Give in_placements too, since an "
            "argument with none arrives cut in the order of the mesh's axes."
        )

    @wraps(func)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        if marks_are_off():
            return func(*args, **kwargs)
        leaves, structure = _torch.tree_flatten((args, kwargs))
        count = len(_torch.tree_leaves(args))
        if in_placements is not None and len(arguments) != count:
            raise ShardingError(
                f"{name} got {count} arguments, and in_placements has {len(arguments)} entries. "
                "Give one for each, with None for those that are not tensors."
            )
        wanted = [*arguments, *[None] * (len(leaves) - len(arguments))]
        positions = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]

        others = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]

        def on_pieces(*pieces: Tensor) -> Any:
            given = dict(zip(positions, pieces))
            args, kwargs = structure.unflatten([given.get(i, x) for i, x in enumerate(others)])
            return func(*args, **kwargs)

        tensors, wanted = [leaves[i] for i in positions], [wanted[i] for i in positions]
        if captured.capturing():
            grid = None if process_mesh is None else process_mesh.grid
            return captured_call(name, on_pieces, tensors, wanted, results, grid)
        micro_batches.refuse("local_map")
        mesh = process_mesh or next(
            (mesh_of(t) for t in tensors if isinstance(t, MeshTensor)), None
        )
        if mesh is None:
            raise ShardingError(
                f"no argument of {name} is distributed. Give local_map process_mesh."
            )
        placed = [_placed(t, mesh, p, reshard_inputs, name) for t, p in zip(tensors, wanted)]
        call = _Call(name, on_pieces, results, mesh.grid, mesh.transport, torch.is_grad_enabled())
        with lineage.making(name, placed, mesh.transport):
            lockstep.of(mesh.transport).meet(lineage.named(name), lineage.current())
            outputs = _Mapped.apply(call, *placed)
        lineage.tell_apart(outputs)
        found = iter(outputs)
        return _torch.tree_map_only(PieceType, lambda _: next(found), call.outline)

    return mapped


def _one_for_each(placements: Sequence[Any]) -> list[Placements | None]:
    alone = len(placements) and all(isinstance(entry, Placement) for entry in placements)
    return [placements] if alone else list(placements)


def _placed(
    tensor: Tensor, mesh: ProcessMesh, wanted: Placements | None, may_move: bool, func: str
) -> Tensor:
    name = f"{name_of(tensor)} given to {func}"
    if not isinstance(tensor, MeshTensor):
        return reshard.reshard(tensor, mesh, wanted or [])
    # Segments that a reshape has left are not what the caller means by a shard.
    own = [Shard(p.dim) if isinstance(p, SegmentedShard) else p for p in tensor.placements]
    shape, grid = tuple(tensor.shape), grid_of(mesh, name)
    arriving = to_layout(layout_of(tensor).mesh, own, shape, name)
    layout = to_layout(grid, own[: mesh.ndim] if wanted is None else wanted, shape, name)
    if not may_move and layout not in (arriving, layout_of(tensor)):
        raise ShardingError(
            f"{name} is {own} on {arriving.mesh}, and should be {wanted or own} on {grid}. "
            "Reshard it first, or pass reshard_inputs=True."
        )
    return reshard.move(tensor, layout, mesh.transport)


@dataclass
class _Call:
    """One call. `outline` is what `func` gave, with a `PieceType` for each tensor."""

    name: str
    func: Callable[..., Any]
    placements: list[Placements | None]
    mesh: Mesh
    transport: Transport
    trained: bool
    outline: Any = None
    assemblies: list[Assembly] = field(default_factory=list)

    def run(self, pieces: list[Tensor]) -> list[Tensor | None]:
        """This rank's results. All ranks learn what the others gave."""
        found = None
        with self.transport.failing_together():
            if self.transport.rank in self.mesh:
                # An enclosing checkpoint must see the same saved tensors on every rank: none.
                unseen = saved_tensors_hooks(Tensor.detach, lambda saved: saved)
                with torch.set_grad_enabled(self.trained), unseen:
                    found = self.func(*pieces)
                self._check(_torch.tree_leaves(found), pieces)
        outlines = self.transport.all_gather_object(
            _torch.tree_map_only(Tensor, PieceType.of, found)
        )
        inside = self.transport.rank in self.mesh
        self.outline = outlines[self.transport.rank if inside else self.mesh.ranks[0]]
        leaves = [_torch.tree_leaves(outline) for outline in outlines]
        results: list[Tensor | None] = []
        for index, placements in enumerate(self.placements):
            if placements is not None:
                sketches = [own[index] if r in self.mesh else None for r, own in enumerate(leaves)]
                name = f"result {index} of {self.name}"
                self.assemblies.append(Assembly.of(sketches, self.mesh, placements, name))
                results.append(_torch.tree_leaves(found)[index] if inside else None)
                layout = self.assemblies[-1].layout
                lockstep.of(self.transport).compare_replicas(results[-1], layout, name)
        return results

    def _check(self, results: list[Any], pieces: list[Tensor]) -> None:
        kinds = [isinstance(result, Tensor) for result in results]
        if kinds != [placements is not None for placements in self.placements]:
            raise ShardingError(
                f"{self.name} gives {[type(result).__name__ for result in results]}, and "
                f"out_placements is {self.placements}. Give a list of placements for each "
                "tensor, and None for anything else."
            )
        tensors = [result for result in results if isinstance(result, Tensor)]
        distributed = [tensor for tensor in tensors if isinstance(tensor, MeshTensor)]
        stray = distributed[0] if distributed else _stray_leaf(tensors, pieces)
        if stray is not None:
            raise ShardingError(
                f"{self.name} uses {name_of(stray)}, which is distributed or needs a gradient, "
                "but is not among its arguments. Pass it as one."
            )


def _stray_leaf(results: list[Tensor], pieces: list[Tensor]) -> Tensor | None:
    leaves = (leaf for r in results if r.requires_grad for leaf in autograd_leaves(r))
    return next((leaf for leaf in leaves if not any(leaf is piece for piece in pieces)), None)


class _Mapped(torch.autograd.Function):
    """One node on every rank, so the backward pass is the same whatever `func` did on each."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: MeshTensor) -> tuple[Tensor, ...]:
        ctx.call, ctx.inputs = call, [(shards_of(t).shape, shards_of(t).layout) for t in tensors]
        ctx.lineage = lineage.current()
        ctx.pieces = [
            shards_of(t).piece.local.detach().requires_grad_(t.requires_grad) for t in tensors
        ]
        ctx.results = call.run(ctx.pieces)
        outputs = []
        for assembly, result in zip(call.assemblies, ctx.results):
            outputs.append(
                assembly.join(None if result is None else result.clone(), call.transport)
            )
            shards_of(outputs[-1]).stored = False
        ctx.terms = [shards_of(output).piece.local for output in outputs]
        constant = [
            o for o, assembly in zip(outputs, call.assemblies) if not assembly.requires_grad
        ]
        ctx.mark_non_differentiable(*constant)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        rank, layouts = call.transport.rank, [assembly.layout for assembly in call.assemblies]
        lockstep.of(call.transport).meet(lineage.named(call.name), ctx.lineage)
        results, seeds = [], []
        for assembly, result, term, given in zip(
            call.assemblies, ctx.results, ctx.terms, gradients
        ):
            if given is None:
                continue
            seed = assembly.divide(given, term, call.transport)
            if result is not None and result.requires_grad:
                # Where the ranks' gradients will be summed, a replicated result counts once.
                copies = gradient_layout(assembly.layout, layouts).axes(Pending)
                is_copy = any(call.mesh.coordinate(rank)[axis] for axis in copies)
                results.append(result)
                seeds.append(torch.zeros_like(seed) if is_copy else seed)

        trained = [piece for piece in ctx.pieces if piece.requires_grad]
        keep = _torch.backward_keeps_graph()
        found = iter(
            torch.autograd.grad(results, trained, seeds, keep, materialize_grads=True)
            if results
            else map(torch.zeros_like, trained)
        )
        answers: list[Tensor | None] = [None]
        for piece, (shape, layout) in zip(ctx.pieces, ctx.inputs):
            answers.append(None)
            if piece.requires_grad:
                local = next(found).clone(memory_format=torch.contiguous_format)
                placed = Piece(local, gradient_layout(layout, layouts))
                answers[-1] = MeshTensor(shards := Shards(placed, shape, call.transport))
                shards.lineage = hash((ctx.lineage, len(answers)))
        return tuple(answers)
