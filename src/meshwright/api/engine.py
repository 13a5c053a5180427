"""What a mode does for a `DistModel`: the forward and backward passes of one call."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from meshwright.api.call import Call
from meshwright.graph.graph import Graph
from meshwright.program.program import Program
from meshwright.program.text import Traffic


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


class Engine(Protocol):
    def run(self, call: Call, setting: str, confirm: Callable[[], None]) -> Outcome:
        """`setting` is `Task.setting()`. The seed, step and loss scale are the updater's.

        `confirm` may raise. An engine that `repeats` calls it before it changes anything.
        """

    def repeats(self, call: Call, setting: str) -> bool:
        """Whether the call has just the exchanges of the last one, which `repeat_last` can make."""
        return False

    def repeat_last(self) -> None:
        """Take part in the exchanges of a call like the last, and change nothing."""
        return

    def traffic(self) -> Traffic:
        """This rank's collectives in the last call."""

    def compiled(self) -> tuple[Graph, Program]:
        """The graph of the last call, and this rank's Program for it."""
