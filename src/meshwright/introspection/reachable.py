"""The mutable things that Python code can reach from some objects, each with a way to reset it.

The search follows attributes, items, closures, default arguments, bound methods, partials and
hooks. In the user's own code it also follows the globals that a function names, and the methods and
attributes of a class. It stops at what a step does not own: a library's globals, loggers, files,
locks, and objects that work with threads of their own.
"""

import inspect
import io
import logging
import random
import socket
import sys
import sysconfig
import threading
from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from itertools import chain, compress, count, islice, repeat
from multiprocessing.process import BaseProcess
from operator import is_, is_not, methodcaller, ne
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from meshwright import _torch

Content = Sequence[Any]

_MOST_ITEMS_FOLLOWED = 2048
"""A longer container is taken for data. It is reset, and of its items only the last ones are."""
_MOST_BYTES_COPIED = 1 << 22
_ABSENT = object()
_VALUES = methodcaller("values")
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
_WORKERS = (threading.Thread, BaseProcess)
_SHARED = (
    *(*_WORKERS, type(threading.Lock()), type(threading.RLock()), threading.Condition),
    *(io.IOBase, socket.socket, logging.Filterer, logging.LoggerAdapter),
)
_FRAMEWORKS = frozenset({"meshwright", "torch", "transformers", "diffusers", "peft"})


class Holder(ABC):
    """Something that refers to other objects, or has a state, and can be changed in place."""

    __slots__ = ("owner",)

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    @abstractmethod
    def read(self) -> Content: ...

    @abstractmethod
    def write(self, content: Content) -> None: ...

    def holds(self, content: Content) -> bool:
        return _same(self.read(), content)


def _same(first: Content, second: Content) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


class _Dict(Holder):
    """Its content is the keys and then the values. A subclass's own methods are not called."""

    __slots__ = ()

    def _base(self) -> Any:
        return OrderedDict if isinstance(self.owner, OrderedDict) else dict

    def read(self) -> Content:
        if type(owner := self.owner) is dict:
            return (*owner, *owner.values())
        base = self._base()
        return (*base.keys(owner), *base.values(owner))

    def write(self, content: Content) -> None:
        base, half = self._base(), len(content) // 2
        # With the same keys, a loop over the dict that is under way can go on.
        if not _same(list(base.keys(self.owner)), content[:half]):
            base.clear(self.owner)
        for key, item in zip(content, content[half:]):
            base.__setitem__(self.owner, key, item)


class _Items(Holder):
    """A list, a deque or a set."""

    __slots__ = ()

    def read(self) -> Content:
        return tuple(self.owner)

    def write(self, content: Content) -> None:
        self.owner.clear()
        (self.owner.update if isinstance(self.owner, set) else self.owner.extend)(content)


class _Attributes(Holder):
    """Some attributes that are not in a `__dict__`: slots, a cell's contents, default arguments."""

    __slots__ = ("_names",)

    def __init__(self, owner: Any, names: Sequence[str]) -> None:
        self.owner, self._names = owner, names

    def read(self) -> Content:
        return tuple(map(self._get, self._names))

    def _get(self, name: str) -> Any:
        with suppress(AttributeError, ValueError):  # an empty slot or cell
            return object.__getattribute__(self.owner, name)
        return _ABSENT

    def write(self, content: Content) -> None:
        for name, now, item in zip(self._names, self.read(), content):
            if item is _ABSENT and now is not _ABSENT:
                object.__delattr__(self.owner, name)
            elif item is not now:
                object.__setattr__(self.owner, name, item)


class _Globals(_Attributes):
    """Some names in a module's namespace."""

    __slots__ = ()

    def _get(self, name: str) -> Any:
        return self.owner.get(name, _ABSENT)

    def write(self, content: Content) -> None:
        for name, item in zip(self._names, content):
            if item is _ABSENT:
                self.owner.pop(name, None)
            else:
                self.owner[name] = item


