import os
import socket
import sys

import pytest
import torch
import torch.distributed as dist

from meshwright.backends.cpu.ring_buffer import RING_BYTES, Link
from meshwright.backends.cpu.shared_memory import SharedMemory, find_links
from meshwright.comm.transport import Collective
from meshwright.job.process_transport import join_job
from meshwright.layout.pieces import FOLDS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems use gloo")
BOTH = (0, 1)
LONG = RING_BYTES + 12345
"""Elements: more than a ring holds, in any type."""


def term(rank, size, dtype=torch.float32):
    return (8 * torch.randn(size, generator=torch.Generator().manual_seed(rank))).to(dtype)


@pytest.fixture
def pair(request):
    """Ranks 0 and 1 in this process. Each moves its data in its own thread."""
    links = [{}, {}]
    for reduces in (False, True):
        with open(os.memfd_create("test"), "wb") as memory:
            memory.truncate(2 * RING_BYTES)
            for rank, end in enumerate(socket.socketpair()):
                links[rank][1 - rank, reduces] = Link(rank, 1 - rank, end, memory.fileno())
    ranks = [SharedMemory(rank, links[rank], getattr(request, "param", 60)) for rank in BOTH]
    yield ranks
    for rank in ranks:
        rank.close()


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    "dtype, reduction, size",
    [
        (torch.float32, "sum", LONG),
        (torch.bfloat16, "sum", LONG),
        (torch.float64, "max", 7),
        (torch.int64, "min", LONG // 4),
        (torch.float16, "sum", 0),
    ],
)
def test_both_ranks_get_the_same_total(pair, dtype, reduction, size, in_place):
    collective = Collective.all_reduce(BOTH, (size,), reduction)
    terms = [term(rank, size, dtype) for rank in BOTH]
    expected = FOLDS[reduction](*terms)
    waits = [
        rank.reduce(collective, [own], own if in_place else torch.empty_like(own))
        for rank, own in zip(pair, terms)
    ]
    for wait in waits:
        assert torch.equal(wait()[0], expected)


def test_narrow_terms_are_summed_in_the_type_of_the_total(pair):
    collective = Collective.all_reduce(BOTH, (LONG,))
    terms = [term(rank, LONG, torch.bfloat16) for rank in BOTH]
    waits = [rank.reduce(collective, [own], torch.empty(LONG)) for rank, own in zip(pair, terms)]
    for wait in waits:
        assert torch.equal(wait()[0], terms[0].float() + terms[1].float())


def test_tensors_arrive_in_order_and_an_all_reduce_may_overtake_them(pair):
    first, second = pair
    sent = [term(seed, size) for seed, size in enumerate([LONG, 3, 3, LONG])]
    arrived, total = list(map(torch.empty_like, sent)), Collective.all_reduce(BOTH, ())
    waits = [first.exchange({1: tensor}, {}) for tensor in sent]
    sums = [rank.reduce(total, [torch.tensor(2.0)], torch.empty(())) for rank in (first, second)]
    assert [wait()[0].item() for wait in sums] == [4, 4]
    waits += [second.exchange({}, {0: tensor}) for tensor in arrived]
    for wait in reversed(waits):
        wait()
    assert all(map(torch.equal, sent, arrived))


def test_a_tensor_of_another_size_is_an_error(pair):
    first, second = pair
    first.exchange({1: torch.ones(4)}, {})()
    with pytest.raises(RuntimeError, match="rank 0 sent 16 bytes where 20 were expected"):
        second.exchange({}, {0: torch.empty(5)})()


def test_a_tensor_with_gaps_is_not_written_to(pair):
    with pytest.raises(AssertionError):
        pair[0].exchange({}, {1: torch.empty(8)[::2]})


def test_what_a_rank_sent_before_it_ended_arrives_and_then_its_end_is_an_error(pair):
    (first, second), arrived = pair, torch.empty(4)
    first.exchange({1: torch.ones(4)}, {})()
    first.close()
    second.exchange({}, {0: arrived})()
    assert arrived.tolist() == [1] * 4
    with pytest.raises(RuntimeError, match="rank 0 is closed"):
        second.exchange({}, {0: arrived})()


@pytest.mark.parametrize("pair", [0.1], indirect=True)
def test_a_silent_rank_is_named_after_the_time_out(pair):
    with pytest.raises(RuntimeError, match=r"rank 1 has not answered for 0\.1 s"):
        pair[0].exchange({}, {1: torch.empty(1)})()


def test_a_rank_that_is_blocked_elsewhere_still_delivers(workers):
    def script():
        transport = join_job()
        collective = Collective.all_reduce(BOTH, (LONG,))
        wait = transport.start(collective, [term(transport.rank, LONG)], torch.float32)
        if transport.rank:
            wait()
        dist.barrier()
        is_right = torch.equal(wait()[0], term(0, LONG) + term(1, LONG))
        return is_right, 1 - transport.rank in transport.shared_memory

    assert workers(2).run(script) == [(True, True)] * 2


def test_a_rank_that_may_not_share_memory_is_left_to_gloo(workers):
    def refuse(name):
        raise PermissionError(name)

    def script():
        transport = join_job()
        with pytest.MonkeyPatch.context() as patch:
            if transport.rank == 3:
                patch.setattr(os, "memfd_create", refuse)
            links = find_links(transport)
        for link in links.values():
            link.connection.close()
        return sorted({peer for peer, _ in links})

    assert workers(4).run(script) == [[1, 2], [0, 2], [0, 1], []]
