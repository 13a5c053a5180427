"""Making sure that all ranks make the same call, at the cost of one small all-reduce of the hosts.

A rank whose call is like its last one runs *ahead*: it begins the all-reduce, runs the forward and
backward passes, and reads the answer before anything is changed. A rank whose call is of another
kind waits for the answer first. If that says that others have run ahead, it repeats the passes
of its last call, so that their exchanges end. Then all raise, and the run can go on.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from meshwright.api.batch import Part
from meshwright.api.call import RunCall
from meshwright.api.engine import Reading
from meshwright.comm.checksums import checksum
from meshwright.comm.transport import Transport, digest
from meshwright.errors import ONE_ORDER, BatchError, InputError
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import Layout

_ALWAYS_COMPARED_BYTES = 1 << 20
_FIRST_CHECKSUMS = WeakIdKeyDictionary()


class _View(NamedTuple):
    """What the ranks compare."""

    outline: str
    program: object
    optimizer: str
    tensors: dict[str, Any]
    inputs: dict[str, Any]


def with_unpadded(call: RunCall) -> RunCall:
    """The call, knowing which of its masks hold nothing but ones on this rank."""
    parts = call.batch.parts
    masks = (name for name in call.batch.masks() if parts[name].mark is None)
    ones = frozenset(name for name in masks if bool((parts[name].local == 1).all()))
    return replace(call, batch=replace(call.batch, unpadded=ones))


def with_spread_masks(
    call: RunCall, transport: Transport, repeat_last: Callable[[], None]
) -> RunCall:
    """Of a mask whose rows are spread, only all ranks together know whether it is all ones."""
    parts, own = call.batch.parts, call.batch.unpadded
    masks = [n for n in call.batch.masks() if parts[n].layout and parts[n].mark is None]
    if not masks:
        return call
    Agreement(call, Reading(""), "", None, transport).call(repeat_last)
    padded = transport.largest(*(name not in own for name in masks))
    ones = own - {name for name, somewhere in zip(masks, padded) if somewhere}
    return replace(call, batch=replace(call.batch, unpadded=ones))


class _Gathering(NamedTuple):
    """In the place of a Program, for a rank that is about to gather a tensor of the batch."""

    name: str


class Gatherer:
    """Gives the step's Python a tensor of the batch whole, in the middle of `Engine.read`.

    A rank that has failed or gone another way is at its `Agreement`, so this begins with one too.
    If that one raises, it has settled the call, and `raise_if_settled` must end it.
    """

    def __init__(
        self, call: RunCall, mesh: Mesh, transport: Transport, repeat_last: Callable[[], None]
    ) -> None:
        self._call, self._mesh, self._transport = call, mesh, transport
        self._repeat_last = repeat_last
        self._error: Exception | None = None

    def __call__(self, name: str) -> Tensor:
        self.raise_if_settled()
        reading = Reading(_Gathering(name))
        try:
            Agreement(self._call, reading, "", None, self._transport).call(self._repeat_last)
        except Exception as error:
            self._error = error
            raise
        return self._call.parts()[name].in_layout(Layout.replicated(self._mesh), self._transport)

    def raise_if_settled(self) -> None:
        if self._error is not None:
            raise self._error


class Agreement:
    """Every rank makes one for each call, or for the error that it met in place of the call.

    Args:
        optimizer: Stands for the state of the optimizer.
        thorough: Numbers are compared if so, and whenever they are few and not on a GPU. With
            None, they never are.
    """

    def __init__(
        self,
        request: RunCall | Exception,
        reading: Reading,
        optimizer: str,
        thorough: bool | None,
        transport: Transport,
    ) -> None:
        self._request, self._transport = request, transport
        self.inputs = reading.inputs
        self._view: _View | None = None
        self.is_ahead = False
        if isinstance(request, RunCall):
            contents: Any = {}, {}
            if transport.world_size > 1 and thorough is not None:
                contents = _contents(request, thorough), _other_contents(reading.inputs, thorough)
            self._view = _View(request.outline(), reading.program, optimizer, *contents)
            self.is_ahead = reading.repeats and not thorough
        number = digest(self._view)
        self._answer = transport.start_largest(number, -number, self.is_ahead)

    def call(self, repeat_last: Callable[[], None] = lambda: None) -> RunCall:
        """The call to run. Unless this rank is ahead, all ranks are known to make it."""
        if not self.is_ahead:
            self._settle(repeat_last)
        assert isinstance(self._request, RunCall)
        return self._request

    def confirm(self) -> None:
        """After the passes, and before anything is changed."""
        if self.is_ahead:
            self._settle(lambda: None)

    def _settle(self, repeat_last: Callable[[], None]) -> None:
        high, low, some_are_ahead = self._answer()
        if high == -low and self._view is not None:
            return
        if some_are_ahead:
            repeat_last()
        with self._transport.failing_together():
            if isinstance(self._request, Exception):
                raise self._request
        assert self._view is not None
        found = self._transport.disagreement(self._view)
        assert found is not None
        raise _difference(*found)


def _contents(call: RunCall, thorough: bool) -> dict[str, Any]:
    """Of each tensor that every rank holds whole: its checksum, or whether it is a mask of ones."""
    return {
        name: checksum(part.local)
        if thorough or (part.local.is_cpu and part.type.bytes <= _ALWAYS_COMPARED_BYTES)
        else name in call.batch.unpadded
        for name, part in call.parts().items()
        if part.layout is None
    }


def _other_contents(inputs: Mapping[str, Tensor], thorough: bool) -> dict[str, Any]:
    """Another model's parameters are many, so each is read only when it is first met."""
    found, room = {}, _ALWAYS_COMPARED_BYTES
    for name, tensor in sorted(inputs.items()):
        if (part := Part.of(tensor)).layout is not None:
            continue
        if isinstance(tensor, nn.Parameter):
            if tensor not in _FIRST_CHECKSUMS:
                _FIRST_CHECKSUMS[tensor] = checksum(tensor)
            found[name] = _FIRST_CHECKSUMS[tensor]
        elif thorough or (tensor.is_cpu and (room := room - part.type.bytes) >= 0):
            found[name] = checksum(tensor)
    return found


