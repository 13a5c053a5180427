"""What the model's code writes to its own parameters in a step of a run.

A pass writes to a copy, made at the first write. So each micro-batch starts from the same weights,
and a step that fails changes none. The first one's copies go into the store before the update.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial

import torch
from torch import Tensor

from meshwright.comm.transport import Transport
from meshwright.dynamic import micro_batches
from meshwright.dynamic.shards import Piece, Shards
from meshwright.dynamic.tensors import local_in, shards_of
from meshwright.errors import UnsupportedError
from meshwright.introspection import callsite
from meshwright.runtime.store import Store

_ELSEWHERE = "Make it a buffer, or change it between steps inside `with run.gathered():`"


class WeightWrites:
    """`copied` are the parameters of which several stages have a copy."""

    def __init__(self, store: Store, copied: Collection[str], recomputes: bool) -> None:
        self._store, self._copied, self._recomputes = store, copied, recomputes
        self._written: set[str] = set()
        self._values: dict[str, Tensor] = {}

    def watch(self, name: str, shards: Shards) -> None:
        shards.before_write = partial(self._before_write, name)

    def _before_write(self, name: str, shards: Shards) -> None:
        store, types = self._store, self._store.storage_of[name].bucket.types
        obstacles = (
            (store.sharding.stage == 3, "sharding_stage=3 lends only a copy", "a lower stage"),
            (types.master != types.compute, "it sees only a 16-bit copy", 'precision="fp32"'),
            (self._recomputes, "a recomputed block would do it twice", 'recompute="none"'),
            (name in self._copied, "several stages hold a copy", "a mesh with no pp"),
        )
        for holds, reason, remedy in obstacles:
            if holds:
                raise UnsupportedError(
                    f"the code {callsite.here()} writes to a parameter, {name}, and {reason}. "
                    f"{_ELSEWHERE}, or give {remedy}."
                )
        self._written.add(name)
        shards.replace(Piece(shards.piece.local.clone(), shards.layout))

    def collect(
        self, lent: Mapping[str, Tensor], held: Callable[[str], Tensor], transport: Transport
    ) -> None:
        """At the end of a pass. `held` gives what the model now has under a name."""
        for name in (
            name for name in lent if name in self._written or held(name) is not lent[name]
        ):
            plan, parameter = self._store.plans[name], lent[name]
            root, types = shards_of(parameter).root, self._store.storage_of[name].bucket.types
            if held(name) is not parameter:
                problem, remedy = "replaces", "Write to it in place, with `.data.copy_`"
            elif (parameter.shape, parameter.dtype) != (plan.shape, types.compute):
                problem, remedy = "changes the shape or type of", "Do that before `distribute`"
            elif sum(shards_of(other).root is root for other in lent.values()) > 1:
                problem, remedy = "gives another parameter's memory to", "Assign a clone of it"
            else:
                local = local_in(parameter, micro_batches.lifted(plan.stored, transport), transport)
                if not getattr(transport, "micro", 0):
                    self._values[name] = local.clone()
                continue
            raise UnsupportedError(f"the step {problem} the parameter {name}. {remedy}.")

    @torch.no_grad()
    def commit(self) -> bool:
        """Put the new values into the store. Gives whether there are any."""
        for name, local in self._values.items():
            self._store.share(name).view(-1).copy_(self._store.own_stretch(name, local))
        return bool(self._values)
