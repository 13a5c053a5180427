"""A snapshot of the Python state that a step can reach, so that the step can be run again from it.

On one device a step's Python runs once. We also run it to plan, to verify, once for each
micro-batch and to recompute. Its effects, such as a counter in a closure or a hook that is
installed on first use, must still happen once.
"""

import pickle
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import is_not
from typing import Any

import numpy as np
import torch
from torch import Tensor

from meshwright import _torch
from meshwright.errors import UnsupportedError
from meshwright.introspection.reachable import Content, Holder, Reach, State, has_memory
from meshwright.ir.schemas import written_by

Changes = Mapping[Holder, Content]

_SMALL_BYTES = 1 << 18
_MOST_SUBSTITUTED = 1 << 16
_INDIRECT = frozenset({int, tuple, frozenset})
_GENERATORS = (
    State(random.getstate, random.setstate),
    State(np.random.get_state, np.random.set_state),
    State(torch.get_rng_state, torch.set_rng_state),
)


class PythonState:
    """All that `Reach` finds from the roots, and the host's random generators.

    A tensor's numbers are copied only when `before_write` announces a change to them.

    Attributes:
        tensors: Those that were reached.
    """

    def __init__(self, *roots: object) -> None:
        with _unseen():
            self._reach = Reach([*roots, *_torch.global_module_hooks()])
            self._contents = self._reach.contents
            self._contents.update({generator: generator.read() for generator in _GENERATORS})
            self.tensors = self._reach.tensors
            self._unwritten = {t.untyped_storage() for t in self.tensors if has_memory(t)}
        self._written: set[torch.UntypedStorage] = set()
        self._referring: dict[frozenset[int], Changes] = {}

    def before_write(self, tensor: Tensor, *, reached: bool = False) -> None:
        """Add a tensor's memory to the snapshot, if it was `reached` or the search found it."""
        with _unseen():
            memory = tensor.untyped_storage() if has_memory(tensor) else None
            if memory is None or memory in self._written:
                return
            if reached or memory in self._unwritten:
                self._written.add(memory)
                flat = tensor.data.as_strided([memory.nbytes() // tensor.itemsize], [1], 0)
                numbers = State(flat.clone, torch.inference_mode(flat.is_inference())(flat.copy_))
                self._contents[numbers] = numbers.read()

    def with_numbers(self) -> "PythonState":
        """Add the numbers of all small tensors, for code whose writes nothing announces."""
        with _unseen():
            for tensor in filter(has_memory, self.tensors):
                if tensor.untyped_storage().nbytes() <= _SMALL_BYTES:
                    self.before_write(tensor)
        return self

    def changes(self) -> Changes:
        """What differs from the snapshot now."""
        with _unseen():
            return {holder: holder.read() for holder in self._reach.changed()}

    def load(self, changes: Changes | None = None, *, now: Changes | None = None) -> None:
        """Go back to the snapshot, and on to `changes`. `now` saves a call of `self.changes()`."""
        changes = changes or {}
        with _unseen():
            if now is None:
                now = dict.fromkeys(self._reach.changed(), ())
            for holder in {**now, **changes}:
                holder.write(changes.get(holder, self._contents[holder]))

    def _added(self, changes: Changes) -> Reach:
        added: list[Any] = []
        for holder, content in changes.items():
            if not isinstance(holder, State):
                known = set(map(id, self._contents[holder]))
                added += (item for item in content if id(item) not in known)
        with _unseen():
            return Reach(added, beyond=self._reach)

    def new_tensors(self) -> list[Tensor]:
        """Those that can be reached now and could not before, in an order that repeats."""
        return self._added(self.changes()).tensors

    @contextmanager
    def substituting(self, pairs: Sequence[tuple[object, object]]) -> Iterator[None]:
        """Inside, all that referred to the first of a pair, or to its id, refers to the second."""
        olds = frozenset(id(old) for old, _ in pairs)
        candidates = self._referring.get(olds, self._contents)
        self._referring[olds] = _substitute(candidates, {id(old): new for old, new in pairs})
        try:
            yield
        finally:
            changes = self.changes()
            contents = {**changes, **self._added(changes).contents}
            _substitute(contents, {id(new): old for old, new in pairs})


def _substitute(contents: Changes, substitutes: Mapping[int, Any]) -> Changes:
    """`substitutes` are for the objects with these ids. Gives the contents that had any."""

    def substituted(item: Any) -> Any:
        kind = type(item)
        if kind is int:
            return id(substitutes[item]) if item in substitutes else item
        if (kind is tuple or kind is frozenset) and len(item) <= _MOST_SUBSTITUTED:
            items = list(map(substituted, item))
            return kind(items) if any(map(is_not, items, item)) else item
        return substitutes.get(id(item), item)

    found = {}
    with _unseen():
        for holder, content in contents.items():
            if 0 < len(content) <= _MOST_SUBSTITUTED and not isinstance(holder, State):
                new = [
                    substituted(item)
                    if type(item) in _INDIRECT or id(item) in substitutes
                    else item
                    for item in content
                ]
                if any(map(is_not, new, content)):
                    holder.write(new)
                    found[holder] = content
    return found


class Branch:
    """One of several histories that start from a snapshot. Between their turns, it holds."""

    def __init__(self, state: PythonState) -> None:
        self._state = state
        self._changes: Changes = {}

    def enter(self) -> None:
        self._state.load(self._changes, now={})

    def leave(self) -> None:
        self._changes = self._state.changes()
        self._state.load(now=self._changes)

    @contextmanager
    def entered(self) -> Iterator[None]:
        self.enter()
        try:
            yield
        finally:
            self.leave()


@contextmanager
def _unseen() -> Iterator[None]:
    with _torch.without_function_modes(), _torch.without_dispatch():
        yield


@contextmanager
def leaving_no_trace(*roots: object) -> Iterator[PythonState]:
    """Afterwards, all the Python state that the roots reach is as it was.

    It is for runs on stand-ins, and does not undo writes to the numbers of real tensors.
    """
    with rewindable(*roots, drawing=_unseen) as state:
        try:
            yield state
        finally:
            state.load()


@contextmanager
def rewindable(
    *roots: object, drawing: Callable[[], AbstractContextManager[None]] = nullcontext
) -> Iterator[PythonState]:
    """A snapshot that also covers what cannot be copied.

    An iterator gives way to one that can repeat its items, which it takes inside `drawing()`. That
    one stays for as long as it has items to repeat. A large NumPy array cannot be written to.
    """
    state = PythonState(*roots)
    if iterators := state._reach.iterators:
        _substitute(state._contents, {id(iterator): _Replay(iterator) for iterator in iterators})
        state = PythonState(*roots)
    replays = [holder for holder in state._contents if isinstance(holder, _Replay)]
    outer, arrays = [replay.drawing for replay in replays], state._reach.large_arrays
    for replay in replays:
        replay.drawing = drawing
    for array in arrays:
        array.flags.writeable = False
    try:
        yield state
    except ValueError as error:
        if not arrays or "read-only" not in str(error):
            raise
        raise UnsupportedError(
            "the step writes to a NumPy array that is too large to copy, and its code has to run "
            "more than once. Keep that array as a tensor, or write to it between steps."
        ) from error
    finally:
        for array in sorted(arrays, key=lambda array: isinstance(array.base, np.ndarray)):
            array.flags.writeable = True
        for replay, earlier in zip(replays, outer):
            replay.drawing = earlier
        if done := {id(r): r.owner for r in replays if r.drawing is None and not r.read()[0]}:
            _substitute(PythonState(*roots)._contents, done)


class _Replay(Holder):
    """An iterator that can be set back. Its position is a link in a chain of the items taken.

    `drawing` is None while no snapshot needs it.
    """

    __slots__ = ("_link", "drawing")

    def __init__(self, iterator: Iterator[Any]) -> None:
        self.owner = iterator
        self._link: list[Any] = []
        self.drawing: Callable[[], AbstractContextManager[None]] | None = None

    def read(self) -> Content:
        return (self._link,)

    def write(self, content: Content) -> None:
        (self._link,) = content

    def __iter__(self) -> "_Replay":
        return self

    def __next__(self) -> Any:
        """An item that is repeated moves the random generators as it did when it was made."""
        before = _generator_states()
        if not self._link:
            with (self.drawing or nullcontext)():
                self._link += next(self.owner), before, _generator_states(), []
        item, earlier, after, self._link = self._link
        for generator, *states in zip(_GENERATORS, before, earlier, after):
            if _as_bytes(states[0]) == _as_bytes(states[1]):
                generator.write(states[2])
        return item

    def __getattr__(self, name: str) -> Any:
        if name in ("send", "throw"):
            raise UnsupportedError(
                f"the step calls `{name}` on a generator, and its code has to run more than once. "
                "Keep that state in an object, or do so between steps."
            )
        return getattr(self.owner, name)


def _generator_states() -> list[Content]:
    return [generator.read() for generator in _GENERATORS]


def _as_bytes(state: Content) -> bytes:
    with _unseen():
        return pickle.dumps([each.numpy() if isinstance(each, Tensor) else each for each in state])


class WatchingWrites(_torch.TorchDispatchMode):
    """Inside, a snapshot hears of every write to a tensor."""

    def __init__(self, state: PythonState) -> None:
        super().__init__()
        self._state = state

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _torch.allow_lazy_conjugation()
        for tensor in written_by(func, args, kwargs or {}):
            self._state.before_write(tensor)
        return func(*args, **(kwargs or {}))
