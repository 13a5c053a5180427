import pytest
import torch

from meshwright.errors import DeadlockError
from meshwright.layout.transport import Collective
from meshwright.program.matching import check_no_deadlock, summarise
from meshwright.static.simulator import simulate


def send(peer, shape=(2,)):
    return Collective("transfer", (peer,), (), (shape,), ()), torch.float32


def receive(peer, shape=(2,)):
    return Collective("transfer", (), (peer,), (), (shape,)), torch.float32


def reduce(*group, dtype=torch.float32):
    return Collective.all_reduce(group, (3,)), dtype


def check(events):
    check_no_deadlock([summarise(rank, own) for rank, own in enumerate(events)])


def test_lists_in_one_common_order_pass_and_any_left_over_exchange_does_not():
    events = [
        [send(1), reduce(0, 1, 2), receive(2)],
        [receive(0), send(2), reduce(0, 1, 2)],
        [receive(1), reduce(0, 1, 2), send(0)],
    ]
    check(events)
    with pytest.raises(DeadlockError, match="rank 0 waits in exchange 2"):
        check([*events[:2], events[2][:-1]])


@pytest.mark.parametrize(
    "events",
    [
        [[send(1), receive(1)], [send(0), receive(0)]],
        [[send(1)], [receive(0, (3,))]],
        [[reduce(0, 1)], [reduce(0, 1, dtype=torch.int64)]],
        [[reduce(0, 1), reduce(0, 2)], [reduce(1, 2), reduce(0, 1)], [reduce(0, 2), reduce(1, 2)]],
    ],
    ids=["both send first", "shapes differ", "types differ", "groups in a circle"],
)
def test_lists_that_could_hang_are_refused(events):
    with pytest.raises(DeadlockError):
        check(events)


def test_the_simulator_raises_where_a_job_would_hang():
    def script(mesh):
        if mesh.rank == 0:
            mesh._transport.start(*receive(1)[:1], [], torch.float32)()

    with pytest.raises(DeadlockError, match="rank 0 waits for message 1 of transfer from rank 1"):
        simulate({"dp": 2}, script)
