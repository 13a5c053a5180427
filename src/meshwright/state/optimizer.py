"""The user's optimizer, rebound to this rank's shares, with clipping and loss scaling."""

import copy
import inspect
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress

import torch
from torch import Tensor, nn, optim

from meshwright._torch import write_count
from meshwright.errors import InputError, MeshwrightWarning, UnsupportedError
from meshwright.layout.transport import Collective
from meshwright.state.fusing import fused
from meshwright.state.store import Store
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


def states_per_weight(optimizer: optim.Optimizer | None) -> int:
    """From a step of a twin on one small matrix. Where that cannot be taken, it counts as Adam."""
    if optimizer is None:
        return _ADAMS_STATES
    count, weight = _ADAMS_STATES, nn.Parameter(torch.ones(32, 32, device="cpu"))
    weight.grad = torch.ones_like(weight)
    with suppress(Exception):
        twin, plain = copy.copy(optimizer), {"params": [weight], "fused": None, "capturable": False}
        twin.state, twin.param_groups = defaultdict(dict), [optimizer.param_groups[0] | plain]
        twin.step()
        states = filter(torch.is_tensor, twin.state[weight].values())
        count = round(sum(state.nbytes for state in states) / weight.nbytes)
    return count + getattr(optimizer, EXTRA_STATES, 0)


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
            f"{', '.join(kind.__name__ for kind in ELEMENTWISE)}."
        )


