import random
from contextlib import nullcontext

import pytest
import torch

from meshwright.comm.transport import Collective
from meshwright.errors import DeadlockError
from meshwright.job.simulator import simulate
from meshwright.program import deadlock
from meshwright.program.deadlock import check_no_deadlock, summarise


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


def test_an_all_to_all_must_agree_piece_by_piece():
    def exchange(sent, received):
        shapes = (tuple((n,) for n in side) for side in (sent, received))
        return [(Collective("all_to_all", (0, 1), (0, 1), *shapes), torch.float32)]

    check([exchange((1, 2), (1, 3)), exchange((3, 4), (2, 4))])
    with pytest.raises(DeadlockError, match="differ in kind, shape"):
        check([exchange((1, 2), (1, 3)), exchange((2, 4), (3, 4))])


def test_ranks_of_one_order_are_played_once(monkeypatch):
    stages, width, played, play = 4, 256, [], deadlock._play
    monkeypatch.setattr(deadlock, "_play", lambda *a: played.append(len(a[0])) or play(*a))
    sums = [reduce(*range(first, first + width)) for first in range(0, stages * width, width)]
    events = [
        [
            *[receive(rank - width)] * (rank >= width),
            sums[rank // width],
            *[send(rank + width)] * (rank < (stages - 1) * width),
        ]
        * 8
        for rank in range(stages * width)
    ]
    check(events)
    assert played == [stages]
    events[700].sort(key=lambda event: event != send(700 + width))
    with pytest.raises(DeadlockError, match="waits in exchange"):
        check(events)


def hangs(events):
    """By playing every rank, one exchange at a time."""
    left = [[collective for collective, _ in own] for own in events]
    while any(left):
        heads = [own[0] if own else None for own in left]
        for rank, head in enumerate(heads):
            if head and head.kind == "all_reduce" and all(heads[r] == head for r in head.to):
                done = head.to
            elif head and head.kind == "transfer" and head.to:
                done = (rank, *head.to) if heads[head.to[0]] == receive(rank)[0] else ()
            else:
                continue
            for party in done:
                left[party].pop(0)
            if done:
                break
        else:
            return True
    return False


def test_the_verdict_is_that_of_playing_every_rank():
    rng, verdicts = random.Random(0), []
    for _ in range(400):
        events = [[] for _ in range(rng.randint(2, 5))]
        for _ in range(rng.randint(1, 7)):
            group = rng.sample(range(len(events)), rng.randint(2, len(events)))
            own = [send(group[1]), receive(group[0])]
            for rank, event in zip(group, rng.choice([own, [reduce(*group)] * len(group)])):
                events[rank].append(event)
        rng.shuffle(rng.choice(events))
        verdicts.append(hangs(events))
        with pytest.raises(DeadlockError) if verdicts[-1] else nullcontext():
            check(events)
    assert 100 < sum(verdicts) < 300


def test_the_simulator_raises_where_a_job_would_hang():
    def script(mesh):
        if mesh.rank == 0:
            mesh.transport.start(*receive(1)[:1], [], torch.float32)()

    with pytest.raises(DeadlockError, match="rank 0 waits for message 1 of transfer from rank 1"):
        simulate({"dp": 2}, script)
