"""Handing tensors from one pipeline stage to another, while the ranks go on with other work."""

from collections import deque
from collections.abc import Callable

from torch import Tensor

from meshwright.comm.redistribute import move
from meshwright.comm.transport import Wait
from meshwright.dynamic.shards import Piece, Shards
from meshwright.dynamic.tensors import MeshTensor, copy_in, shards_of
from meshwright.layout import pieces
from meshwright.layout.placement import Layout
from meshwright.layout.routes import Hop

Arrival = Callable[[], Tensor]
"""Waits for a tensor that is under way. Autograd does not know where it came from."""

_SENDS_UNDER_WAY = 2
_abandoned: list[Wait] = []
"""Exchanges that a failed step has left behind. The back end may still write to their memory."""


class Transfers:
    """Those of one step. All ranks start each at the same point, so none can wait in a circle."""

    def __init__(self) -> None:
        self._sends: deque[Wait] = deque()
        self._receives: set[Wait] = set()

    def start(self, tensor: Tensor, target: Layout) -> Arrival:
        """Begin to copy a distributed tensor into a layout that has no partial sum."""
        shards = shards_of(tensor)
        shape, transport, source = shards.shape, shards.transport, shards.layout.reduced()
        if source.mesh == target.mesh:
            copy = copy_in(tensor, target, transport)
            return lambda: copy
        local, label = shards.moved(shards.piece, source).detach(), shards.label
        shards.meet(source, target)
        step = move(Hop("transfer", None, source, target), shape, transport.rank)
        parts = [pieces.take(local, region).clone() for region in step.takes]
        blank = local.new_empty(0)
        wait: Wait = parts.copy
        if step.collective is not None:
            wait = transport.start(step.collective, parts, local.dtype)
        if step.places:
            self._receives.add(receive := wait)
        else:
            receive = list
            if step.collective is not None:
                self._sends.append(wait)

        def arrive() -> Tensor:
            arrived = receive()
            self._receives.discard(receive)
            size = (0,) if step.shape is None else step.shape
            own = pieces.join(arrived, step.places, size) if arrived else blank.new_empty(size)
            found = Shards(Piece(own, target), shape, transport)
            found.lineage = label
            return MeshTensor(found)

        return arrive

    def free_old_sends(self, keep: int = _SENDS_UNDER_WAY) -> None:
        """Wait until all but the latest sends have left."""
        while len(self._sends) > keep:
            self._sends.popleft()()

    def abandon(self) -> None:
        _abandoned.extend((*self._sends, *self._receives))
