"""The memory of one bucket: its weights, their master copy and their gradients.

    ZeRO stage   weights in use        master weights   gradients
    0            kept                  all              all
    1            kept                  a shard          all, and a shard's are summed
    2            kept                  a shard          a shard; all only while being summed
    3            only while in use     a shard          a shard; all only while being summed

Where the weights are kept in the master's type, the master may be a view of them. While no
parameter has more than one 16-bit term, the terms stay in 16 bits if the transport can sum
them in fp32.
"""

from typing import Any

import torch
from torch import Tensor

from meshwright.backends.matmul import add_into, product_into
from meshwright.comm.transport import Transport, Wait
from meshwright.ir.call import Call
from meshwright.ir.experts import grouped_outer_into
from meshwright.ir.kernels import add_rows
from meshwright.runtime.buckets import Bucket


class Storage:
    def __init__(self, bucket: Bucket, transport: Transport) -> None:
        self.bucket, self._transport = bucket, transport
        master, compute, _ = bucket.types
        self._weights = None if bucket.stage == 3 else self._zeros(bucket.size, compute)
        if self._weights is not None and not bucket.has_own_master(transport.device.type):
            self.master = self._weights[bucket.owned]
        else:
            self.master = self._zeros(bucket.shard_size, master)
        self._views: dict[str, Tensor] = {}
        self._arrival: Wait | None = None
        self._sums: Tensor | None = None
        self._shard_sums: Tensor | None = None
        self._summing: Wait | None = None
        self._written: set[str] = set()
        self._scattered = False
        first_sum = bucket.first_sum()
        self._narrow = compute if first_sum and transport.widens(first_sum) else master

    @property
    def keeps_a_copy(self) -> bool:
        """Whether there are weights in use between steps, beyond the master weights."""
        master, compute, _ = self.bucket.types
        return self.bucket.stage < 3 and (self.bucket.stage > 0 or master != compute)

    def _zeros(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(size, dtype=dtype, device=self._transport.device)

    def slot(self, flat: Tensor, name: str) -> Tensor:
        """A parameter in a buffer of the bucket's full size."""
        member = self.bucket.members[name]
        return flat[member.offset : member.stop].view(member.shape)

    def owned(self, shard: Tensor, name: str) -> Tensor:
        """A parameter in a buffer of a shard's size. Under ZeRO it is flat, and may be empty."""
        if not self.bucket.stage:
            return self.slot(shard, name)
        start, stop = self.bucket.owned_range(name)
        first = max(self.bucket.members[name].offset + start - self.bucket.owned.start, 0)
        return shard[first : first + stop - start]

    def weight(self, name: str) -> Tensor:
        self.finish_gather()
        if name not in self._views:
            assert self._weights is not None, f"{name} is read before it is gathered"
            self._views[name] = self.slot(self._weights, name)
        return self._views[name]

    def gather(self) -> None:
        """Begin to bring the weights in use up to date with the master weights of all shards."""
        self.finish_gather()
        bucket = self.bucket
        if self._weights is None:
            self._weights = self.master.new_empty(bucket.size, dtype=bucket.types.compute)
        own = self._weights[bucket.owned]
        if own.data_ptr() != self.master.data_ptr():
            own.copy_(self.master)
        if bucket.stage:
            shards = self._weights.view(len(bucket.sharers), bucket.shard_size)
            self._arrival = self._transport.start(bucket.gather(), [own], own.dtype, into=shards)

    def finish_gather(self) -> None:
        if self._arrival is not None:
            self._arrival()
            self._arrival = None

    def release(self) -> None:
        if self.bucket.stage == 3:
            self.finish_gather()
            self._weights, self._views = None, {}

    def begin_step(self) -> None:
        """The last step's gradients make room for this one's activations."""
        self.finish_sums()
        self._sums = self._shard_sums = None
        self._written.clear()
        self._scattered = False

    def gradient_buffers(self) -> dict[str, Any]:
        """What a step's passes have left, once all their sums are finished."""
        names = ("_sums", "_shard_sums", "_scattered")
        return {name: vars(self)[name] for name in names} | {"_written": {*self._written}}

    def take_gradient_buffers(self, buffers: dict[str, Any]) -> None:
        """After a replay of those passes has filled the same memory."""
        vars(self).update(buffers, _written={*buffers["_written"]})

    def _buffer(self, wide: bool) -> Tensor:
        if self._sums is None:
            dtype = self.bucket.sum_type if wide else self._narrow
            self._sums = self.master.new_empty(self.bucket.size, dtype=dtype)
            for gap in self.bucket.gaps:
                self._sums[gap] = 0
        elif wide:
            self._sums = self._sums.to(self.bucket.sum_type)
        return self._sums

    def widen(self) -> None:
        """Further terms will follow, so every rank keeps the sums in the master's type."""
        self._buffer(wide=True)

    def _place_for(self, name: str, dtype: torch.dtype) -> tuple[Tensor, bool]:
        """Where a term goes, and whether that holds an earlier one."""
        is_written = name in self._written
        self._written.add(name)
        return self.slot(self._buffer(is_written or dtype != self._narrow), name), is_written

    def accumulate(self, name: str, term: Tensor) -> None:
        total, add = self._place_for(name, term.dtype)
        (add_into if add else Tensor.copy_)(total, term)

    def accumulate_product(self, name: str, kernel: str, left: Tensor, right: Tensor) -> None:
        total, add = self._place_for(name, left.dtype)
        product_into(kernel, total, left, right, add)

    def accumulate_groups(self, name: str, kernel: str, operands: list[Tensor]) -> None:
        total, add = self._place_for(name, operands[0].dtype)
        grouped_outer_into(kernel, total, operands, add)

    def accumulate_rows(self, name: str, lookup: Call, gradient: Tensor, ids: Tensor) -> None:
        total, add = self._place_for(name, gradient.dtype)
        if total.dtype != self.master.dtype:
            total.copy_(lookup.evaluate([gradient, ids], total.device)[0])
        else:
            add_rows(total if add else total.zero_(), gradient, ids, *lookup.args[2:])

    def _complete_buffer(self, wide: bool = False) -> Tensor:
        """A parameter that this rank did not use adds zeros."""
        buffer = self._buffer(wide)
        for name in self.bucket.members.keys() - self._written:
            self.slot(buffer, name).zero_()
        self._written.update(self.bucket.members)
        return buffer

    def scatter(self) -> None:
        """Begin to add what has been accumulated to the shards of their owners."""
        self.finish_sums()
        bucket, buffer = self.bucket, self._complete_buffer()
        shards = buffer.view(len(bucket.sharers), bucket.shard_size)
        wait = self._transport.start(bucket.scatter(), shards, bucket.sum_type)
        if bucket.stage == 1 and buffer.dtype == bucket.sum_type:
            self._shard_sums = buffer[bucket.owned]
        else:
            self._sums, self._written = None, set()
        add, self._scattered = self._scattered, True

        def finish() -> list[Tensor]:
            (total,) = wait()
            if self._shard_sums is None:
                self._shard_sums = total
            else:
                (self._shard_sums.add_ if add else self._shard_sums.copy_)(total)
            return []

        self._summing = finish

    def reduce(self) -> None:
        """Begin to add up the copies of this rank's shard of the gradients."""
        self.finish_sums()
        terms = sums = self._summed() if self.bucket.stage else self._complete_buffer()
        if terms.dtype != self.bucket.sum_type:
            sums = self._sums = torch.empty_like(terms, dtype=self.bucket.sum_type)
        reduction = self.bucket.reduce()
        self._summing = self._transport.start(reduction, [terms], sums.dtype, into=[sums])

    def finish_sums(self) -> None:
        if self._summing is not None:
            self._summing()
            self._summing = None

    def gradients(self) -> Tensor:
        """This rank's shard of the gradients, once every exchange that was begun has ended."""
        return self._summed()

    def _summed(self) -> Tensor:
        self.finish_sums()
        if not self.bucket.stage:
            return self._complete_buffer(wide=True)
        assert self._scattered and self._shard_sums is not None, "gradients were not scattered"
        return self._shard_sums
