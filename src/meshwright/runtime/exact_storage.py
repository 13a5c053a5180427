"""A bucket whose gradients are summed in fixed point, over micro-batches and ranks alike."""

import torch
from torch import Tensor

from meshwright.backends.matmul import product_into
from meshwright.backends.registry import backend_of
from meshwright.comm.transport import Transport
from meshwright.ir.call import Call
from meshwright.ir.experts import grouped_outer_into
from meshwright.ir.kernels import row_terms
from meshwright.runtime.buckets import Bucket
from meshwright.runtime.exact_sums import FixedPoint
from meshwright.runtime.storage import Storage


class ExactStorage(Storage):
    """Each term is computed by itself, since a kernel that also adds it would round the sum."""

    def __init__(self, bucket: Bucket, transport: Transport, scale: FixedPoint) -> None:
        super().__init__(bucket, transport)
        self._scale, self._narrow = scale, bucket.sum_type
        self._floats: Tensor | None = None

    def begin_step(self) -> None:
        super().begin_step()
        self._floats = None

    def accumulate(self, name: str, term: Tensor) -> None:
        total, adds = self._place_for(name, self._narrow)
        self._scale.add(total, term, adds)

    def _blank(self, name: str) -> Tensor:
        dtype = torch.promote_types(self.master.dtype, torch.float32)
        return self.master.new_empty(self.bucket.members[name].shape, dtype=dtype)

    def accumulate_product(self, name: str, kernel: str, left: Tensor, right: Tensor) -> None:
        product_into(kernel, term := self._blank(name), left, right, add=False)
        self.accumulate(name, term)

    def accumulate_groups(self, name: str, kernel: str, operands: list[Tensor]) -> None:
        grouped_outer_into(kernel, term := self._blank(name), operands, add=False)
        self.accumulate(name, term)

    def accumulate_rows(self, name: str, lookup: Call, gradient: Tensor, ids: Tensor) -> None:
        total, adds = self._place_for(name, self._narrow)
        terms, positions = row_terms(gradient, ids, *lookup.args[2:])
        terms, total = terms.reshape(-1, total.shape[1]), total if adds else total.zero_()
        if terms.numel():
            self._scale.note(terms.abs().sum(0).amax())
            add_rows = backend_of(total.device.type).add_rows
            add_rows(total, positions.reshape(-1), self._scale.of(terms))

    def gradients(self) -> Tensor:
        if self._floats is None:
            self._floats = self._scale.as_floats(self._summed(), self.master.dtype)
            self._sums = self._shard_sums = None
        return self._floats
