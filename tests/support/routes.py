"""Random layouts, and moving a tensor between them on a transport."""

import math
import random

import torch

from meshwright.comm.coalesced import Item, start_together
from meshwright.comm.redistribute import redistribute
from meshwright.layout import cuts, pieces
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import REPLICATED, Layout, Pending, Split


def random_mesh(rng, world):
    shapes = [(1,), (2,), (3,), (4,), (2, 2), (1, 2), (3, 2), (2, 3), (2, 2, 1)]
    shape = rng.choice([shape for shape in shapes if math.prod(shape) <= world])
    return Mesh(
        tuple("abc"[: len(shape)]), shape, tuple(rng.sample(range(world), math.prod(shape)))
    )


def random_cut(rng, size, ranks):
    left, cut = rng.choice([n for n in range(1, size + 1) if size % n == 0]), []
    while left:
        length = rng.choice([left, rng.randint(1, left)])
        cut.append((length, rng.randint(-(-length // ranks), length)))
        left -= length
    return cuts.shortest(tuple(cut))


def random_layout(rng, mesh, shape):
    pending = Pending(rng.choice(["sum", "sum", "max", "min"]))
    placements = []
    for ranks in mesh.shape:
        options = [REPLICATED, pending]
        for dim, size in enumerate(shape):
            options.append(Split(dim, cuts.chunked(size, ranks)))
            if size:
                options.append(Split(dim, random_cut(rng, size, ranks)))
        placements.append(rng.choice(options))
    return Layout(mesh, tuple(placements))


def piece_of(value, layout, rank):
    """The rank's piece, with terms that differ from rank to rank along each pending axis."""
    if rank not in layout.mesh:
        return value.new_empty(0)
    piece = pieces.take(value, layout.region(tuple(value.shape), rank))
    for axis in layout.axes(Pending):
        index, ranks = layout.mesh.coordinate(rank)[axis], layout.mesh.shape[axis]
        if layout.placements[axis].reduction == "sum":
            piece = piece * (1 - (ranks - 1) * 2 if index == 0 else 2)
        else:
            piece = piece + (-index if layout.placements[axis].reduction == "max" else index)
    return piece


def check_random_routes(transport, cases):
    rng = random.Random(0)
    for _ in range(cases):
        shape = tuple(rng.choice([0, 1, 2, 3, 4, 5, 6, 8, 12]) for _ in range(rng.randint(0, 3)))
        value = torch.arange(1.0, math.prod(shape) + 1, device=transport.device).reshape(shape)
        first = random_mesh(rng, transport.world_size)
        second = rng.choice([first, random_mesh(rng, transport.world_size)])
        source, target = random_layout(rng, first, shape), random_layout(rng, second, shape)
        local = piece_of(value, source, transport.rank)
        before = local.clone()
        moved = redistribute(local, shape, source, target, transport)
        found = redistribute(moved, shape, target, target.reduced(), transport)
        assert torch.equal(found, piece_of(value, target.reduced(), transport.rank)), (
            source,
            target,
        )
        assert torch.equal(local, before)
    return cases


def check_random_buckets(transport, cases):
    """Tensors that move together, of which some end in a tensor that is given."""
    rng = random.Random(0)
    for _ in range(cases):
        mesh, items, expected = random_mesh(rng, transport.world_size), [], []
        for _ in range(8):
            shape = tuple(rng.choice([0, 1, 2, 3, 5, 8]) for _ in range(rng.randint(0, 2)))
            value = torch.arange(1.0, math.prod(shape) + 1, device=transport.device).reshape(shape)
            source, target = (random_layout(rng, mesh, shape) for _ in range(2))
            expected.append(piece_of(value, target := target.reduced(), transport.rank))
            into = rng.choice([None, torch.empty_like(expected[-1])]) if source != target else None
            items.append(Item(piece_of(value, source, transport.rank), shape, source, target, into))
        found = start_together(items, transport)()
        assert all(map(torch.equal, found, expected))
        assert all(item.into is None or item.into is each for item, each in zip(items, found))
    return cases