class _Class(Holder):
    __slots__ = ()

    def read(self) -> Content:
        return (*vars(self.owner), *vars(self.owner).values())

    def write(self, content: Content) -> None:
        wanted = dict(zip(content, content[len(content) // 2 :]))
        for name in vars(self.owner).keys() - wanted.keys():
            delattr(self.owner, name)
        for name, item in wanted.items():
            if vars(self.owner).get(name, _ABSENT) is not item:
                setattr(self.owner, name, item)


class State(Holder):
    """A state that is read as a copy, such as a generator's. It always counts as changed."""

    __slots__ = ("_get", "_set")

    def __init__(self, get: Callable[[], Any], set: Callable[[Any], Any]) -> None:
        self._get, self._set = get, set

    def read(self) -> Content:
        return (self._get(),)

    def write(self, content: Content) -> None:
        self._set(content[0])

    def holds(self, content: Content) -> bool:
        return False


class _TensorFields(Holder):
    """A tensor's gradient, its count of writes and which memory it shows, but not its numbers."""

    __slots__ = ()

    def read(self) -> Content:
        tensor = self.owner
        grad = tensor.grad if tensor.is_leaf else None
        writes = None if tensor.is_inference() else _torch.write_count(tensor)
        return grad, writes, tensor.data if has_memory(tensor) else None

    def holds(self, content: Content) -> bool:
        grad, writes, data = self.read()
        return grad is content[0] and writes == content[1] and _same_view(data, content[2])

    def write(self, content: Content) -> None:
        grad, writes, data = self.read()
        if not _same_view(data, content[2]):
            self.owner.data = content[2]
        if grad is not content[0]:
            self.owner.grad = content[0]
        if writes != content[1]:
            _torch.set_write_count(self.owner, content[1])


class _GradientSettings(Holder):
    """Whether a parameter requires a gradient, and then its hooks with their keys."""

    __slots__ = ()

    def read(self) -> Content:
        hooks, _ = _torch.gradient_hooks(self.owner)
        return self.owner.requires_grad, *hooks, *hooks.values()

    def write(self, content: Content) -> None:
        self.owner.requires_grad_(content[0])
        hooks, _ = _torch.gradient_hooks(self.owner)
        _Dict(hooks).write(content[1:])


_CONTAINERS: dict[type, type[Holder]] = {dict: _Dict, OrderedDict: _Dict, list: _Items, set: _Items}


def has_memory(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not _torch.has_own_dispatch(tensor)


def _same_view(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return first.untyped_storage() is second.untyped_storage() and (
        (first.storage_offset(), first.shape, first.stride(), first.dtype)
        == (second.storage_offset(), second.shape, second.stride(), second.dtype)
    )


class _Tables:
    """The plain dicts among some holders. They are most of a model, and are compared in one loop.

    Attributes:
        others: The remaining holders with their contents, of the first `seen`.
    """

    def __init__(self, contents: Mapping[Holder, Content]) -> None:
        plain = {
            h: c for h, c in contents.items() if type(h) is _Dict and type(h.owner) in _CONTAINERS
        }
        self.seen, self.others = len(contents), [e for e in contents.items() if e[0] not in plain]
        self._holders, self._owners = list(plain), [holder.owner for holder in plain]
        self._sizes = [len(content) // 2 for content in plain.values()]
        halves = [(c[:size], c[size:]) for c, size in zip(plain.values(), self._sizes)]
        self._keys, self._values = ([*chain(*(half[n] for half in halves))] for n in (0, 1))
        self._holder_of = [*chain(*map(repeat, plain, self._sizes))]

    def changed(self) -> list[Holder]:
        owners, found = self._owners.copy(), dict[Holder, None]()
        for at in compress(count(), map(ne, map(len, self._owners), self._sizes)):
            # A stand-in of the old size keeps the items that follow at their places.
            owners[at], found[self._holders[at]] = dict.fromkeys(range(self._sizes[at])), None
        for now, before in (owners, self._keys), (map(_VALUES, owners), self._values):
            differs = map(is_not, chain.from_iterable(now), before)
            found.update(dict.fromkeys(compress(self._holder_of, differs)))
        return list(found)


class Reach:
    """All that can be reached from the roots. Torch functions must be off while it is searched.

    Attributes:
        contents: Each holder, with what it held.
        empty: Empty containers, which have no holder yet. A module has a dozen, for its hooks.
        iterators: Those whose position cannot be read or set, such as generators.
        large_arrays: NumPy's arrays that are too large to copy.
    """

    def __init__(self, roots: Iterable[Any], beyond: "Reach | None" = None) -> None:
        """What is in `beyond` is left out."""
        self.contents: dict[Holder, Content] = {}
        self.empty: list[Any] = []
        self._tables: _Tables | None = None
        self.tensors: list[Tensor] = []
        self.iterators: list[Iterator[Any]] = []
        self.large_arrays: list[np.ndarray] = []
        self._pending = deque(roots)
        self._seen: dict[int, Any] = dict(beyond._seen) if beyond else {}
        self._named: dict[int, set[str]] = {}
        if beyond is None:
            own = set(map(_package_of, self._pending)) - _FRAMEWORKS - sys.stdlib_module_names
        self._own_packages: set[str] = beyond._own_packages if beyond else own
        pending, seen = self._pending, self._seen
        while pending:
            item = pending.popleft()
            if (kind := type(item)) not in _ATOMS and id(item) not in seen:
                seen[id(item)] = item
                if kind not in _CONTAINERS:
                    self._visit(item)
                elif item:
                    self._hold(_CONTAINERS[kind](item))
                else:
                    self.empty.append(item)

    def changed(self) -> list[Holder]:
        """The holders that hold something else now."""
        if any(self.empty):
            self.contents.update({_CONTAINERS[type(c)](c): () for c in self.empty if c})
            self.empty = [container for container in self.empty if not container]
        if self._tables is None:
            self._tables = _Tables(self.contents)
        others = islice(self.contents.items(), self._tables.seen, None)
        unlike = (h for h, content in (*self._tables.others, *others) if not h.holds(content))
        return [*self._tables.changed(), *unlike]

    def _hold(self, holder: Holder, follow: bool = True) -> Content:
        content = self.contents[holder] = holder.read()
        if follow and content:
            is_data = len(content) > _MOST_ITEMS_FOLLOWED and not isinstance(content[-1], nn.Module)
            self._pending += content[-64:] if is_data else content
        return content

    def _is_users(self, module: Any) -> bool:
        name = module if isinstance(module, str) else "__main__"
        return name.partition(".")[0] in self._own_packages or not _is_installed(name)

    def _visit(self, item: Any) -> None:
        kind = type(item)  # `isinstance` would ask a proxy for its `__class__`
        if issubclass(kind, nn.Module) or kind is tuple:
            self._visit_object(item)
        elif kind is FunctionType:
            self._visit_function(item)
        elif kind is CellType:
            self._hold(_Attributes(item, ["cell_contents"]))
        elif issubclass(kind, MethodType | BuiltinMethodType | MethodWrapperType):
            self._pending += item.__self__, getattr(item, "__func__", None)
        elif issubclass(kind, staticmethod | classmethod):
            self._pending.append(item.__func__)
        elif issubclass(kind, property):
            self._pending += item.fget, item.fset
        elif issubclass(kind, type):
            if self._is_users(item.__module__) and not issubclass(item, Enum):
                self._hold(_Class(item))
                self._pending += item.__bases__
        elif issubclass(kind, Tensor):
            self.tensors.append(item)
            self._hold(_TensorFields(item), follow=False)
            self._pending += vars(item), item.grad if item.is_leaf else None
            if isinstance(item, nn.Parameter):
                self._hold(_GradientSettings(item), follow=False)
            self._pending += (h for hooks in _torch.gradient_hooks(item) for h in hooks.values())
        elif issubclass(kind, np.ndarray):
            self._visit_array(item)
        elif state := _state_of(item):
            self._hold(state, follow=False)
        elif not issubclass(kind, (ModuleType, Enum, *_SHARED)):
            self._visit_object(item)

    def _visit_function(self, function: FunctionType) -> None:
        self._pending += *(function.__closure__ or ()), vars(function)
        if self._is_users(function.__globals__.get("__name__")):
            self._hold(_Attributes(function, ["__defaults__", "__kwdefaults__"]))
            self._visit_globals(function.__globals__, _names_in(function.__code__))

    def _visit_globals(self, namespace: dict[str, Any], names: frozenset[str]) -> None:
        """A name may be that of an attribute, as `count` is in `settings.count += 1`."""
        known = self._named.setdefault(id(namespace), set())
        if new := sorted(names - known):
            known.update(new)
            self._hold(_Globals(namespace, new))
        for item in map(namespace.get, names):
            is_own = type(item) is ModuleType and self._is_users(item.__name__)
            if is_own and not names <= self._named.get(id(vars(item)), set()):
                self._visit_globals(vars(item), names)

    def _visit_array(self, array: np.ndarray) -> None:
        if array.flags.writeable and array.nbytes > _MOST_BYTES_COPIED:
            self.large_arrays.append(array)
        elif array.flags.writeable:
            self._hold(State(array.copy, partial(np.copyto, array)), follow=False)

    def _visit_object(self, item: Any) -> None:
        kind: Any = type(item)
        is_module, is_users = issubclass(kind, nn.Module), self._is_users(kind.__module__)
        if not is_module and _package_of(kind) == "meshwright":
            if issubclass(kind, Holder):
                self._hold(item, follow=False)
            return
        if not is_users and not is_module and hasattr(kind, "__next__"):
            self.iterators.append(item)
            return
        table = object.__getattribute__(item, "__dict__") if kind.__dictoffset__ else {}
        foreign = _WORKERS if is_users else _SHARED
        if not is_module and any(issubclass(type(each), foreign) for each in table.values()):
            return
        self._pending += kind, table if kind.__dictoffset__ else None
        if slots := _slots_of(kind):
            self._hold(_Attributes(item, slots))
        if issubclass(kind, dict):
            self._hold(_Dict(item))
        elif issubclass(kind, list | deque | set):
            self._hold(_Items(item))
        elif issubclass(kind, tuple | frozenset) and len(item) <= _MOST_ITEMS_FOLLOWED:
            self._pending += item
        elif issubclass(kind, partial):
            self._pending += item.func, item.args, item.keywords


def _state_of(item: Any) -> State | None:
    kind = type(item)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return State(item.getstate, item.setstate)
    if issubclass(kind, torch.Generator | np.random.RandomState):
        return State(item.get_state, item.set_state)
    if issubclass(kind, np.random.Generator):
        bits = item.bit_generator
        return State(lambda: bits.state, partial(setattr, bits, "state"))
    return None


def _package_of(item: Any) -> str:
    is_code = inspect.isroutine(item) or isinstance(item, type)
    module = getattr(item if is_code else type(item), "__module__", None)
    return str(module).partition(".")[0]


@lru_cache(maxsize=4096)
def _is_installed(module: str) -> bool:
    """Whether a module is Python's own, an installed library's or ours."""
    if module == "__main__" or module not in sys.modules:
        return False
    file = vars(sys.modules[module]).get("__file__")
    return (
        module.partition(".")[0] in _FRAMEWORKS
        or (file is None and module.partition(".")[0] in sys.stdlib_module_names)
        or str(file).startswith(sysconfig.get_path("stdlib"))
        or any(folder in str(file) for folder in ("site-packages", "dist-packages"))
    )


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> frozenset[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(name for name in code.co_names if not name.startswith("__")).union(*inner)


@lru_cache(maxsize=4096)
def _slots_of(kind: type) -> tuple[str, ...]:
    bases = (base for base in kind.__mro__ if "__slots__" in vars(base))
    members = (member for base in bases for member in vars(base).items())
    return tuple(name for name, member in members if isinstance(member, MemberDescriptorType))
