"""`LocalLayer`: `local_map` as the base class of a module."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from meshwright import _torch
from meshwright.dynamic.placements import Partial, Placements, Replicate, padded
from meshwright.dynamic.tensors import MeshTensor
from meshwright.errors import ShardingError
from meshwright.introspection.tensor_swap import tensor_slots, wrapping_forward
from meshwright.job.process_mesh import ProcessMesh
from meshwright.semi_auto.local_map import local_map

DistAttr = tuple[ProcessMesh, Placements]
_inside: ContextVar[bool] = ContextVar("in a local layer", default=False)


def in_local_layer() -> bool:
    """Whether a `LocalLayer` is running, whose modules then hold pieces of their parameters."""
    return _inside.get()


class LocalLayer(nn.Module):
    """A module whose `forward` sees this rank's pieces of its inputs and of its parameters.

    Args:
        out_dist_attrs: The mesh and the placements of each result; None for one that is no tensor.
        grad_dist_attrs: The same for the gradient of each positional input, or None. They are
            only checked, since gradients follow from the results, as in `local_map`.
    """

    def __init__(
        self,
        out_dist_attrs: Sequence[DistAttr | None],
        grad_dist_attrs: Sequence[DistAttr | None] | None = None,
    ) -> None:
        super().__init__()
        self.out_dist_attrs, self.grad_dist_attrs = out_dist_attrs, grad_dist_attrs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Hooks surround the local code, and so see distributed tensors."""
        with wrapping_forward(self, self._on_local_pieces):
            return super().__call__(*args, **kwargs)

    def _on_local_pieces(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        name = type(self).__name__
        mesh = _one_mesh([*self.out_dist_attrs, *(self.grad_dist_attrs or ())], name)
        results = [attr and attr[1] for attr in self.out_dist_attrs]
        inputs: list[Placements | None] = [None] * len(_torch.tree_leaves(args))
        if self.grad_dist_attrs is not None:
            if len(self.grad_dist_attrs) != len(inputs):
                raise ShardingError(
                    f"{name} got {len(inputs)} inputs, and grad_dist_attrs has "
                    f"{len(self.grad_dist_attrs)} entries. Give one for each, or leave it out."
                )
            inputs = [attr and _of_input(attr, results, name) for attr in self.grad_dist_attrs]
        buffers = tensor_slots(self, ("_buffers",)).values()
        ties = [
            *tensor_slots(self, ("_parameters",)).values(),
            *(tie for tie in buffers if isinstance(tie[0].tensor, MeshTensor)),
        ]

        def on_pieces(pieces: list[Tensor], /, *args: Any, **kwargs: Any) -> Any:
            held = [(slot, slot.tensor) for tie in ties for slot in tie]
            token = _inside.set(True)
            try:
                for tie, piece in zip(ties, pieces):
                    for slot in tie:
                        slot.put(piece)
                return forward(*args, **kwargs)
            finally:
                _inside.reset(token)
                for slot, tensor in held:
                    slot.put(tensor)

        on_pieces.__name__ = name
        mapped = local_map(on_pieces, results, [*[None] * len(ties), *inputs], mesh)
        return mapped([tie[0].tensor for tie in ties], *args, **kwargs)


def _one_mesh(attrs: Sequence[DistAttr | None], name: str) -> ProcessMesh:
    given = [attr for attr in attrs if attr is not None]
    are_pairs = all(
        isinstance(attr, list | tuple) and len(attr) == 2 and isinstance(attr[0], ProcessMesh)
        for attr in given
    )
    if not are_pairs or len({mesh for mesh, _ in given}) != 1:
        raise ShardingError(
            f"{name} has the attributes {given}. Give pairs (mesh, placements), all of one mesh."
        )
    return given[0][0]


def _of_input(gradient: DistAttr, results: Sequence[Placements | None], name: str) -> Placements:
    """The placements of an input whose gradient has these. That of a replica may be a sum."""
    grid = gradient[0].grid
    placements = padded(grid, gradient[1], f"a gradient of {name}")
    outputs = [padded(grid, each, f"a result of {name}") for each in results if each is not None]
    for axis, placement in enumerate(placements):
        is_summed = placement == Partial() and any(own[axis] != Replicate() for own in outputs)
        if isinstance(placement, Partial) and not is_summed:
            raise ShardingError(
                f'grad_dist_attrs of {name} has {placement!r} along "{grid.names[axis]}". The '
                "ranks' gradients are summed where some result is not replicated, and nowhere "
                "else. Give None for that input."
            )
    return [Replicate() if isinstance(p, Partial) else p for p in placements]
