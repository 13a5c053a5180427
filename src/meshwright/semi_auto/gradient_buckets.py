"""In the user's own loop, gradients are summed in buckets while the backward pass goes on.

From ZeRO stage 2 on, that happens in every backward pass, in the order in which the gradients come.
Before that it happens in a step's last pass, which is taken to come after as many as the last step
had. If a further one follows, its terms are summed again, so a wrong guess changes no value. There
the order is that of rank 0's first step, since the ranks need not come to their gradients in one.
"""

from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from meshwright import _torch
from meshwright.comm.transport import Transport
from meshwright.dynamic import buckets, lockstep
from meshwright.dynamic.shards import Piece, Shards
from meshwright.dynamic.tensors import MeshTensor, shards_of
from meshwright.layout import pieces
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import REPLICATED, SUMMED, Layout, Pending, within
from meshwright.runtime.zero import is_due
from meshwright.semi_auto.gradients import make_root, redistributions


class GradientBuckets:
    """Those of one optimizer. A later optimizer of the same parameters takes them over."""

    def __init__(self, parameters: Sequence[Tensor], transport: Transport) -> None:
        self.stage, self._transport = 0, transport
        marked = [p for p in parameters if isinstance(p, MeshTensor) and p.requires_grad]
        self._filling = buckets.Filling[Tensor](buckets.bucket_bytes(map(shards_of, marked)))
        self._numbers = {id(parameter): number for number, parameter in enumerate(marked)}
        self._terms, self._usual_terms = dict[int, int](), dict[int, int]()
        self._order: list[int] | None = None
        self._unsent, self._ready = deque[int](), dict[int, Tensor]()
        self._travelling: dict[Mesh, Callable[[], None]] = {}
        self._pass, self._failures, self._is_new = -1, 0, False
        for parameter in marked:
            shards_of(parameter).gradient_buckets = self
            if _before_adding not in _torch.gradient_hooks(parameter)[0].values():
                parameter.register_hook(_before_adding)
                parameter.register_post_accumulate_grad_hook(_after_adding)

    def before_adding(self, earlier: Tensor | None, term: Tensor | None) -> None:
        self._is_new = earlier is None
        if isinstance(earlier, MeshTensor) and isinstance(term, MeshTensor):
            _make_a_term(shards_of(earlier), shards_of(term).layout)

    def add(self, parameter: Tensor) -> None:
        """Its gradient has got another term."""
        if self._is_new and isinstance(parameter.grad, MeshTensor):
            make_root(parameter.grad)
        watch, number = lockstep.of(self._transport), self._numbers.get(id(parameter))
        if self._failures != watch.failures:
            self._failures = watch.failures
            self._forget()
        if number is None:
            return
        self._terms[number] = count = self._terms.pop(number, 0) + 1
        is_last = count == self._usual_terms.get(number) and not torch.is_grad_enabled()
        if not is_due(self.stage, is_last):
            return
        if self._pass != (running := _torch.backward_pass_number()):
            self._pass = running
            _torch.after_backward(self._finish)
        if self.stage >= 2:
            # Where the ranks come to their gradients in different orders, the step sums them.
            if watch.meet(shards_of(parameter).lineage, kind="gradients"):
                self._send(self._filling.add(parameter, shards_of(parameter)))
            return
        self._ready[number] = parameter
        while self._unsent and self._unsent[0] in self._ready:
            following = self._ready.pop(self._unsent.popleft())
            full = [self._filling.add(following, shards_of(following))]
            for bucket in filter(None, full if self._unsent else full + self._filling.rest()):
                if watch.meet(shards_of(bucket[0]).lineage, kind="gradients"):
                    self._send(bucket)

    def _send(self, parameters: Sequence[Tensor]) -> None:
        """One bucket of a mesh travels at a time, so few gradients are held in full."""
        if moves := redistributions(parameters):
            self._travelling.pop(mesh := moves[0].target.mesh, list)()
            self._travelling[mesh] = buckets.start_in_place(moves)

    def _finish(self) -> None:
        with _torch.without_torch_function():
            for parameters in self._filling.rest() if self.stage >= 2 else ():
                self._send(parameters)
        while self._travelling:
            self._travelling.popitem()[1]()

    def _forget(self) -> None:
        self._filling.rest()
        self._terms, self._ready, self._unsent = {}, {}, deque()

    def end_step(self) -> None:
        """Every rank calls this."""
        if self._order is None:
            self._order = self._transport.broadcast_object(list(self._terms))
        self._usual_terms = self._terms
        self._forget()
        self._unsent.extend(number for number in self._order if number in self._usual_terms)


def _after_adding(parameter: Tensor) -> None:
    if (own := shards_of(parameter).gradient_buckets) is not None:
        with _torch.without_torch_function():
            own.add(parameter)


@unserializable_hook
def _before_adding(term: Tensor | None) -> None:
    parameter = _torch.leaf_being_accumulated()
    if isinstance(parameter, MeshTensor) and (own := shards_of(parameter).gradient_buckets):
        with _torch.without_torch_function():
            own.before_adding(parameter.grad, term)


def _make_a_term(shards: Shards, layout: Layout) -> None:
    """A gradient that has been summed becomes a term again, so that adding to it sends nothing.

    One that the user has made, such as a view of a flat buffer, must stay in its memory.
    """
    local, own = shards.piece
    if own == layout or own.mesh != layout.mesh or shards.stored or shards.root is not shards:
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
