"""Micro-batches take turns on a rank, in the order of the pipeline's schedule.

Each is a thread, since its Python code has to stop between two stages and go on later. Only one
runs at a time. Whose turn is next depends on nothing but the schedule and the code's path, so all
ranks take the same turns in the same order, and cannot wait for each other in a circle. A rank
skips through the turns of other stages, which is what lets the stages work at the same time.
"""

import contextvars
import heapq
import math
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from typing import Any

from meshwright import threads
from meshwright.errors import UnsupportedError
from meshwright.program import schedules
from meshwright.program.schedules import Action
from meshwright.strategy import Strategy

DIFFERENT_PATHS = (
    "the micro-batches of one step took different paths through the code, or used different "
    "numbers. It runs once for each, so it must not read a clock, a file or a queue. Pass such a "
    "number as a keyword of the run, or give micro_batches=1."
)


@lru_cache(maxsize=16)
def timetable(strategy: Strategy, stages: int) -> Mapping[Action, int]:
    """When each stage's passes over each micro-batch begin.

    The weights' gradients have a time of their own only where the schedule puts them off.
    """
    splits = stages > 1 and schedules.splits_backward(strategy)
    if stages % strategy.stages_per_rank:  # marks have decided the stages
        name = "zero_bubble" if strategy.schedule == "zbv" else strategy.schedule
        strategy = schedules.with_schedule(strategy, name, 1)
    lanes = schedules.lanes(strategy, stages)
    passes = [
        [each for each in lane if splits or each.phase != "weight gradient"] for lane in lanes
    ]
    return schedules.timeline(passes, partial(schedules.chain_needs, stages))


class _Cancelled(BaseException):
    """Unwinds a micro-batch after another has failed."""


class MicroThreads:
    """`count` micro-batches. Apart from `run`, the methods are for the one whose turn it is."""

    def __init__(self, count: int, times: Mapping[Action, int]) -> None:
        self.count, self._times = count, times
        self._actions = [Action("forward", 0, micro) for micro in range(count)]
        self._ready: list[tuple[int, int]] = []
        self._put_off: dict[int, list[Callable[[], None]]] = {}
        self._gates: dict[int, threading.Semaphore] = {}
        self._handed_back = threading.Semaphore(0)
        self._waiting: dict[int, tuple[object, Any]] = {}
        self._combined: dict[int, Any] = {}
        self._error: BaseException | None = None

    def run(
        self, work: Callable[[int], None], turn_of: Callable[[int], AbstractContextManager[Any]]
    ) -> None:
        """Call `work(micro)` for each. Every turn that it gets is inside `turn_of(micro)`."""
        ends = []
        for micro in range(self.count):
            self._enqueue(micro)
        while self._ready and self._error is None:
            time, micro = heapq.heappop(self._ready)
            self._catch_up(time)
            with turn_of(micro):
                if micro in self._gates:
                    self._gates[micro].release()
                else:
                    self._gates[micro] = threading.Semaphore(0)
                    inherit = contextvars.copy_context().run
                    ends.append(
                        threads.start_on_an_idle_one(partial(inherit, self._work, work, micro))
                    )
                self._handed_back.acquire()
        if self._error is None and self._waiting:
            self._error = UnsupportedError(DIFFERENT_PATHS)
        self._catch_up(math.inf)
        for micro, gate in list(self._gates.items()):
            with turn_of(micro):
                gate.release()
                self._handed_back.acquire()
        for wait in ends:
            wait()
        if self._error is not None:
            raise self._error

    def _catch_up(self, time: float) -> None:
        """Do what was put off until before this time."""
        try:
            for due in sorted(each for each in self._put_off if each < time):
                works = self._put_off.pop(due)
                while works and self._error is None:
                    works.pop(0)()
        except BaseException as error:
            self._error = error

    def _work(self, work: Callable[[int], None], micro: int) -> None:
        try:
            work(micro)
        except BaseException as error:
            self._error = self._error or error
        finally:
            del self._gates[micro]
            self._handed_back.release()

    def _enqueue(self, micro: int) -> None:
        heapq.heappush(self._ready, (self._times[self._actions[micro]], micro))

    def _hand_back(self, micro: int) -> None:
        if self._error is None:
            self._handed_back.release()
            self._gates[micro].acquire()
        if self._error is not None:
            raise _Cancelled

    def action_of(self, micro: int) -> Action:
        return self._actions[micro]

    def wait_for(self, action: Action) -> None:
        """Returns when the schedule has come to this action."""
        assert action.micro is not None
        self._actions[action.micro] = action
        self._enqueue(action.micro)
        self._hand_back(action.micro)

    def do_at(self, action: Action, work: Callable[[], None]) -> None:
        """At that action's time, between two turns. If the schedule has no such action, now."""
        if action in self._times:
            self._put_off.setdefault(self._times[action], []).append(work)
        else:
            work()

    def meet(self, micro: int, key: object, item: Any, combine: Callable[[list[Any]], Any]) -> Any:
        """Wait until every micro-batch has given its item for `key`, and give them combined."""
        if any(key != theirs for theirs, _ in self._waiting.values()):
            raise UnsupportedError(DIFFERENT_PATHS)
        self._waiting[micro] = (key, item)
        if len(self._waiting) == self.count:
            combined = combine([self._waiting.pop(each)[1] for each in range(self.count)])
            for each in range(self.count):
                self._combined[each] = combined
                self._enqueue(each)
        self._hand_back(micro)
        return self._combined.pop(micro)
