"""A tensor's layout as a picture of its mesh."""

import itertools

from torch import Tensor

from meshwright.dynamic.tensors import layout_of
from meshwright.layout import cuts
from meshwright.layout.cuts import Runs
from meshwright.layout.placement import Layout, Pending, Shape, describe

_RUNS_SHOWN = 3


def draw_layout(tensor: Tensor) -> str:
    """A grid with a cell for each rank, which shows the part of the tensor that it holds.

    The last mesh axis runs across, and the others down. This does not communicate.
    """
    layout, shape = layout_of(tensor), tuple(tensor.shape)
    mesh = layout.mesh
    placements = ", ".join(
        f"{name}: {describe(placement, shape, ranks)}"
        for (name, ranks), placement in zip(mesh.sizes.items(), layout.placements)
    )
    columns = range(mesh.shape[-1])
    rows = [["", *(f"{mesh.names[-1]}={index}" for index in columns)]]
    for outer in itertools.product(*map(range, mesh.shape[:-1])):
        label = " ".join(f"{name}={index}" for name, index in zip(mesh.names, outer))
        rows.append([label, *(_cell(layout, shape, mesh.rank_at((*outer, i))) for i in columns)])

    margin, *widths = (max(map(len, column)) for column in zip(*rows))
    rule = " " * margin + " +" + "+".join("-" * (width + 2) for width in widths) + "+"
    lines = [f"{list(shape)} {str(tensor.dtype).removeprefix('torch.')} ({placements})"]
    for number, (label, *cells) in enumerate(rows):
        bar = "|" if number else " "
        body = "".join(f" {cell:<{width}} {bar}" for cell, width in zip(cells, widths))
        lines += [f"{label:<{margin}} {bar}{body}".rstrip(), rule]
    return "\n".join(lines)


def _cell(layout: Layout, shape: Shape, rank: int) -> str:
    region = layout.region(shape, rank)
    if not all(region):
        return f"rank {rank}: nothing"
    term = "a term of " if layout.axes(Pending) else ""
    return f"rank {rank}: {term}[{', '.join(map(_indices, region, shape))}]"


def _indices(runs: Runs, size: int) -> str:
    if cuts.count(runs) == size:
        return ":"
    shown = [f"{start}:{stop}" for start, stop in runs[:_RUNS_SHOWN]]
    return " ".join(shown + ["..."] * (len(runs) > _RUNS_SHOWN))
