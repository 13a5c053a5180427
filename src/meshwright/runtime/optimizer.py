"""A run's update: the user's optimizer on this rank's shards, with clipping and loss scaling."""

import copy
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn, optim

from meshwright import _torch
from meshwright.comm.transport import digest
from meshwright.errors import InputError, UnsupportedError, warn
from meshwright.introspection.python_state import leaving_no_trace
from meshwright.runtime.clipping import clip_factor, local_norm, norm_over_ranks
from meshwright.runtime.fused_adam import fused
from meshwright.runtime.optimizer_state import OptimizerState
from meshwright.runtime.parameters import Gradient, as_plain
from meshwright.runtime.step_hooks import around_own_step, has_users_code
from meshwright.runtime.store import Store
from meshwright.runtime.stored_tensors import StoredParameter
from meshwright.runtime.whole_tensors import Access
from meshwright.strategy import Strategy

ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD),
)
"""Optimizers that give the same result on any part of a tensor as on the whole."""

EXTRA_STATES = "_meshwright_extra_states"
"""The attribute of an optimizer that counts the tensors which its hooks keep for each weight."""

_GROWTH_INTERVAL = 2000
_ADAMS_STATES = 2


def is_elementwise(optimizer: optim.Optimizer) -> bool:
    """A subclass counts as long as it keeps torch's `step`."""
    return any(inspect.unwrap(type(optimizer).step) is inspect.unwrap(k.step) for k in ELEMENTWISE)


def _is_torchs(optimizer: optim.Optimizer | None) -> bool:
    step = inspect.unwrap(type(optimizer).step) if optimizer is not None else None
    return str(getattr(step, "__module__", "")).startswith("torch.optim.")


def states_per_weight(optimizer: optim.Optimizer | None) -> int:
    """For predictions of memory: from a step of a copy of the optimizer, on one small matrix."""
    if optimizer is None:
        return _ADAMS_STATES
    extra, weight = (
        getattr(optimizer, EXTRA_STATES, 0),
        nn.Parameter(torch.ones(32, 32, device="cpu")),
    )
    weight.grad = torch.ones_like(weight)
    hooks = [hook for table in _torch.global_step_hooks() for hook in table.values()]
    try:
        with leaving_no_trace(type(optimizer), *hooks), torch.no_grad():
            twin, plain = (
                copy.copy(optimizer),
                {"params": [weight], "fused": None, "capturable": False},
            )
            twin.state, twin.param_groups = defaultdict(dict), [optimizer.param_groups[0] | plain]
            inspect.unwrap(type(twin).step)(twin)
    except Exception as error:  # the user's own optimizer may need anything
        warn(
            f"the size of {type(optimizer).__name__}'s state is not known, since a trial step "
            f"raised {error!r}. The predicted memory counts it as Adam's."
        )
        return _ADAMS_STATES + extra
    states = filter(torch.is_tensor, twin.state[weight].values())
    return round(sum(state.nbytes for state in states) / weight.nbytes) + extra


def check_optimizer(optimizer: optim.Optimizer, sharding_stage: int) -> None:
    name = type(optimizer).__name__
    if not isinstance(optimizer, optim.Optimizer):
        raise InputError(f"the optimizer is a {name}. Give a torch.optim.Optimizer.")
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is inspect.Parameter.empty:
        raise UnsupportedError(
            f"{name} needs a closure, to evaluate the loss again within a step. "
            "Use an optimizer that does not, such as AdamW."
        )
    if sharding_stage and not is_elementwise(optimizer):
        raise UnsupportedError(
            f"{name} is not known to treat each element by itself, so it cannot update the flat "
            f"shards of sharding_stage={sharding_stage}. Give sharding_stage=0, or use one of "
            f"{', '.join(kind.__name__ for kind in ELEMENTWISE)}. Code that a subclass runs "
            "around their `step` can go into the optimizer's step hooks."
        )


