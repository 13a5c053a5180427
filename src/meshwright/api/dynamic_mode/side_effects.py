"""Making the effects of a step's Python happen once, though it runs once for each micro-batch.

Each micro-batch starts from the same snapshot, and has its own changes to it put in place for each
of its turns. In the end those of the first one stay. A distributed tensor among them holds only
that micro-batch's rows, or its term of a sum, so it is joined with its counterparts in the others.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from meshwright.comm.transport import Transport
from meshwright.dynamic import micro_batches
from meshwright.dynamic.micro_batches import MicroTransport
from meshwright.dynamic.ops.plain_random import PlainRandomMode
from meshwright.dynamic.shards import Piece, Shards
from meshwright.dynamic.tensors import MeshTensor, set_shards, shards_of
from meshwright.introspection.python_state import Branch, PythonState
from meshwright.ir.schemas import may_write, written_by


class WatchingMode(PlainRandomMode):
    """It also tells snapshots of each write. A mode of its own would slow every operation."""

    def __init__(self, transport: Transport, states: Sequence[PythonState]) -> None:
        super().__init__(transport)
        self._states = states

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in (
            written_by(func, args, kwargs or {}) if self._states and may_write(func) else ()
        ):
            root = shards_of(tensor).root if isinstance(tensor, MeshTensor) else None
            for state in self._states:
                if root is None:
                    state.before_write(tensor)
                elif root.stored:
                    state.before_write(root.last_piece.local, reached=True)
        return super().__torch_dispatch__(func, types, args, kwargs)


class SideEffects:
    """Those of the micro-batches of one call."""

    def __init__(self, state: PythonState, transport: Transport) -> None:
        self._state, self._transport = state, transport
        self._earlier = [
            (tensor, shards_of(tensor), shards_of(tensor).piece)
            for tensor in state.tensors
            if type(tensor) is MeshTensor and shards_of(tensor).transport is transport
        ]
        self._branches: defaultdict[int, Branch] = defaultdict(lambda: Branch(state))
        self._kept: dict[int, list[tuple[MeshTensor, Piece]]] = {}

    @contextmanager
    def turn_of(self, index: int) -> Iterator[None]:
        with self._branches[index].entered():
            yield
        if index and index in self._kept:
            del self._branches[index]

    def begin(self, transport: MicroTransport) -> None:
        """Let a micro-batch read the distributed tensors from before the step."""
        for tensor, shards, (local, layout) in self._earlier:
            piece = Piece(local, transport.lift(layout))
            set_shards(tensor, Shards(piece, shards.shape, transport, stored=True))

    def end(self, transport: MicroTransport, parameters: Collection[int]) -> None:
        """Note the distributed tensors that it leaves behind, other than its `parameters`."""
        found = (*self._state.tensors, *self._state.new_tensors())
        self._kept[transport.micro] = [
            (tensor, shards_of(tensor).piece)
            for tensor in found
            if type(tensor) is MeshTensor
            and shards_of(tensor).transport is transport
            and id(tensor) not in parameters
        ]

    def keep_first(self) -> None:
        self._branches[0].enter()
        for tensor, shards, _ in self._earlier:
            set_shards(tensor, shards)

    def are_alike(self) -> bool:
        outlines = {tuple((t.shape, p.layout) for t, p in kept) for kept in self._kept.values()}
        return len(outlines) == 1

    def join(self) -> None:
        """Give the tensors that stay their values for the whole batch. Nothing is communicated."""
        earlier = {id(tensor): piece.local for tensor, _, piece in self._earlier}
        for parts in zip(*(kept for _, kept in sorted(self._kept.items()))):
            (tensor, (_, layout)), locals_ = parts[0], [piece.local for _, piece in parts]
            shape = tuple(tensor.shape)
            local = micro_batches.joined(locals_, shape, layout, self._transport.rank)
            if local is earlier.get(id(tensor)):
                shards_of(tensor).written()
            else:
                piece = Piece(local, micro_batches.real_layout(layout))
                set_shards(tensor, Shards(piece, shape, self._transport))
