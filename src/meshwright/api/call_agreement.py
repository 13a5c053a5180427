"""Making sure that all ranks make the same call, at the cost of one small all-reduce of the hosts.

A rank whose call is like its last one runs *ahead*: it begins the all-reduce, runs the forward and
backward passes, and reads the answer before anything is changed. A rank whose call is of another
kind waits for the answer first. If that says that others have run ahead, it repeats the passes
of its last call, so that their exchanges end. Then all raise, and the run can go on.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from meshwright.api.batch import checksum
from meshwright.api.call import Call
from meshwright.errors import BatchError, InputError
from meshwright.layout.transport import Transport, digest

_ALWAYS_COMPARED_BYTES = 1 << 20


class _View(NamedTuple):
    """What the ranks compare."""

    outline: str
    model: str
    optimizer: str
    tensors: dict[str, Any]


class Agreement:
    """Every rank makes one for each call, or for the error that it met in place of the call.

    Args:
        setting: Stands for the state of the model, and for that of the optimizer.
        thorough: Numbers are compared if so, and whenever they are few and not on a GPU. With
            None, they never are.
        may_run_ahead: Whether this rank has the Program for a call at hand, from its last one.
    """

    def __init__(
        self,
        request: Call | Exception,
        setting: tuple[str, str],
        thorough: bool | None,
        transport: Transport,
        may_run_ahead: Callable[[Call], bool] = lambda call: False,
    ) -> None:
        self._request, self._transport = request, transport
        self._view: _View | None = None
        self._spread_masks: list[str] = []
        self.is_ahead = False
        if isinstance(request, Call):
            self._request = call = self._with_unpadded(request)
            tensors = _contents(call, thorough) if transport.world_size > 1 else {}
            self._view = _View(call.outline(), *setting, tensors)
            self.is_ahead = not (thorough or self._spread_masks) and may_run_ahead(call)
        number = digest(self._view)
        self._answer = transport.start_largest(number, -number, self.is_ahead)

    def _with_unpadded(self, call: Call) -> Call:
        parts = call.batch.parts
        masks = [name for name in call.batch.masks() if parts[name].mark is None]
        self._spread_masks = [name for name in masks if parts[name].layout is not None]
        ones = frozenset(name for name in masks if bool((parts[name].local == 1).all()))
        return replace(call, batch=replace(call.batch, unpadded=ones))

    def call(self, repeat_last: Callable[[], None] = lambda: None) -> Call:
        """The call to run. Unless this rank is ahead, all ranks are known to make it."""
        if not self.is_ahead:
            self._settle(repeat_last)
        call = self._request
        assert isinstance(call, Call)
        if self._spread_masks:
            own = call.batch.unpadded
            padded = self._transport.largest(*(name not in own for name in self._spread_masks))
            ones = own - {name for name, somewhere in zip(self._spread_masks, padded) if somewhere}
            call = replace(call, batch=replace(call.batch, unpadded=ones))
        return call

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


def _contents(call: Call, thorough: bool | None) -> dict[str, Any]:
    """Of each tensor that every rank holds whole: its checksum, or whether it is a mask of ones."""
    if thorough is None:
        return {}
    return {
        name: checksum(part.local)
        if thorough or (part.local.is_cpu and part.type.bytes <= _ALWAYS_COMPARED_BYTES)
        else name in call.batch.unpadded
        for name, part in call.parts().items()
        if part.layout is None
    }


def _difference(first: _View, rank: int, theirs: _View) -> InputError:
    if theirs.outline != first.outline:
        return BatchError(
            f"the ranks make different calls. Rank 0: {first.outline}. Rank {rank}: "
            f"{theirs.outline}. Give every rank the same global batch, or its own rows through "
            "run.shard_batch."
        )
    if theirs.optimizer != first.optimizer:
        return InputError(
            f"the optimizer has {first.optimizer} on rank 0, and {theirs.optimizer} on rank "
            f"{rank}. Make each change, such as a scheduler's step, on every rank."
        )
    if theirs.model != first.model:
        return InputError(
            f"the model on rank {rank} differs from that on rank 0, in an attribute, in train "
            "or eval mode, or in which parameters are trained. Make each change on every rank."
        )
    names = (*first.tensors, *theirs.tensors)
    name = next(n for n in names if repr(first.tensors.get(n)) != repr(theirs.tensors.get(n)))
    return BatchError(
        f"{name} on rank {rank} differs from {name} on rank 0. A plain tensor is the "
        "global batch, the same on every rank: remove any DistributedSampler and seed "
        "the loader alike, or pass each rank's own rows through run.shard_batch."
    )
