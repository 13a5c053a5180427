import socket
from contextlib import closing

import pytest
import torch
from support.routes import check_random_buckets, check_random_routes

from meshwright.backends.cpu.shared_memory import SharedMemory, find_links
from meshwright.comm.redistribute import move
from meshwright.job.process_transport import join_job
from meshwright.job.simulator import simulate
from meshwright.layout import pieces
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import REPLICATED, Layout
from meshwright.layout.routes import route


def test_any_layout_reaches_any_other_in_the_simulator():
    assert simulate({"dp": 6}, lambda mesh: check_random_routes(mesh.transport, 600)) == [600] * 6


def test_tensors_that_move_together_arrive_as_they_would_alone():
    assert simulate({"dp": 6}, lambda mesh: check_random_buckets(mesh.transport, 40)) == [40] * 6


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
            neighbours = SharedMemory(transport.rank, find_links(transport), 600)
            patch.setattr(transport, "shared_memory", neighbours)
            patch.setattr(transport, "native", native)
            with closing(neighbours):
                return check_random_routes(transport, 250), check_random_buckets(transport, 20)

    assert workers(4).run(script) == [(250, 20)] * 4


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
