"""Lending a run's weights to the model as distributed tensors, and storing their gradients.

A `ZeroSchedule` hears of each use of a weight and of each gradient, and begins the collectives.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import _torch
from meshwright.api.dynamic_mode.parameter_references import stand_for
from meshwright.api.dynamic_mode.weight_writes import WeightWrites
from meshwright.comm.redistribute import redistribute
from meshwright.comm.transport import Transport
from meshwright.dynamic import lineage, lockstep
from meshwright.dynamic.gathered_weights import GatheredShards
from meshwright.dynamic.micro_batches import MicroTransport, lifted
from meshwright.dynamic.ops.linear import UnreadProduct
from meshwright.dynamic.shards import Piece, Shards
from meshwright.dynamic.tensors import as_parameter, local_in
from meshwright.introspection.tensor_swap import wrapping_forward
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import SUMMED, Layout, Shape, interned
from meshwright.planner import parameter_meshes
from meshwright.planner.plan import Plan
from meshwright.runtime.storage import Storage
from meshwright.runtime.store import Store
from meshwright.runtime.zero import BucketAction, ZeroSchedule
from meshwright.semi_auto.record_collectives import CollectiveLog

Copies = Mapping[str, Mapping[tuple[nn.Module, str], Mesh]]
"""For a parameter that several stages hold: the stage of each module that has it, under a key."""


def copies_of(model: nn.Module, plan: Plan) -> Copies:
    readers: dict[tuple[str, Shape], set[Mesh]] = {}
    for path, operation in zip(plan.modules, plan.operations):
        for shape, layout in zip(operation.shapes, operation.inputs):
            readers.setdefault((path, shape), set()).add(layout.mesh)
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    found: dict[str, dict[tuple[nn.Module, str], Mesh]] = {}
    for path, module in model.named_modules():
        for key, parameter in module._parameters.items():
            if parameter is None or any(True for _ in module.children()):
                continue
            planned = plan.parameters[name := names[id(parameter)]]
            storing, stages = planned.stored.mesh, readers.get((path, planned.shape), set())
            on_each = storing.names[:1] == ("pp",) and planned.gradient.placements[0] == SUMMED
            if on_each and len(stages) == 1 and stages <= set(parameter_meshes.layers(storing)):
                found.setdefault(name, {})[module, key] = next(iter(stages))
    return found


class Weights:
    """Every rank runs the same code on global tensors, so all use the same parameters.

    Attributes:
        writes: What the model's code writes to them.
        used: The parameters that have had a gradient.
        unfrozen: Those that were frozen when the step began, and have had one all the same.
    """

    def __init__(
        self,
        store: Store,
        parameters: Mapping[str, Tensor],
        trained: Collection[str],
        log: CollectiveLog,
        copies: Copies,
        micro_batches: int,
        unsharded: bool,
        recomputes: bool,
    ) -> None:
        self.writes = WeightWrites(store, copies, recomputes)
        self._store, self._transport, self._log = store, store.transport, log
        self._parameters, self._trained = parameters, trained
        self.copies, self._micro_batches = copies, micro_batches
        self._blocks: dict[str, list[int]] = {}
        for number, bucket in enumerate(store.buckets):
            if bucket.stage == 3:
                self._blocks.setdefault(bucket.label, []).append(number)
        self._schedule = ZeroSchedule(store.buckets, self._act, unsharded)
        self._block_in_use: str | None = None
        self._numbers = {storage: number for number, storage in enumerate(store.storages)}
        self._finished: Counter[Storage] = Counter()
        self._late: list[tuple[str, Tensor, Layout]] = []
        self.used: set[str] = set()
        self.unfrozen: set[str] = set()

    @contextmanager
    def lent(self, transport: Transport) -> Iterator[dict[str, Tensor]]:
        """The parameters for one micro-batch, or with the real transport for the whole batch.

        While a module runs, it has its own stage's copy of a weight that is tied across stages.
        So no other stage works on that, and its gradient stays there until the step ends.
        """
        awaited: dict[Storage, set[tuple[str, Mesh]]] = {}
        parameters = {}
        with ExitStack() as stack:
            for name, plan in self._store.plans.items():
                copies = self.copies.get(name, {})
                meshes = set(copies.values()) or {plan.stored.mesh}
                with _torch.without_function_modes():
                    on = {
                        mesh: self._parameter(name, mesh, transport, awaited, stack)
                        for mesh in {plan.stored.mesh, *meshes}
                    }
                parameters[name] = on[plan.stored.mesh]
                if name in self._trained:
                    storage = self._store.storage_of[name]
                    awaited.setdefault(storage, set()).update((name, mesh) for mesh in meshes)
                for (module, key), mesh in copies.items():
                    with_copy = partial(_with_parameter, module, key, on[mesh])
                    stack.enter_context(wrapping_forward(module, with_copy))
            yield parameters

    def _parameter(
        self,
        name: str,
        mesh: Mesh,
        transport: Transport,
        awaited: Mapping[Storage, set[Any]],
        stack: ExitStack,
    ) -> Tensor:
        plan, storage = self._store.plans[name], self._store.storage_of[name]
        layout = interned(lifted(parameter_meshes.seen_from(plan.stored, mesh, name), transport))
        if self._transport.rank in mesh and storage.bucket.stage < 3:
            local = storage.weight(name)
        else:
            local = storage.master.new_empty(0, dtype=storage.bucket.types.compute)
        piece = Piece(local, layout)
        if self._transport.rank in mesh and storage.bucket.stage == 3:
            shards: Shards = GatheredShards(
                partial(self._fetch, name), piece, plan.shape, transport
            )
        else:
            shards = Shards(piece, plan.shape, transport, stored=True)
        shards.lineage = lineage.named(name)
        if self._store.sharding.stage == 3:
            shards.block = lineage.named(f"block {storage.bucket.label}")
        self.writes.watch(name, shards)
        own = self._parameters[name]
        parameter = as_parameter(shards, own.requires_grad)
        stack.callback(self._pass_on_flag, name, parameter, parameter.requires_grad)
        if parameter.requires_grad:
            take = partial(self._take_gradient, name, mesh, transport, awaited)
            # Left on, the hook would keep this step alive: Python's collector cannot see it.
            stack.enter_context(parameter.register_post_accumulate_grad_hook(take))
        stand_for(parameter, own)
        return parameter

    def _pass_on_flag(self, name: str, parameter: Tensor, required_grad: bool) -> None:
        """A step that freezes a parameter, or unfreezes it, does so for the later ones too."""
        with _torch.without_function_modes():
            if parameter.requires_grad != required_grad:
                self._parameters[name].requires_grad_(parameter.requires_grad)
            if not required_grad and parameter.grad is not None:
                self.unfrozen.add(name)

    def _fetch(self, name: str) -> Tensor:
        """The block that comes next is the neighbour in the direction of the pass."""
        storage = self._store.storage_of[name]
        if self._block_in_use != (label := storage.bucket.label):
            labels, self._block_in_use = list(self._blocks), label
            ahead = labels.index(label) + (-1 if _torch.in_backward() else 1)
            ahead = min(abs(ahead), 2 * (len(labels) - 1) - ahead)  # the pass turns at either end
            self._schedule.use(self._blocks[label], self._blocks[labels[ahead]])
        return storage.weight(name)

    def _act(self, action: BucketAction, number: int) -> None:
        phase = "weights" if action == "gather" else "gradients"
        with self._log.labelled(phase, self._store.buckets[number].label):
            self._store.act(action, number)

    def _take_gradient(
        self,
        name: str,
        mesh: Mesh,
        transport: Transport,
        awaited: Mapping[Storage, set[Any]],
        parameter: Tensor,
    ) -> None:
        """A zero-bubble schedule puts off the product that gives a linear layer's gradient."""
        with _torch.without_function_modes(), torch.no_grad():
            gradient, parameter.grad = parameter.grad, None
            if gradient is None or name not in self._trained:
                return
            self.used.add(name)
            layout = parameter_meshes.seen_from(self._store.plans[name].gradient, mesh, name)
            add = partial(self._add, name, layout, awaited)
            wanted, shards = lifted(layout, transport, SUMMED), getattr(gradient, "_shards", None)
            if not (isinstance(shards, UnreadProduct) and shards.layout == wanted):
                with self._log.labelled("gradients", name):
                    term = local_in(gradient, wanted, transport)
                add(term)
            elif isinstance(transport, MicroTransport):
                transport.put_off_weight_gradient(partial(add, shards))
            else:
                add(shards)

    def _add(
        self,
        name: str,
        layout: Layout,
        awaited: Mapping[Storage, set[Any]],
        term: Tensor | UnreadProduct,
    ) -> None:
        """A bucket's exchange begins with its last gradient, while the backward pass goes on."""
        storage, mesh = self._store.storage_of[name], layout.mesh
        is_late = self._finished[storage] == self._micro_batches
        with _torch.without_sole_dispatch_mode(), _torch.without_autocast():
            if isinstance(term, UnreadProduct) and term.product and not is_late:
                storage.accumulate_product(name, *term.product)
            else:
                local = term if isinstance(term, Tensor) else term.piece.local
                if is_late:
                    # A nested backward pass, as a reentrant checkpoint makes, or a use outside
                    # the module.
                    return self._late.append((name, local, layout))
                if self._transport.rank in mesh:
                    storage.accumulate(name, local)
        self._schedule.add_gradient(self._numbers[storage])
        if (name, mesh) in awaited[storage]:
            awaited[storage].remove((name, mesh))
            if not awaited[storage]:
                self._finished[storage] += 1
                self._gradients_ready(storage)

    def _gradients_ready(self, storage: Storage) -> None:
        """All ranks meet here, though a bucket has its ZeRO stage only on those that hold it."""
        is_last = self._finished[storage] == self._micro_batches
        if self._schedule.is_due(self._store.sharding.stage, is_last):
            name = lineage.named(next(iter(storage.bucket.members)))
            if lockstep.of(self._transport).meet(name, kind="gradients"):
                self._schedule.gradients_ready(self._numbers[storage], is_last)

    def finish_gradients(self) -> None:
        """Begin every exchange that is left."""
        self._schedule.finish()
        for name, term, layout in sorted(self._late, key=lambda late: late[0]):
            plan = self._store.plans[name]
            total = redistribute(term, plan.shape, layout, plan.stored, self._transport)
            if len(own := self._store.own_stretch(name, total)):
                self._store.add_summed(name, own)

    def release(self) -> None:
        self._block_in_use = None
        self._schedule.release()


def _with_parameter(
    module: nn.Module,
    key: str,
    parameter: Any,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    own, module._parameters[key] = module._parameters[key], parameter
    try:
        return forward(*args, **kwargs)
    finally:
        module._parameters[key] = own
