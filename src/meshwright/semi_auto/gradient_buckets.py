"""In the user's own loop, gradients are summed in buckets while the backward pass goes on.

From ZeRO stage 2 on, that happens in every backward pass. Before that it happens in a step's last
one, which is taken to come after as many as any earlier step has had. If a further one follows, its
terms are summed again, so a wrong guess costs traffic and changes no value.
"""

from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from meshwright import _torch
from meshwright.dynamic import buckets, lockstep
from meshwright.dynamic.shards import Piece
from meshwright.dynamic.tensors import MeshTensor, shards_of
from meshwright.layout import pieces
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import REPLICATED, SUMMED, Pending, within
from meshwright.runtime.zero import is_due
from meshwright.semi_auto.gradients import redistributions


class GradientBuckets:
    """Those of one optimizer. A later optimizer of the same parameters takes them over."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.stage = 0
        marked = [p for p in parameters if isinstance(p, MeshTensor) and p.requires_grad]
        self._filling = buckets.Filling[Tensor](buckets.bucket_bytes(map(shards_of, marked)))
        self._terms, self._most_terms = Counter[int](), Counter[int]()
        self._travelling: dict[Mesh, Callable[[], None]] = {}
        self._pass, self._failures = -1, 0
        for parameter in marked:
            shards_of(parameter).gradient_buckets = self
            if _before_adding not in _torch.gradient_hooks(parameter)[0].values():
                parameter.register_hook(_before_adding)
                parameter.register_post_accumulate_grad_hook(_after_adding)

    def add(self, parameter: Tensor) -> None:
        """Its gradient has got another term."""
        shards, key = shards_of(parameter), id(parameter)
        watch = lockstep.of(shards.transport)
        if self._failures != watch.failures:
            self._failures = watch.failures
            self._filling.rest()
            self._terms.clear()
        self._terms[key] += 1
        is_last = self._terms[key] == self._most_terms[key] and not torch.is_grad_enabled()
        if not is_due(self.stage, is_last) or not (self.stage or _is_partial(parameter.grad)):
            return
        # The ranks may come to their gradients in different orders. The step then sums them.
        if watch.meet(shards.lineage, kind="gradients"):
            if self._pass != (running := _torch.backward_pass_number()):
                self._pass = running
                _torch.after_backward(self._finish)
            self._send(self._filling.add(parameter, shards))

    def _send(self, parameters: Sequence[Tensor]) -> None:
        """One bucket of a mesh travels at a time, so few gradients are held in full."""
        if moves := redistributions(parameters):
            self._travelling.pop(mesh := moves[0].target.mesh, list)()
            self._travelling[mesh] = buckets.start_in_place(moves)

    def _finish(self) -> None:
        with _torch.without_torch_function():
            for parameters in self._filling.rest():
                self._send(parameters)
        while self._travelling:
            self._travelling.popitem()[1]()

    def end_step(self) -> None:
        self._most_terms |= self._terms
        self._terms.clear()


def _is_partial(gradient: Tensor | None) -> bool:
    return isinstance(gradient, MeshTensor) and bool(shards_of(gradient).layout.axes(Pending))


def _after_adding(parameter: Tensor) -> None:
    if (own := shards_of(parameter).gradient_buckets) is not None:
        with _torch.without_torch_function():
            own.add(parameter)


@unserializable_hook
def _before_adding(term: Tensor | None) -> None:
    """A gradient that has been summed becomes a term again, so that adding to it sends nothing."""
    with _torch.without_torch_function():
        earlier = getattr(_torch.leaf_being_accumulated(), "grad", None)
    if not (isinstance(earlier, MeshTensor) and isinstance(term, MeshTensor)):
        return
    shards, layout = shards_of(earlier), shards_of(term).layout
    local, own = shards.piece
    if own == layout or own.mesh != layout.mesh or shards.root is not shards:
        return
    pairs = list(enumerate(zip(own.placements, layout.placements)))
    changed = {axis: old for axis, (old, new) in pairs if old != new}
    if any(layout.placements[a] != SUMMED or isinstance(p, Pending) for a, p in changed.items()):
        return
    shape, rank = shards.shape, shards.transport.rank
    padded = local.new_zeros(layout.local_shape(shape, rank) if rank in own.mesh else 0)
    replicas = [axis for axis, old in changed.items() if old == REPLICATED]
    if rank in own.mesh and rank == own.mesh.group(rank, *replicas)[0]:
        pieces.put(padded, within(own.region(shape, rank), layout.region(shape, rank)), local)
    shards.replace(Piece(padded, layout))