class Updater:
    """Turns the gradients in a store into an update.

    Attributes:
        handles: For each parameter, the tensor that the optimizer sees.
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
        self.handles: dict[str, nn.Parameter] = {}
        self.whole: set[str] = set()
        self._wants_whole = optimizer is not None and not is_elementwise(optimizer)
        self._enter_whole(n for n, s in store.storage_of.items() if s.bucket.types.trained)
        self._limit = strategy.clip_grad_norm
        self._scaling = strategy.precision == "fp16"
        self.loss_scale = strategy.loss_scale if self._scaling else 1.0
        self.good_steps = 0
        self.updates = self.attempts = 0
        self.grad_norm: Tensor | None = None
        self.before_step: Callable[[], None] = lambda: None
        self.last_used: Collection[str] = ()
        self._addresses: dict[str, int] = {}
        self._seen_versions = 0

    def _enter_whole(self, names: Iterable[str]) -> list[str]:
        """Add to `whole` those that belong there. Gives the new ones."""
        if not self._wants_whole:
            return []
        new = sorted(set(filter(self.store.is_divided, names)) - self.whole)
        if new and not self.whole:
            warnings.warn(
                f"{type(self.optimizer).__name__} is not known to treat each element by itself, "
                "so it gets whole tensors: every rank keeps the split weights and their state in "
                "full.",
                MeshwrightWarning,
                stacklevel=1,
            )
        self.whole.update(new)
        return new

    def make_ready(self, names: Iterable[str]) -> None:
        """Before the optimizer gets state for parameters that may have been frozen until now.

        Every rank calls this.
        """
        for name in self._enter_whole(names):
            self.handles[name].data = self.store.whole(name, self.store.share(name))
            self._addresses[name] = self.handles[name].data_ptr()

    def adopt(self, originals: Mapping[str, nn.Parameter]) -> None:
        """Point the optimizer at the stored weights, and cut up the state that it already has."""
        if self.optimizer is not None:
            self._enter_whole(n for n, p in originals.items() if self.optimizer.state.get(p))
        for name, original in originals.items():
            data = self.store.share(name)
            if name in self.whole:
                data = self.store.whole(name, data)
            self._adopt_state(name, original, data)
            original.grad = None
            if type(original) is nn.Parameter and not original.is_meta:
                original.data = data
                self.handles[name] = original
            else:
                # `.data` has a version counter of its own, and not that of the flat buffer.
                self.handles[name] = nn.Parameter(data.data, original.requires_grad)
        if self.optimizer is not None:
            handle_of = {id(original): self.handles[name] for name, original in originals.items()}
            for group in self.optimizer.param_groups:
                group["params"][:] = [handle_of[id(p)] for p in group["params"]]
            states = {handle_of[id(key)]: state for key, state in self.optimizer.state.items()}
            self.optimizer.state.clear()
            self.optimizer.state.update(states.items())
        self._addresses = {name: handle.data_ptr() for name, handle in self.handles.items()}
        self._refresh(self.store.plans)

    def _adopt_state(self, name: str, original: Tensor, data: Tensor) -> None:
        state = self.optimizer.state.get(original, {}) if self.optimizer is not None else {}
        for key, entry in state.items():
            if not isinstance(entry, Tensor) or key == "step":
                continue
            if entry.is_meta:
                raise UnsupportedError(
                    f'{type(self.optimizer).__name__} has made its state "{key}" on the meta '
                    "device, where it has no values. Build the model with real weights."
                )
            dtype = data.dtype if entry.is_floating_point() else entry.dtype
            if entry.shape != original.shape or name in self.whole:
                state[key] = entry.to(data.device, dtype) if entry.ndim else entry
            else:
                state[key] = torch.empty_like(data, dtype=dtype)
                self.store.fill_from_whole(name, state[key], entry)

    def _versions(self) -> int:
        return sum(write_count(handle) for handle in self.handles.values())

    def condition(self) -> str:
        """What must be alike on all ranks before a step, beside the batch and the model."""
        for name, handle in self.handles.items():
            if handle.data_ptr() != self._addresses[name]:
                raise InputError(
                    f"the data of {name} was replaced, so the run no longer sees it. Change "
                    "weights in place, or inside `with run.gathered() as model:`."
                )
        groups = self.optimizer.param_groups if self.optimizer is not None else ()
        plain = [{k: v for k, v in g.items() if isinstance(v, int | float | tuple)} for g in groups]
        return f"{plain}{', and weights changed in place' if self.is_stale() else ''}"

    def is_stale(self) -> bool:
        """Whether the caller has written to a parameter since the last step, to clamp it say."""
        return self._versions() != self._seen_versions

    def follow_edits(self) -> None:
        for name in self.whole:
            self.store.fill_from_whole(name, self.store.share(name), self.handles[name])
        self._refresh(self.store.plans)

    def _refresh(self, names: Collection[str]) -> None:
        self.store.refresh(names)
        self._seen_versions = self._versions()

    def reload(self) -> None:
        """Follow a change to the stored weights that did not come from the optimizer."""
        for name in sorted(self.whole):
            self.handles[name].data.copy_(self.store.whole(name, self.store.share(name)))
        self._refresh(self.store.plans)

    def update(self, used: Collection[str]) -> None:
        """One step for the parameters that some rank used. Their reductions have been begun."""
        assert self.optimizer is not None
        store, self.last_used = self.store, used
        self.attempts += 1
        self.make_ready(used)
        if self._scale_gradients(used):
            self.before_step()
            for name in (name for name in store.plans if name in used):
                gradient = store.gradient(name) if store.share(name).numel() else None
                if name in self.whole:
                    gradient = store.whole(
                        name, store.share(name) if gradient is None else gradient
                    )
                self.handles[name].grad = gradient
            try:
                with fused(self.optimizer):
                    self.optimizer.step()
            finally:
                for name in used:
                    self.handles[name].grad = None
            for name in self.whole.intersection(used):
                store.fill_from_whole(name, store.share(name), self.handles[name])
            self.updates += 1
        self._refresh(used)

    def _scale_gradients(self, used: Collection[str]) -> bool:
        """Undo the loss scale, and clip. False if the gradients overflowed on any rank."""
        storages = self.store.storages_of(used)
        sums = self.store.gradients_for_update(used)
        if self._limit is None and not self._scaling:
            return True
        transport = self.store.transport
        squares = torch.zeros((), dtype=torch.float64, device=transport.device)
        for storage, flat in zip(storages, sums):
            if storage.bucket.counts:
                squares += _sum_of_squares(flat)
        if transport.world_size > 1:
            everyone = Collective.all_reduce(tuple(range(transport.world_size)), ())
            (squares,) = transport.start(everyone, [squares], squares.dtype)()
        norm = squares.sqrt() / self.loss_scale
        factor = torch.full_like(norm, 1 / self.loss_scale)
        if self._limit is not None:
            wide = any(s.bucket.types.master == torch.float64 for s in self.store.storages)
            self.grad_norm = norm if wide else norm.float()
            if self._limit < math.inf:
                factor *= (self._limit / (norm + 1e-6)).clamp(max=1)
        if self._scaling and not self._adjust_scale(overflowed=not norm.isfinite()):
            return False
        if (self._scaling or self._limit != math.inf) and not (factor.is_cpu and factor == 1):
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


def _sum_of_squares(flat: Tensor, row: int = 1024) -> Tensor:
    """Row by row, because one long fp32 sum loses digits."""
    full = len(flat) // row * row
    norms = [flat[:full].view(-1, row).norm(dim=1), flat[full:].norm(dim=0, keepdim=True)]
    return torch.cat(norms).double().square().sum()
