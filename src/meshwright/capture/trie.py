"""The trie of a run's traces. A step follows it, and is recorded from where it leaves it."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from meshwright.capture.interpreter import Interpreter
from meshwright.capture.proxy import Proxies
from meshwright.capture.trace import Event, Raise, Request
from meshwright.errors import CaptureError
from meshwright.ir.node import Origin

_EVENTS_KEPT, _FEWEST_TRACES = 200_000, 8

Site = tuple[str, str, Any, int]
"""A call's module, source line and function, and how often the step had been there before."""


@dataclass(eq=False)
class Root:
    """Where the traces for one type of inputs begin. `numbers` are the last seen at each site."""

    event: Event = field(default_factory=Event)
    numbers: dict[Site, Sequence[Any]] = field(default_factory=dict)


class Traces:
    """The traces of one run. The longest unused are dropped.

    Attributes:
        varying: Which numbers of each site have changed from step to step.
        fixed: Sites whose numbers cannot be inputs, since the Python reads what they lead to.
        local_functions: The last step's functions of `local_map`, which its Program calls.
    """

    def __init__(self) -> None:
        self.varying: dict[Site, set[int]] = {}
        self.fixed: set[Site] = set()
        self.local_functions: list[Callable[..., Any]] = []
        self.proxies = Proxies()
        self._starts: dict[Hashable, Root] = {}
        self._paths: dict[Event, tuple[Hashable, Sequence[Event]]] = {}
        self._events = 0

    def start(self, inputs: Hashable) -> Root:
        return self._starts.get(inputs) or Root()

    def keep(self, inputs: Hashable, start: Root, path: Sequence[Event], known: int) -> None:
        """`path` is a whole step, whose first `known` events came from the trie."""
        self._starts[inputs], path = start, [start.event, *path]
        for before, event in pairwise(path[known:]):
            before.following.setdefault(event.request, []).insert(0, event)
        self._events += 0 if self._paths.pop(path[-1], None) else len(path)
        self._paths[path[-1]] = inputs, path
        while self._events > _EVENTS_KEPT and len(self._paths) > _FEWEST_TRACES:
            inputs, path = self._paths.pop(next(iter(self._paths)))
            self._events -= len(path)
            self._drop(inputs, path)

    def _drop(self, inputs: Hashable, path: Sequence[Event]) -> None:
        for before, event in reversed(list(pairwise(path))):
            if event.following or event not in before.following.get(event.request, ()):
                return
            before.following[event.request].remove(event)
            if not before.following[event.request]:
                del before.following[event.request]
        if not path[0].following:
            del self._starts[inputs]


class Cursor:
    """`locate` gives the origin of the running call from that of the last.

    Attributes:
        at: The last event of the step so far.
        departure: Where the step did what no earlier one with such inputs had done, if it did.
    """

    def __init__(
        self,
        traces: Traces,
        inputs: Hashable,
        interpreter: Callable[[], Interpreter],
        locate: Callable[[Origin], Origin],
    ) -> None:
        self._traces, self._inputs, self._start = traces, inputs, traces.start(inputs)
        self._new_interpreter, self._locate = interpreter, locate
        self._interpreter: Interpreter | None = None
        self._path: list[Event] = []
        self._known = -1
        self._given: dict[Event, Sequence[Any]] = {}
        self._sites: dict[Event, Site] = {}
        self._visits: Counter[Hashable] = Counter()
        self.at = self._start.event
        self.departure: Origin | None = None

    @property
    def has_recorded(self) -> bool:
        return self._known >= 0

    def reply_to(self, request: Request, numbers: Sequence[Any]) -> Any:
        for event in self.at.following.get(request, ()):
            if event.numbers == numbers or event.matches(numbers):
                break
        else:
            return self._record(request, numbers, self._locate(self.at.origin))
        if event.varying:
            self._given[event] = numbers
        self._path.append(event)
        self.at = event
        return event.reply

    def varying_numbers(self) -> list[Any]:
        """This step's values of the numbers that are inputs, in order."""
        return [
            event.slots()[index].value_of(given[index])
            for event, given in self._given.items()
            for index in event.varying
        ]

    def keep(self) -> None:
        """The step is whole. Later ones may follow it."""
        known = self._known if self.has_recorded else len(self._path)
        self._traces.keep(self._inputs, self._start, self._path, known)

    def close(self) -> None:
        if self._interpreter is not None:
            self._interpreter.close()
            self._interpreter = None

    def _record(self, request: Request, numbers: Sequence[Any], origin: Origin) -> Any:
        event, earlier = Event(request, numbers, origin=origin), []
        if self._interpreter is None:
            if not self.has_recorded:
                self._known = len(self._path)
                self.departure = origin if self._path else None
            self._interpreter, earlier = self._new_interpreter(), self._path
            self._visits.clear()
            for each in earlier:
                self._visit(each)
        if site := self._visit(event):
            event.varying = self._varying(site, numbers)
        event.reply = self._interpreter.answer([*earlier, event])
        if event.varying:
            self._given[event] = numbers
        self._path.append(event)
        self.at = event
        if isinstance(event.reply, Raise) and isinstance(event.reply.error, CaptureError):
            return self._with_fixed_numbers() if self._given else event.reply
        return event.reply

    def _visit(self, event: Event) -> Site | None:
        if not event.numbers:
            return None
        place = event.origin.module, event.origin.source, event.request[0]
        self._visits[place] += 1
        self._sites[event] = site = (*place, self._visits[place])
        return site

    def _varying(self, site: Site, numbers: Sequence[Any]) -> tuple[int, ...]:
        """A number becomes an input when it is not what it was the last time at this site."""
        before, self._start.numbers[site] = self._start.numbers.get(site, numbers), numbers
        if site in self._traces.fixed:
            return ()
        changed = {index for index, (old, new) in enumerate(zip(before, numbers)) if old != new}
        if changed and len(before) == len(numbers):
            self._traces.varying.setdefault(site, set()).update(changed)
        return tuple(sorted(i for i in self._traces.varying.get(site, ()) if i < len(numbers)))

    def _with_fixed_numbers(self) -> Any:
        """The last call may need the value of a number that is an input. Record it as constant."""
        given, self._given = self._given, {}
        self._traces.fixed.update(self._sites[event] for event in given)
        first, failed = self._path.index(next(iter(given))), self._path[-1]
        again = [replace(e, numbers=given.get(e, e.numbers)) for e in self._path[first:]]
        self.close()
        del self._path[first:]
        self._known = min(self._known, first)
        for event in again[:-1]:
            reply = self._record(event.request, event.numbers, event.origin)
            if reply != event.reply and not isinstance(reply, Raise):
                raise failed.reply.error  # The Python has gone on with other tensors.
        return self._record(failed.request, again[-1].numbers, failed.origin)
