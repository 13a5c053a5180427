import math
import random
import socket
from contextlib import closing

import pytest
import torch

from meshwright.layout import cuts, pieces
from meshwright.layout.mesh import Mesh
from meshwright.layout.neighbours import Neighbours, find_links
from meshwright.layout.placement import REPLICATED, Layout, Pending, Split
from meshwright.layout.process_transport import join_job
from meshwright.layout.routes import move, relayout, route
from meshwright.static.simulator import simulate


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
        value = torch.arange(1.0, math.prod(shape) + 1).reshape(shape)
        first = random_mesh(rng, transport.world_size)
        second = rng.choice([first, random_mesh(rng, transport.world_size)])
        source, target = random_layout(rng, first, shape), random_layout(rng, second, shape)
        local = piece_of(value, source, transport.rank)
        before = local.clone()
        moved = relayout(local, shape, source, target, transport)
        found = relayout(moved, shape, target, target.reduced(), transport)
        assert torch.equal(found, piece_of(value, target.reduced(), transport.rank)), (
            source,
            target,
        )
        assert torch.equal(local, before)
    return cases


def test_any_layout_reaches_any_other_in_the_simulator():
    assert simulate({"dp": 6}, lambda mesh: check_random_routes(mesh._transport, 600)) == [600] * 6


@pytest.mark.parametrize(
    "hosts, native",
    [("aaaa", False), ("aabb", False), ("abcd", False), ("abcd", True)],
    ids=["shared memory", "two hosts", "sends", "native collectives"],
)
def test_any_layout_reaches_any_other_on_real_processes(workers, hosts, native):
    def script():
        transport = join_job()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(socket, "gethostname", lambda: hosts[transport.rank])
            neighbours = Neighbours(transport.rank, find_links(transport), 600)
            patch.setattr(transport, "neighbours", neighbours)
            patch.setattr(transport, "native", native)
            with closing(neighbours):
                return check_random_routes(transport, 250)

    assert workers(4).run(script) == [250] * 4


@pytest.mark.parametrize("size", range(10))
@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_chunked_layouts_cut_as_torch_chunk_does(size, ranks):
    def chunk(tensor, parts, index):
        return [*tensor.chunk(parts), *[tensor[:0]] * parts][index]

    value, mesh = torch.arange(size), Mesh.of({"dp": ranks, "tp": 2})
    layout = Layout.chunked(mesh, (size,), (0, 0))
    for rank in mesh.ranks:
        outer, inner = mesh.coordinate(rank)
        expected = chunk(chunk(value, ranks, outer), 2, inner)
        assert torch.equal(pieces.take(value, layout.region((size,), rank)), expected)


def test_a_transfer_sends_each_element_once_to_each_rank_that_lacks_it():
    shape = (5, 6)
    source = Layout.chunked(Mesh(("a", "b"), (2, 2), (0, 1, 2, 3)), shape, (REPLICATED, 0))
    target = Layout.chunked(Mesh(("c",), (3,), (3, 4, 5)), shape, (1,))
    (hop,) = route(source, target)
    moves = [move(hop, shape, rank) for rank in range(6)]
    sent = sum(m.collective.elements_sent(rank) for rank, m in enumerate(moves) if m.collective)
    assert sent == 5 * 6 - 2 * 2  # rank 3 already holds 2 rows of its 2 columns
