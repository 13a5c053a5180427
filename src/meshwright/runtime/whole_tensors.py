"""Reading and writing a run's sharded tensors as whole ones, and checking that all ranks do so."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from meshwright._torch import write_count
from meshwright.comm.transport import digest
from meshwright.errors import ONE_ORDER, InputError
from meshwright.runtime.clipping import norm_over_ranks
from meshwright.runtime.store import Store

_ON_EVERY_RANK = (
    "A run's parameters, gradients and optimizer state are sharded, so every rank must compute "
    "with them alike. Do so on all ranks, and then print or write the result on one."
)


class Access:
    """What the user's code has done to the tensors of a store, and whether all ranks do the same.

    Attributes:
        edited: The parameters that have been written to since the weights in use were refreshed.
        edits: How many writes there have been since then, to any of the tensors.
        operands: A hash of the Python numbers in those that each rank made to its own share.
        in_step: Dynamic mode is running the model.
        repeat_last: Takes part in the passes of a call that other ranks have already begun.
    """

    def __init__(self, store: Store) -> None:
        self.store, self.transport = store, store.transport
        self.edited: set[str] = set()
        self.edits = self.operands = 0
        self.in_step = False
        self.repeat_last: Callable[[], None] = lambda: None
        self._given: dict[str, tuple[Tensor, int]] = {}
        self._lent: dict[str, tuple[Tensor, int]] = {}

    def agree(self, action: str) -> None:
        """Raise on every rank unless all are about to do this.

        It takes the form of a call's `Agreement`, which is what it meets if one rank is alone.
        """
        number = digest(action)
        high, low, some_are_ahead = self.transport.start_largest(number, -number, False)()
        if high != -low:
            if some_are_ahead:
                self.repeat_last()
            with self.transport.failing_together():
                raise InputError(
                    f"rank {self.transport.rank} is about to {action}, and another rank is not. "
                    f"{_ON_EVERY_RANK} {ONE_ORDER}"
                )

    def history(self) -> str:
        """The writes, for the ranks to compare."""
        return f"{self.edits} times, by the numbers #{self.operands % (1 << 32):08x}"

    def note_copy(self, label: str, original: Tensor | None) -> None:
        """On one device, `label` would now share its memory with `original`."""
        self._given.pop(label, None)
        if original is not None and not original.is_inference():
            self._given[label] = original, write_count(original)

    def lend(self, name: str) -> Tensor:
        """This rank's share of a parameter, for code that may write to it unseen."""
        if name not in self._lent:
            local = self.store.share(name).data
            self._lent[name] = local, write_count(local)
        return self._lent[name][0]

    def look_for_writes(self) -> None:
        """Those that did not go through a stored tensor."""
        for name, (local, count) in list(self._lent.items()):
            if write_count(local) != count:
                self._lent[name] = local, write_count(local)
                self.edited.add(name)
        given, self._given = self._given, {}
        for label, (original, count) in given.items():
            if write_count(original) != count:
                raise InputError(
                    f"a tensor has been changed in place, of which {label} holds only a copy. "
                    "Make the change through the parameter, or assign the tensor afterwards."
                )


@dataclass(eq=False)
class TensorMemory:
    """The numbers that stored tensors share, when they are views of each other.

    Attributes:
        name: The parameter that they are laid out like.
        label: What a message calls them.
        share: This rank's part, as the store has it of that parameter.
        is_weight: They are the parameter's master weights.
        is_set_aside: They were the run's, until other numbers were assigned in their place.
    """

    access: Access
    name: str
    label: str
    share: Tensor
    is_weight: bool = False
    is_set_aside: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.access.store.plans[self.name].shape

    @property
    def is_local(self) -> bool:
        return self.access.store.is_local(self.name)

    def read(self) -> Tensor:
        """The whole tensor, with a count of writes of its own. It may be the share itself."""
        if self.is_local:
            return self.share.data
        self.access.agree(f"read {self.label}")
        return self.access.store.whole(self.name, self.share).to(self.share.device).data

    def write(self, whole: Tensor) -> None:
        """Rank 0's numbers count, so that replicas stay equal whatever each rank has drawn."""
        self.note_write()
        self.access.agree(f"write to {self.label}")
        whole = whole.to(self.access.transport.device)  # an offloaded state is on the host
        self.access.transport.broadcast(whole)
        if whole.data_ptr() != self.share.data_ptr():
            self.access.store.fill_from_whole(self.name, self.share, whole)

    def note_write(self) -> None:
        if self.access.in_step:
            raise InputError(
                f"the step writes to {self.label} through a tensor that it kept from before the "
                "call. Read the parameter from its module, or write to it between steps."
            )
        self.access.edits += 1
        if self.is_weight:
            self.access.edited.add(self.name)

    def hand_over(self, heir: "TensorMemory | None") -> "TensorMemory":
        """Give the share to a memory that was set aside, or to a new one. This keeps a copy."""
        heir = heir or TensorMemory(self.access, self.name, self.label, self.share)
        heir.share, heir.label, heir.is_weight = self.share, self.label, self.is_weight
        heir.is_set_aside = False
        self.share, self.is_weight, self.is_set_aside = self.share.clone(), False, True
        return heir

    def norm(self, order: float, dtype: torch.dtype | None) -> Tensor:
        """The vector norm of a finite, positive order. Each rank sends one number."""
        self.access.agree(f"take the norm of {self.label}")
        own = torch.linalg.vector_norm(self.share, order, dtype=dtype)
        own = own.to(self.access.transport.device)
        counts = self.access.store.storage_of[self.name].bucket.counts
        counted = own.double() if counts else torch.zeros_like(own, dtype=torch.float64)
        return norm_over_ranks(counted, self.access.transport, order).to(
            self.share.device, own.dtype
        )