def _difference(first: _View, rank: int, theirs: _View) -> InputError:
    if theirs.outline != first.outline:
        return BatchError(
            f"the ranks make different calls. Rank 0: {first.outline}. Rank {rank}: "
            f"{theirs.outline}. Give every rank the same global batch, or its own rows through "
            f"run.shard_batch.{_if_reordered(first.outline, theirs.outline)}"
        )
    for reader, own, other in (0, first, theirs), (rank, theirs, first):
        if isinstance(own.program, _Gathering) and own.program != other.program:
            return InputError(
                f"the step reads the numbers of {own.program.name} on rank {reader}, and not at "
                f"that point on rank {rank - reader}. A read gathers the rows of all ranks, so "
                "make the same reads on all, in one order. Only what follows, such as a print, "
                "may depend on the rank."
            )
    if theirs.optimizer != first.optimizer:
        return InputError(
            f"the optimizer has {first.optimizer} on rank 0, and {theirs.optimizer} on rank "
            f"{rank}. Make each change, such as a scheduler's step, on every rank."
            f"{_if_reordered(first.optimizer, theirs.optimizer)}"
        )
    if theirs.program != first.program:
        return computes_otherwise(rank)
    if theirs.tensors == first.tensors:
        return reads_otherwise(rank)
    names = (*first.tensors, *theirs.tensors)
    name = next(n for n in names if repr(first.tensors.get(n)) != repr(theirs.tensors.get(n)))
    return BatchError(
        f"{name} on rank {rank} differs from {name} on rank 0. A plain tensor is the "
        "global batch, the same on every rank: remove any DistributedSampler and seed "
        "the loader alike, or pass each rank's own rows through run.shard_batch."
    )


def _if_reordered(first: str, theirs: str) -> str:
    return f" {ONE_ORDER}" if sorted(first) == sorted(theirs) else ""


def computes_otherwise(rank: int) -> InputError:
    return InputError(
        f"the model or the loss computes something else on rank {rank} than on rank 0. It may "
        "differ in an attribute, in train or eval mode, or in which parameters are trained. Write "
        f"both for one device, and make each change on every rank. {ONE_ORDER}"
    )


def reads_otherwise(rank: int) -> InputError:
    return InputError(
        "a number, a tensor from outside the model, or a buffer that the loop has changed differs "
        f"between ranks 0 and {rank}. Make it alike on all, with one seed for what is random. A "
        f"buffer that is set before `distribute` gets rank 0's numbers. {ONE_ORDER}"
    )
