"""A run's update: the user's optimizer on this rank's shards, with clipping and loss scaling."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn, optim

from meshwright.comm.transport import digest
from meshwright.errors import UnsupportedError, warn
from meshwright.runtime.bound_optimizer import BoundOptimizer
from meshwright.runtime.clipping import clip_factor, local_norm, norm_over_ranks
from meshwright.runtime.exact_sums import exact_norm
from meshwright.runtime.offloaded_state import load_past_the_device
from meshwright.runtime.optimizer_kinds import AnyOptimizer, each_of
from meshwright.runtime.parameters import Gradient
from meshwright.runtime.step_hooks import has_users_code
from meshwright.runtime.store import Store
from meshwright.runtime.whole_tensors import Access
from meshwright.strategy import Strategy

_GROWTH_INTERVAL = 2000


class Updater:
    """Turns the gradients in a store into an update.

    Attributes:
        parameters: The user's own, which the optimizer holds for all but its own update.
        handles: For each parameter, the plain tensor that that update works on.
        whole: The parameters whose handle is the whole tensor, and not this rank's share, because
            their optimizer's `step` is unknown.
        updates: Optimizer steps so far. One that overflowed in fp16 is skipped.
        attempts: Steps so far, skipped ones included. With `seed`, it keys the random numbers.
        kernel: How matrices are multiplied, which decides how the run rounds.
        decide_bits: In a bitwise run, all that its bits depend on.
        before_step: Is called when the gradients are clipped, and the optimizer has not seen them.
    """

    def __init__(
        self,
        store: Store,
        optimizer: AnyOptimizer | None,
        strategy: Strategy,
        seed: int,
        kernel: str = "aten",
    ) -> None:
        self.store, self.optimizer, self.seed, self.kernel = store, optimizer, seed, kernel
        self.access = Access(store)
        self.parameters: Mapping[str, Tensor] = {}
        self.handles: dict[str, nn.Parameter] = {}
        self.whole: set[str] = set()
        self._bound: list[BoundOptimizer] = []
        self.clip_limit, self.offloads = strategy.clip_grad_norm, strategy.offload_optimizer
        self._scaling = strategy.precision == "fp16"
        self.loss_scale = strategy.loss_scale if self._scaling else 1.0
        self.good_steps, self._is_finite = 0, False
        self.updates = self.attempts = 0
        self.grad_norm: Tensor | None = None
        self.before_step: Callable[[], None] = lambda: None
        self.decide_bits: dict[str, Any] = {}
        self.last_used: Collection[str] = ()
        self._digests: dict[int, int] = {}
        self._updated: set[str] = set()

    def _enter_whole(self, names: Iterable[str]) -> list[str]:
        """Add to `whole` those that belong there. Gives the new ones."""
        spread, new = [n for n in names if n not in self.whole and not self.store.is_local(n)], []
        for bound in (bound for bound in self._bound if bound.is_foreign):
            if (own := bound.holding(spread)) and not self.whole:
                warn(
                    f"{type(bound.optimizer).__name__} is not known to treat each tensor by "
                    "itself, so it gets whole tensors: every rank keeps the weights that it "
                    "updates, and their state, in full."
                )
            new += own
        self.whole.update(new)
        return sorted(new)

    def make_ready(self, names: Iterable[str]) -> None:
        """Before the optimizer gets state for parameters that may have been frozen until now.

        Every rank calls this.
        """
        for name in self._enter_whole(names):
            self.handles[name].data = self.store.whole(name, self.store.share(name))

    def adopt(self, parameters: Mapping[str, Tensor]) -> None:
        """Make the handles, and cut up the state that the optimizers already have."""
        self.parameters, store = parameters, self.store
        self._bound = [
            BoundOptimizer(each, self.access, parameters, self.handles, self.whole, self.offloads)
            for each in each_of(self.optimizer)
        ]
        states = self.optimizer.state if self.optimizer is not None else {}
        trained = {
            name for name, storage in store.storage_of.items() if storage.bucket.types.trained
        }
        self._enter_whole(n for n, p in parameters.items() if n in trained or states.get(p))
        for name, parameter in parameters.items():
            data = store.whole(name, store.share(name)) if name in self.whole else store.share(name)
            # `.data` has a version counter of its own, and not that of the flat buffer.
            self.handles[name] = nn.Parameter(data.data, parameter.requires_grad)
            self._digests[id(parameter)] = digest(name)
            for each in each_of(self.optimizer):
                _convert(each, each.state.get(parameter, {}), data)
        with self.on_shares():
            store.refresh(store.plans)

    @contextmanager
    def on_shares(self) -> Iterator[None]:
        """Inside, the optimizers hold the handles and their state. Every rank enters this."""
        with ExitStack() as stack:
            for bound in self._bound:
                bound.wait_for_state()
                stack.enter_context(bound.on_shares())
            yield

    def load_state(self, saved: dict[str, Any]) -> None:
        """The optimizer's `load_state_dict`, inside `on_shares`."""
        assert self.optimizer is not None
        if self.offloads:
            load_past_the_device(self.optimizer, saved)
        else:
            self.optimizer.load_state_dict(saved)

    def condition(self) -> str:
        """What must be alike on all ranks before a step, beside the batch and the model."""
        self.access.look_for_writes()
        groups = self.optimizer.param_groups if self.optimizer is not None else ()
        plain = [_settings(group) for group in groups]
        for settings, group in zip(plain, groups if len(groups) > 1 else ()):
            members = sum(self._digests.get(id(parameter), 0) for parameter in group["params"])
            settings["params"] = f"#{members % (1 << 32):08x}"
        edits = f", and weights changed in place {self.access.history()}"
        return f"{plain}{edits if self.is_stale() else ''}"

    def is_stale(self) -> bool:
        """Whether the caller has written to a parameter since the last step, to clamp it say."""
        return bool(self.access.edited or self.access.edits)

    def follow_edits(self, names: Iterable[str] = ()) -> None:
        """Follow those of the user's code, and a change to the stored weights of `names`."""
        edited = self.access.edited.union(names)
        self._reload_handles(edited)
        self._refresh(edited)

    def reload(self) -> None:
        """Follow a change to the stored weights that did not come from the optimizer."""
        self.follow_edits(self.store.plans)

    def follow_handles(self) -> None:
        """Follow a change to the handles that did not come from the optimizer."""
        self._store_handles(self.whole)
        self._refresh(self.store.plans)

    def _reload_handles(self, names: Iterable[str]) -> None:
        for name in sorted(self.whole.intersection(names)):
            self.handles[name].data.copy_(self.store.whole(name, self.store.share(name)))

    def _store_handles(self, names: Iterable[str]) -> None:
        for name in names:
            handle, share = self.handles[name], self.store.share(name)
            if name in self.whole:
                self.store.fill_from_whole(name, share, handle)
            elif handle.data_ptr() != share.data_ptr():  # the optimizer has assigned to `data`
                handle.data = share.copy_(handle.detach()).data

    def _refresh(self, names: Iterable[str]) -> None:
        self.store.refresh(names)
        self.access.edited, self.access.edits, self.access.operands = set(), 0, 0

    def clip(self, used: Collection[str]) -> None:
        """Complete the gradients of the parameters that some rank used, before `update`."""
        self.store.end_batches()
        self.last_used = used
        self.attempts += 1
        self._is_finite = self._scale_gradients(used)
        if self._is_finite:
            self.before_step()
            self.store.shown_gradients = dict.fromkeys(used)

    def update(self) -> None:
        """One step of the optimizer, unless the gradients have overflowed."""
        assert self.optimizer is not None
        self._updated = set(self.last_used)
        try:
            if self._is_finite:
                for bound in self._bound:
                    bound.step(partial(self._own_step, bound))
                self.updates += 1
                self._end_users_code("end the optimizer's step")
        except BaseException:
            self.access.edited |= self._updated  # Other ranks may not have failed, so no exchange.
            raise
        self._reload_handles(self.access.edited)
        self._refresh(self._updated | self.access.edited)

    def full_gradients(self) -> dict[str, Tensor]:
        """Those of the last step, on the CPU. Every rank calls this."""
        store = self.store
        self.access.agree("gather the gradients")
        names = (n for n in store.plans if n in self.last_used or n in store.shown_gradients)
        return {n: store.whole(n, Gradient(self.access, n).share()).cpu() for n in names}

    def gradient_norms(self) -> dict[str, float]:
        """Those of the last step. Every rank calls this."""
        store, transport = self.store, self.store.transport
        self.access.agree("take the gradients' norms")
        if not (names := [name for name in store.plans if name in self.last_used]):
            return {}

        def own(name: str) -> list[Tensor]:
            counts = store.storage_of[name].bucket.counts and store.share(name).numel()
            return [Gradient(self.access, name).share()] if counts else []

        norms = torch.stack([local_norm(own(name), transport.device) for name in names])
        return dict(zip(names, norm_over_ranks(norms, transport).tolist()))

    def checksum(self, of_gradients: bool) -> str:
        """Of the trained weights, or of the last step's gradients. Every rank calls this."""
        store = self.store
        self.access.agree("take a checksum")
        if of_gradients:
            names = (name for name in self.last_used if store.share(name).numel())
            return store.checksum({name: Gradient(self.access, name).share() for name in names})
        trained = (name for name, own in store.storage_of.items() if own.bucket.types.trained)
        return store.checksum({name: store.share(name) for name in trained})

    def _end_users_code(self, action: str) -> None:
        """A hook may have begun an exchange on one rank alone."""
        if any(map(has_users_code, each_of(self.optimizer))):
            self.access.agree(f"{action}, after writing {self.access.history()}")
            self.access.look_for_writes()

    @contextmanager
    def _own_step(self, bound: BoundOptimizer) -> Iterator[None]:
        """Around an optimizer's own update, which comes between the user's hooks."""
        store, gradients = self.store, {}
        self._end_users_code("begin the optimizer's update")
        names = bound.holding(name for name in store.plans if name in store.shown_gradients)
        self.make_ready(names)
        self._reload_handles(self.access.edited)
        self._updated.update(names)
        for name in names:
            share = store.share(name)
            gradient = Gradient(self.access, name).share() if share.numel() else None
            if name in self.whole:
                gradient = store.whole(name, share if gradient is None else gradient)
            gradients[name] = gradient
        with bound.updating(gradients) as written:
            yield
        self._store_handles(self.whole.intersection(names).union(written))
        self._updated.update(written)

    def _scale_gradients(self, used: Collection[str]) -> bool:
        """Undo the loss scale, and clip. False if the gradients overflowed on any rank."""
        storages = self.store.storages_of(used)
        sums = self.store.gradients_for_update(used)
        if self.clip_limit is None and not self._scaling:
            return True
        transport = self.store.transport
        counted = (flat for storage, flat in zip(storages, sums) if storage.bucket.counts)
        if self.store.sharding.exact:
            norm = exact_norm(counted, transport) / self.loss_scale
        else:
            norm = (
                norm_over_ranks(local_norm(counted, transport.device), transport) / self.loss_scale
            )
        factor = torch.full_like(norm, 1 / self.loss_scale)
        if self.clip_limit is not None:
            wide = any(s.bucket.types.master == torch.float64 for s in self.store.storages)
            self.grad_norm = norm if wide else norm.float()
            if self.clip_limit < math.inf:
                factor *= clip_factor(norm, self.clip_limit)
        if self._scaling and not self._adjust_scale(overflowed=not norm.isfinite()):
            return False
        if (self._scaling or self.clip_limit != math.inf) and not (factor.is_cpu and factor == 1):
            for flat in sums:
                flat.mul_(factor.to(flat.dtype))
        return True

    def _adjust_scale(self, overflowed: bool) -> bool:
        self.good_steps = 0 if overflowed else self.good_steps + 1
        if overflowed:
            self.loss_scale /= 2
        elif self.good_steps % _GROWTH_INTERVAL == 0:
            self.loss_scale *= 2
        return not overflowed


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """A rate may be a tensor. One on a GPU is not waited for."""
    return {
        key: item.tolist() if isinstance(item, Tensor) else item
        for key, item in group.items()
        if isinstance(item, int | float | tuple) or (isinstance(item, Tensor) and item.is_cpu)
    }


def _convert(optimizer: optim.Optimizer, state: dict[str, Any], weight: Tensor) -> None:
    """Give a state the device and the type of its master weights."""
    for key, entry in state.items():
        if not isinstance(entry, Tensor) or key == "step":
            continue
        if entry.is_meta:
            raise UnsupportedError(
                f'{type(optimizer).__name__} has made its state "{key}" on the meta '
                "device, where it has no values. Build the model with real weights."
            )
        if entry.ndim or not weight.ndim:
            dtype = weight.dtype if entry.is_floating_point() else entry.dtype
            state[key] = entry.to(weight.device, dtype)
