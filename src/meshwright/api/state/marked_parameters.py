"""A marked parameter that belongs to a run. It is a stored tensor that still has its placements."""

from functools import partial

from torch import Tensor

from meshwright.dynamic.gathered_weights import Fetched
from meshwright.dynamic.shards import Piece, Shards
from meshwright.dynamic.tensors import MeshTensor
from meshwright.runtime.stored_tensors import StoredTensor, memory_of
from meshwright.runtime.whole_tensors import Memory


class StoredMeshTensor(StoredTensor, MeshTensor):
    @classmethod
    def _class_of_aliases(cls) -> type[StoredTensor]:
        return cls

    @property
    def _shards(self) -> Shards:  # type: ignore[override]
        """For `placements`, `to_local`, `reshard` and the like."""
        memory = memory_of(self)
        plan = memory.access.store.plans[memory.name]
        blank = Piece(memory.share.new_empty(0), plan.stored)
        return Fetched(partial(_local, memory), blank, plan.shape, memory.access.transport)


def _local(memory: Memory) -> Tensor:
    access = memory.access
    if not access.store.sharding.stage:
        return access.lend(memory.name) if memory.is_weight else memory.share
    access.agree(f"read {memory.label}")
    local = access.store.local(memory.name, memory.share).clone()
    access.note_copy(memory.label, local)
    return local
