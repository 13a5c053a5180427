"""Each data-parallel rank reads only its own rows of a global batch. This module finds them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import REPLICATED, Layout, Split


@dataclass(frozen=True)
class LocalRows:
    """The rows of one rank. With no mesh, they are all rows.

    Both modes cut a batch's rows along the data axes as `torch.chunk` does, and cut micro-batches
    out of each rank's rows. So a batch that is read in that layout needs no exchange.
    """

    mesh: Mesh | None = None
    rank: int = 0

    def of(self, count: int, read: Callable[[slice], Mapping[str, Any]]) -> Mapping[str, Any]:
        """A batch of `count` rows, of which `read` gives any range that is not empty."""
        from meshwright.api.batch import Part
        from meshwright.planner.axis import DATA_AXES

        mesh = self.mesh
        if mesh is None or count == 1:  # A single row is not divided.
            return read(slice(0, count))
        wanted = tuple(0 if name in DATA_AXES else REPLICATED for name in mesh.names)
        layout = Layout.chunked(mesh, (count,), wanted)
        if not layout.axes(Split):
            return read(slice(0, count))
        ((start, stop),) = layout.region((count,), self.rank)[0] or ((0, 0),)
        # A rank that is left with no row learns the shapes from the first.
        return {
            name: Part(rows[: stop - start], (count, *rows.shape[1:]), layout)
            for name, rows in read(slice(start, max(stop, 1))).items()
        }


ALL_ROWS = LocalRows()
