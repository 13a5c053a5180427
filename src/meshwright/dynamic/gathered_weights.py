"""A distributed tensor whose local part is all-gathered just before its use, as under ZeRO-3."""

from collections.abc import Callable

from torch import Tensor

from meshwright.comm.transport import Transport
from meshwright.dynamic.shards import Piece, Shards
from meshwright.layout.placement import Layout, Shape


class GatheredShards(Shards):
    """It asks for its local tensor at each read, and so do its views. Autograd may save them.

    `blank` is an empty piece with the tensor's type, device and layout.
    """

    def __init__(
        self, fetch: Callable[[], Tensor], blank: Piece, shape: Shape, transport: Transport
    ) -> None:
        super().__init__(blank, shape, transport, stored=True)
        self._fetch = fetch

    @property
    def piece(self) -> Piece:
        return Piece(self._fetch(), self._piece.layout)

    @property
    def layout(self) -> Layout:
        return self._piece.layout

    def read(self, layout: Layout) -> Tensor:
        return self._fetch() if layout == self.layout else self.moved(self.piece, layout)
