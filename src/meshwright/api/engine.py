"""`Engine`, the interface of static and dynamic mode: the forward and backward pass of one call."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from meshwright.api.call import Mode, RunCall
from meshwright.capture.capture import TracedStep
from meshwright.ir.graph import Graph
from meshwright.program.program import Program
from meshwright.program.traffic import Traffic


class Outcome(NamedTuple):
    """What a call gave, the same on every rank.

    Attributes:
        results: The loss and the metrics, or the outputs, as whole plain tensors.
        nesting: In predict mode, how the outputs are nested.
        used: The parameters for which some rank has put a gradient into the store. The scatters
            and reductions of their buckets have been begun.
    """

    results: dict[str, Tensor]
    nesting: Any
    used: Collection[str]


class Reading(NamedTuple):
    """What an engine has read of the model and the loss, for the ranks to compare.

    Attributes:
        inputs: What the call reads beside its batch and the model.
        repeats: The call has just the exchanges of the last one, which `repeat_last` can make.
    """

    program: object
    inputs: Mapping[str, Tensor] = MappingProxyType({})
    repeats: bool = False


class Engine(Protocol):
    def calling(self) -> AbstractContextManager[None]:
        """Around all of a call. Every rank enters it, whatever the call."""
        return nullcontext()

    def trace(self, call: RunCall) -> TracedStep:
        """Run the call's Python on tensors with no numbers. It needs no other rank."""

    def read(self, call: RunCall) -> Reading:
        """Before `run`. It needs no other rank."""

    def run(self, call: RunCall, confirm: Callable[[], None]) -> Outcome:
        """The seed, step and loss scale are the updater's.

        `confirm` may raise. An engine that `repeats` calls it before it changes anything.
        """

    def repeat_last(self) -> None:
        """Take part in the exchanges of a call like the last, and change nothing."""
        return

    def traffic(self) -> Traffic:
        """This rank's collectives in the last call."""

    def compiled(self, mode: Mode | None = None) -> tuple[Graph, Program]:
        """The graph of the last call, and this rank's Program for it."""
