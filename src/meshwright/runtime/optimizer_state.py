"""`optimizer.state` as the user's code sees it: by its own parameters, in global shapes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.runtime.optimizer_kinds import UNSHARDED_STATES
from meshwright.runtime.stored_tensors import StoredTensor, memory_of, shows_all, stored
from meshwright.runtime.whole_tensors import Access, TensorMemory

States = dict[Any, dict[str, Any]]
LENT_FOR = "_meshwright_lent_for"
"""On a tensor that stands in for a parameter during a step: a weak reference to that."""


def _key(parameter: Any) -> Any:
    return getattr(parameter, LENT_FOR, lambda: parameter)()


class _Sharded(NamedTuple):
    """Stands for an entry that is laid out like its parameter. `device` is "cpu" or None."""

    dtype: torch.dtype
    device: str | None


class OptimizerState(MutableMapping[Any, dict[str, Any]]):
    """It costs nothing until it is first looked at. From then on, each update keeps it current.

    Attributes:
        of_shares: What the optimizer's own update works on, by handle.
        whole: The parameters whose handles, and so whose states, are whole on every rank.
    """

    def __init__(
        self,
        access: Access,
        parameters: Mapping[str, Tensor],
        handles: Mapping[str, Tensor],
        whole: Collection[str],
        before_reading: Callable[[], None],
    ) -> None:
        self._before_reading = before_reading
        self._access, self._store = access, access.store
        self._parameters, self._handles, self.whole = parameters, handles, whole
        self.of_shares: States = defaultdict(dict)
        self._shown: States = defaultdict(dict)
        self._is_current = False

    def _entries(self) -> States:
        if not self._is_current:
            self.show()
        return self._shown

    def __getitem__(self, parameter: Any) -> dict[str, Any]:
        return self._entries()[_key(parameter)]

    def __setitem__(self, parameter: Any, state: dict[str, Any]) -> None:
        self._entries()[_key(parameter)] = state

    def __delitem__(self, parameter: Any) -> None:
        del self._entries()[_key(parameter)]

    def __contains__(self, parameter: object) -> bool:
        return _key(parameter) in self._entries()

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries())

    def __len__(self) -> int:
        return len(self._entries())

    def get(self, parameter: Any, default: Any = None) -> Any:
        return self._entries().get(_key(parameter), default)

    def pop(self, parameter: Any, *default: Any) -> Any:
        return self._entries().pop(_key(parameter), *default)

    def setdefault(self, parameter: Any, default: Any = None) -> Any:
        return self._entries().setdefault(_key(parameter), default)

    def __reduce__(self) -> Any:
        return defaultdict, (dict,), None, None, iter(self._entries().items())

    def _is_whole(self, name: str) -> bool:
        return name in self.whole or self._store.is_local(name)

    def _is_sharded(self, name: str, key: str, entry: Any) -> bool:
        is_like = isinstance(entry, Tensor) and entry.shape == self._handles[name].shape
        return is_like and key not in UNSHARDED_STATES and not self._is_whole(name)

    def show(self) -> None:
        """Bring what the user sees up to date. Every rank calls this."""
        self._before_reading()
        outlines = self._outlines()
        for name, parameter in self._parameters.items():
            handle, shown = self._handles[name], self._shown.get(parameter, {})
            own = self.of_shares.get(handle, {})
            if not (handle.numel() or self._is_whole(name)):
                own = {
                    key: torch.empty(
                        handle.shape, dtype=entry.dtype, device=entry.device or handle.device
                    )
                    if isinstance(entry, _Sharded)
                    else entry
                    for key, entry in outlines.get(name, {}).items()
                }
            entries = {key: self._shown_entry(name, key, own[key], shown.get(key)) for key in own}
            shown.clear()
            shown.update(entries)
            if shown:
                self._shown[parameter] = shown
        self._is_current = True

    def _shown_entry(self, name: str, key: str, entry: Any, before: Any) -> Any:
        if not self._is_sharded(name, key, entry):
            return entry
        if shows_all(before, name) and memory_of(before).share is entry:
            return before
        return stored(
            TensorMemory(self._access, name, f'the optimizer\'s "{key}" of {name}', entry)
        )

    def _outlines(self) -> States:
        """For the ranks that hold nothing of a parameter: what its state consists of."""
        store, transport = self._store, self._store.transport
        if all(map(self._is_whole, self._handles)):
            return {}
        self._access.agree("read the optimizer's state")

        def outline(name: str, key: str, entry: Any) -> Any:
            if self._is_sharded(name, key, entry):
                return _Sharded(entry.dtype, "cpu" if entry.is_cpu else None)
            return entry.to("cpu", copy=True) if isinstance(entry, Tensor) else entry

        own = {
            name: {key: outline(name, key, entry) for key, entry in self.of_shares[handle].items()}
            for name, handle in self._handles.items()
            if handle in self.of_shares and store.speaks_for(name) and not self._is_whole(name)
        }
        return transport.broadcast_object(
            {k: v for each in transport.gather_object(own) for k, v in each.items()}
        )

    def take(self, states: Mapping[Any, dict[str, Any]]) -> bool:
        """Follow what the user has made of `optimizer.state`. Gives whether they have seen it."""
        is_seen, self._is_current = self._is_current, False
        if states is self and not is_seen:
            return False
        states = self._shown if states is self else states
        self.of_shares = defaultdict(dict)
        for name, parameter in self._parameters.items():
            if state := states.get(parameter):
                cut = {key: self._share_of(name, key, entry) for key, entry in state.items()}
                self.of_shares[self._handles[name]] = cut
        if states is not self._shown:
            self._shown.clear()
        return is_seen

    @torch.no_grad()
    def _share_of(self, name: str, key: str, entry: Any) -> Any:
        handle, shape = self._handles[name], self._store.plans[name].shape
        if shows_all(entry, name) and not self._is_whole(name):
            return memory_of(entry).share
        if isinstance(entry, StoredTensor):
            with _torch.with_torch_function():
                entry = entry.clone()
        if not isinstance(entry, Tensor) or key in UNSHARDED_STATES or self._is_whole(name):
            return entry
        # A state with no dimensions may be a number for the whole parameter, as NAdam keeps.
        if entry.shape != shape or (key in ("mu_product", "eta", "mu") and not shape):
            return entry
        share = torch.empty_like(handle, dtype=entry.dtype)
        self._store.fill_from_whole(name, share, entry)
        return share
