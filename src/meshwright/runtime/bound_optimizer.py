"""One of a run's optimizers, which holds the user's parameters for all but its own update."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import Tensor, optim

from meshwright import _torch
from meshwright.runtime.fused_adam import fused
from meshwright.runtime.offloaded_state import OffloadedState
from meshwright.runtime.optimizer_kinds import PER_TENSOR, parameters_of, steps_as, takes_shards
from meshwright.runtime.optimizer_state import OptimizerState
from meshwright.runtime.owned_updates import OwnedUpdates
from meshwright.runtime.parameters import as_plain
from meshwright.runtime.step_hooks import around_own_step, on_shares
from meshwright.runtime.stored_tensors import StoredParameter
from meshwright.runtime.whole_tensors import Access


class BoundOptimizer:
    """`parameters`, `handles` and `whole` are those of the `Updater`.

    Attributes:
        is_foreign: Its `step` is not known, so it gets whole tensors, and keeps its own state.
    """

    def __init__(
        self,
        optimizer: optim.Optimizer,
        access: Access,
        parameters: Mapping[str, Tensor],
        handles: Mapping[str, Tensor],
        whole: Collection[str],
        offloads: bool,
    ) -> None:
        self.optimizer, self.is_foreign = optimizer, not takes_shards(optimizer)
        self._store, self._parameters, self._handles = access.store, parameters, handles
        self._whole = whole
        self._offloaded = OffloadedState(optimizer, access.transport.device) if offloads else None
        self._state = OptimizerState(access, parameters, handles, whole, self.wait_for_state)
        is_per_tensor = steps_as(optimizer, PER_TENSOR)
        self._owned = OwnedUpdates(access.store, optimizer, handles) if is_per_tensor else None
        self._for_owners: dict[str, Tensor | None] = {}

    def wait_for_state(self) -> None:
        """Before the host reads or writes it."""
        if self._offloaded is not None:
            self._offloaded.wait()

    def holding(self, names: Iterable[str]) -> list[str]:
        """Those of the names whose parameters are in its groups now."""
        held = set(map(id, parameters_of(self.optimizer)))
        return [
            name
            for name in names
            if id(self._parameters[name]) in held or id(self._handles.get(name)) in held
        ]

    def step(self, own_step: Callable[[], AbstractContextManager[None]]) -> None:
        """`optimizer.step()`, with `own_step()` entered between the user's hooks."""
        with ExitStack() as stack:
            if (owned := self._owned) is not None:
                hook = on_shares(lambda *_: owned.step(self._for_owners))
                handle = stack.enter_context(self.optimizer.register_step_post_hook(hook))
                _torch.step_hooks(self.optimizer)[1].move_to_end(handle.id, last=False)
            if (offloaded := self._offloaded) is not None:
                hook = on_shares(lambda *_: offloaded.step())
                stack.enter_context(self.optimizer.register_step_pre_hook(hook))
            stack.enter_context(around_own_step(self.optimizer, own_step))
            self.optimizer.step()

    @contextmanager
    def updating(self, gradients: Mapping[str, Tensor | None]) -> Iterator[list[str]]:
        """Around its own update. Gives the names of those that it may write to with no gradient."""
        owned = self._owned
        self._for_owners = {n: g for n, g in gradients.items() if owned and owned.is_needed(n)}
        try:
            for name in gradients.keys() - self._for_owners.keys():
                self._handles[name].grad = gradients[name]
            with self._plain_parameters() as written:
                yield written
        finally:
            self._for_owners = {}
            for name in gradients:
                self._handles[name].grad = None

    @contextmanager
    def on_shares(self) -> Iterator[None]:
        """Inside, the optimizer holds the handles and their state. Every rank enters this."""
        optimizer, swaps = self.optimizer, self._swaps(self._parameters)
        if self.is_foreign:  # Its state is whole, and it may share that dict with another.
            with self._holding(swaps):
                yield
            return
        is_seen = self._state.take(optimizer.state)
        optimizer.state = self._state.of_shares  # type: ignore[assignment]
        try:
            if self._offloaded is not None:
                self._offloaded.take_in()
            with self._holding(swaps):
                yield
        finally:
            self._state.of_shares = optimizer.state
            optimizer.state = self._state  # type: ignore[assignment]
        if is_seen:
            self._state.show()

    def _swaps(self, names: Iterable[str]) -> dict[int, Tensor]:
        pairs = [(self._parameters[name], self._handles[name]) for name in names]
        return {id(a): b for a, b in pairs} | {id(b): a for a, b in pairs}

    @contextmanager
    def _holding(self, swaps: Mapping[int, Tensor]) -> Iterator[None]:
        """`swaps` gives each parameter's handle, and each handle's parameter, by their ids."""

        def swap(optimizer: Any) -> None:
            for group in optimizer.param_groups:
                group["params"][:] = [swaps.get(id(each), each) for each in group["params"]]
            if self.is_foreign:
                states = [(swaps.get(id(key), key), item) for key, item in optimizer.state.items()]
                optimizer.state.clear()
                optimizer.state.update(states)

        swap(self.optimizer)
        try:
            yield
        finally:
            swap(self.optimizer)

    @contextmanager
    def _plain_parameters(self) -> Iterator[list[str]]:
        """A `step` that is not torch's own may know a parameter by its identity or an attribute.

        So the user's objects turn into the handles, but for marked ones, which cannot.
        """
        if not self.is_foreign:
            with self.on_shares(), fused(self.optimizer):
                yield []
            return
        held = self.holding(self._parameters)
        names = [name for name in held if name in self._whole or self._store.is_local(name)]
        plain = {
            parameter: self._handles[name]
            for name in names
            if isinstance(parameter := self._parameters[name], StoredParameter)
        }
        marked = (name for name in names if self._parameters[name] not in plain)
        with self._holding(self._swaps(marked)), as_plain(plain):
            yield names