class Updater:
    """Turns the gradients in a store into an update.

    Attributes:
        parameters: The user's own, which the optimizer holds for all but its own update.
        handles: For each parameter, the plain tensor that that update works on.
        whole: The parameters whose handle is the whole tensor, and not this rank's share, because
            the optimizer may look across elements.
        updates: Optimizer steps so far. One that overflowed in fp16 is skipped.
        attempts: Steps so far, skipped ones included. With `seed`, it keys the random numbers.
        kernel: How matrices are multiplied, which decides how the run rounds.
        before_step: Is called when the gradients are clipped, and the optimizer has not seen them.
    """

    def __init__(
        self,
        store: Store,
        optimizer: optim.Optimizer | None,
        strategy: Strategy,
        seed: int,
        kernel: str = "aten",
    ) -> None:
        self.store, self.optimizer, self.seed, self.kernel = store, optimizer, seed, kernel
        self.access = Access(store)
        self.parameters: Mapping[str, Tensor] = {}
        self.handles: dict[str, nn.Parameter] = {}
        self.whole: set[str] = set()
        self._wants_whole = optimizer is not None and not is_elementwise(optimizer)
        # Each of torch's own optimizers treats each tensor by itself.
        self._is_foreign = self._wants_whole and not _is_torchs(optimizer)
        self._enter_whole(n for n, s in store.storage_of.items() if s.bucket.types.trained)
        self.clip_limit = strategy.clip_grad_norm
        self._scaling = strategy.precision == "fp16"
        self.loss_scale = strategy.loss_scale if self._scaling else 1.0
        self.good_steps, self._is_finite = 0, False
        self.updates = self.attempts = 0
        self.grad_norm: Tensor | None = None
        self.before_step: Callable[[], None] = lambda: None
        self.last_used: Collection[str] = ()
        self._swaps: dict[int, Tensor] = {}
        self._digests: dict[int, int] = {}
        self._updated: set[str] = set()

    def _enter_whole(self, names: Iterable[str]) -> list[str]:
        """Add to `whole` those that belong there. Gives the new ones."""
        if not self._wants_whole:
            return []
        store = self.store
        found = (
            n for n in names if store.is_divided(n) or (self._is_foreign and not store.is_local(n))
        )
        new = sorted(set(found) - self.whole)
        if new and not self.whole:
            warn(
                f"{type(self.optimizer).__name__} is not known to treat each element by itself, "
                "so it gets whole tensors: every rank keeps the weights that it updates, and their "
                "state, in full."
            )
        self.whole.update(new)
        return new

    def make_ready(self, names: Iterable[str]) -> None:
        """Before the optimizer gets state for parameters that may have been frozen until now.

        Every rank calls this.
        """
        for name in self._enter_whole(names):
            self.handles[name].data = self.store.whole(name, self.store.share(name))

    def adopt(self, parameters: Mapping[str, Tensor]) -> None:
        """Make the handles, and cut up the state that the optimizer already has."""
        self.parameters, optimizer = parameters, self.optimizer
        if optimizer is not None:
            self._enter_whole(n for n, p in parameters.items() if optimizer.state.get(p))
        for name, parameter in parameters.items():
            data = self.store.share(name)
            if name in self.whole:
                data = self.store.whole(name, data)
            # `.data` has a version counter of its own, and not that of the flat buffer.
            handle = self.handles[name] = nn.Parameter(data.data, parameter.requires_grad)
            self._swaps |= {id(parameter): handle, id(handle): parameter}
            self._digests[id(parameter)] = digest(name)
            if optimizer is not None:
                _convert(optimizer, optimizer.state.get(parameter, {}), data)
        self._state = OptimizerState(self.access, parameters, self.handles, self.whole)
        with self.on_shares():
            self.store.refresh(self.store.plans)

    @contextmanager
    def on_shares(self) -> Iterator[None]:
        """Inside, the optimizer holds the handles and their state. Every rank enters this."""
        optimizer = self.optimizer
        if optimizer is None:
            yield
            return
        if self._is_foreign:  # Its state is whole, and it may share that dict with another.
            with self._holding(self._swaps):
                yield
            return
        is_seen = self._state.take(optimizer.state)
        optimizer.state = self._state.of_shares  # type: ignore[assignment]
        try:
            with self._holding(self._swaps):
                yield
        finally:
            self._state.of_shares = optimizer.state
            optimizer.state = self._state  # type: ignore[assignment]
        if is_seen:
            self._state.show()

    @contextmanager
    def _holding(self, swaps: Mapping[int, Tensor]) -> Iterator[None]:
        """`swaps` gives each parameter's handle, and each handle's parameter, by their ids."""

        def swap(optimizer: Any) -> None:
            for group in optimizer.param_groups:
                group["params"][:] = [swaps.get(id(each), each) for each in group["params"]]
            if self._is_foreign:
                states = [(swaps.get(id(key), key), item) for key, item in optimizer.state.items()]
                optimizer.state.clear()
                optimizer.state.update(states)

        swap(self.optimizer)
        try:
            yield
        finally:
            swap(self.optimizer)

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
                with around_own_step(self.optimizer, self._own_step):
                    self.optimizer.step()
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

    def _end_users_code(self, action: str) -> None:
        """A hook may have begun an exchange on one rank alone."""
        if self.optimizer is not None and has_users_code(self.optimizer):
            self.access.agree(f"{action}, after writing {self.access.history()}")
            self.access.look_for_writes()

    @contextmanager
    def _own_step(self) -> Iterator[None]:
        """Around the optimizer's own update, which comes between the user's hooks."""
        assert self.optimizer is not None
        store = self.store
        self._end_users_code("begin the optimizer's update")
        names = [name for name in store.plans if name in store.shown_gradients]
        self.make_ready(names)
        self._reload_handles(self.access.edited)
        self._updated.update(names)
        try:
            for name in names:
                share = store.share(name)
                gradient = Gradient(self.access, name).share() if share.numel() else None
                if name in self.whole:
                    gradient = store.whole(name, share if gradient is None else gradient)
                self.handles[name].grad = gradient
            with self._plain_parameters() as written:
                yield
        finally:
            for name in names:
                self.handles[name].grad = None
        self._store_handles(self.whole.intersection(names).union(written))
        self._updated.update(written)

    @contextmanager
    def _plain_parameters(self) -> Iterator[list[str]]:
        """Gives the names of those that the update may write to, even with no gradient.

        A `step` that is not torch's own may know a parameter by its identity or an attribute. So
        the user's objects turn into the handles, but for marked ones, which cannot.
        """
        assert self.optimizer is not None
        if not self._is_foreign:
            with self.on_shares(), fused(self.optimizer):
                yield []
            return
        held = {id(each) for group in self.optimizer.param_groups for each in group["params"]}
        plain, swaps, names = {}, dict[int, Tensor](), []
        for name, parameter in self.parameters.items():
            if id(parameter) in held and (name in self.whole or self.store.is_local(name)):
                handle = self.handles[name]
                names.append(name)
                if isinstance(parameter, StoredParameter):
                    plain[parameter] = handle
                else:
                    swaps |= {id(parameter): handle, id(handle): parameter}
        with self._holding(swaps), as_plain(plain):
            yield names

    def _scale_gradients(self, used: Collection[str]) -> bool:
        """Undo the loss scale, and clip. False if the gradients overflowed on any rank."""
        storages = self.store.storages_of(used)
        sums = self.store.gradients_for_update(used)
        if self.clip_limit is None and not self._scaling:
            return True
        transport = self.store.transport
        counted = (flat for storage, flat in zip(storages, sums) if storage.bucket.counts)
        norm = norm_over_ranks(local_norm(counted, transport.device), transport) / self.loss_scale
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
