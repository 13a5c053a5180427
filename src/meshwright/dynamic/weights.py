"""A store's weights as distributed tensors for one step, and their gradients on the way back."""

from collections.abc import Collection
from functools import partial

import torch
from torch import Tensor, nn

from meshwright.dynamic.fetched import Fetched
from meshwright.dynamic.shards import Piece
from meshwright.dynamic.tensors import MeshTensor, local_in, wrap
from meshwright.dynamic.traffic import Log
from meshwright.state.storage import Storage
from meshwright.state.store import Store

_BLOCKS_KEPT = 2
"""Under ZeRO stage 3, how many blocks' weights are in memory at a time."""


class Weights:
    """Every rank runs the same code on global tensors, so all use the same parameters.

    Attributes:
        parameters: What the model computes with.
        used: The parameters that have had a gradient.
    """

    def __init__(self, store: Store, trained: Collection[str], log: Log) -> None:
        self._store, self._transport, self._log = store, store.transport, log
        self._trained = trained
        self._present: dict[str, list[Storage]] = {}
        self._sent: set[Storage] = set()
        self._late: list[tuple[str, Tensor]] = []
        self.used: set[str] = set()
        self.parameters = {name: self._parameter(name) for name in store.plans}

    def _parameter(self, name: str) -> Tensor:
        plan, storage, transport = (
            self._store.plans[name],
            self._store.storage_of[name],
            self._transport,
        )
        if storage.bucket.stage == 3:
            blank = Piece(
                storage.master.new_empty(0, dtype=storage.bucket.types.compute), plan.stored
            )
            tensor = MeshTensor(Fetched(partial(self._fetch, name), blank, plan.shape, transport))
        else:
            tensor = wrap(storage.weight(name), plan.shape, plan.stored, transport)
        parameter = nn.Parameter(tensor, name in self._trained)
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(partial(self._take_gradient, name))
        return parameter

    def _fetch(self, name: str) -> Tensor:
        storage = self._store.storage_of[name]
        label = storage.bucket.label
        block = self._present[label] = self._present.pop(label, [])
        if len(self._present) > _BLOCKS_KEPT:
            for oldest in self._present.pop(next(iter(self._present))):
                oldest.release()
        if storage not in block:
            block.append(storage)
            with self._log.labelled("weights", label):
                storage.gather()
        return storage.weight(name)

    @torch.no_grad()
    def _take_gradient(self, name: str, parameter: Tensor) -> None:
        """A bucket's exchange begins with its last gradient, while the backward pass goes on."""
        plan, storage = self._store.plans[name], self._store.storage_of[name]
        gradient, parameter.grad = parameter.grad, None
        if gradient is None:
            return
        if storage in self._sent:  # a nested backward pass, as a reentrant checkpoint makes
            self._late.append((name, gradient))
            return
        with self._log.labelled("gradients", name):
            term = local_in(gradient, plan.gradient, self._transport)
        if self._transport.rank in storage.bucket.mesh:
            storage.accumulate(name, term)
        self.used.add(name)
        if all(member in self.used for member in storage.bucket.members if member in self._trained):
            self._send(storage)

    def _send(self, storage: Storage) -> None:
        self._sent.add(storage)
        with self._log.labelled("gradients", storage.bucket.label):
            if storage.bucket.stage:
                self._store.scatter(storage)
            elif len(storage.bucket.copies) > 1:
                storage.reduce()

    def finish_gradients(self) -> None:
        """Begin every exchange that is left."""
        for storage in self._store.storages_of(self.used):
            if storage not in self._sent:
                self._send(storage)
        for storage in self._store.storages_of(self.used):
            if storage.bucket.stage and len(storage.bucket.copies) > 1:
                with self._log.labelled("gradients", storage.bucket.label):
                    storage.reduce()
        for name, gradient in self._late:
            total = local_in(gradient, self._store.plans[name].stored, self._transport)
            start, stop = self._store.storage_of[name].owned_range(name)
            if start < stop:
                self._store.gradient(name).view(-1).add_(total.reshape(-1)[start:stop])

    def release(self) -> None:
        for block in self._present.values():
            for storage in block:
                storage.release()
        self._present.clear()
        self.parameters.clear()  # their hooks refer to this object
