"""A repeated call does not wait for the other hosts, and is still refused if theirs differ."""

import pytest
import torch
from support.compare import assert_tensors_match, on_one_device, sgd
from support.small import Mlp, mse, start, vectors

import meshwright as mw
from meshwright.job.simulator import simulate

BATCHES = vectors(6)
SIZES, STRATEGY = {"pp": 2, "dp": 2}, {"sharding_stage": 3, "micro_batches": 2}


def with_other_rate(run, batch):
    group = run._spec.optimizer.param_groups[0]
    rate, group["lr"] = group["lr"], 0.5
    try:
        run(batch)
    finally:
        group["lr"] = rate


def evaluating(run, batch):
    try:
        run.eval()(batch)
    finally:
        run.train()


FAULTS = {
    "the ranks make different calls": lambda run, batch: run(vectors(rows=3)[0]),
    "Rank 1: eval on": evaluating,
    "batch.0 on rank 1 differs": lambda run, batch: run((batch[0] + 1, batch[1])),
    "the optimizer has": with_other_rate,
    "batch.1 is a object": lambda run, batch: run((batch[0], object())),
}


@pytest.mark.parametrize("real", [False, True], ids=["simulated", "real processes"])
def test_one_rank_that_calls_otherwise_stops_all_and_nothing_is_lost(real, workers):
    def script(mesh):
        run = start(mesh, **STRATEGY)
        losses = [run(batch).item() for batch in BATCHES[:4]]
        for message, fault in FAULTS.items():
            with pytest.raises(mw.InputError, match=message):
                fault(run, BATCHES[4]) if mesh.rank == 1 else run(BATCHES[4])
        return losses + [run(batch).item() for batch in BATCHES[4:]], run.full_state_dict()

    found = (
        workers(4).run(lambda: script(mw.init_mesh(**SIZES))) if real else simulate(SIZES, script)
    )
    expected = on_one_device(Mlp, BATCHES, loss_fn=mse)
    for losses, weights in found:
        assert losses == pytest.approx(expected.losses, rel=1e-5)
        assert_tensors_match(weights, expected.weights)


def test_a_refused_call_leaves_the_buffers_as_they_were():
    def script(mesh):
        model = torch.nn.Sequential(Mlp(), torch.nn.BatchNorm1d(6))
        optimizer, strategy = torch.optim.SGD(model.parameters(), 0.1), mw.Strategy(compile=False)
        options = {"loss_fn": mse, "forward_fn": lambda m, b: m(b[0]), "strategy": strategy}
        run = mw.distribute(model, optimizer, BATCHES[0], mesh, **options)
        for batch in BATCHES[:4]:
            run(batch)
        before = run.full_state_dict()
        with pytest.raises(mw.InputError, match="differs"):
            run(BATCHES[4 + mesh.rank])
        torch.testing.assert_close(run.full_state_dict(), before, rtol=0, atol=0)

    simulate({"dp": 2}, script)


def test_the_hosts_answer_is_read_only_after_the_passes():
    def script(mesh):
        run, transport, order = start(mesh, **STRATEGY), mesh.transport, []
        for batch in BATCHES[:4]:
            run(batch)
        exchange, ask = transport.start, transport.start_largest

        def asking(*numbers):
            order.append("ask")
            answer = ask(*numbers)
            return lambda: order.append("answer") or answer()

        transport.start = lambda *a, **k: order.append("exchange") or exchange(*a, **k)
        transport.start_largest = asking
        for blocking in "all_gather_object", "gather_object", "broadcast_object", "largest":
            assert hasattr(transport, blocking)
            setattr(transport, blocking, None)
        run(BATCHES[4])
        return order

    for order in simulate(SIZES, script):
        assert order == ["ask", *["exchange"] * (len(order) - 2), "answer"] and len(order) > 4


def test_a_rank_can_repeat_a_step_that_divides_integers_and_indexes_by_them():
    def forward(model, batch):
        rows, counts, kinds = batch[0], *batch[2:]
        factors = (6 // counts)[:, None] / 12 * rows[:1, :1][kinds]
        return model(rows) * factors

    rows = len(BATCHES[0][0])
    extra = torch.arange(rows) % 3 + 1, torch.zeros(rows, dtype=torch.int64)
    batches = [(*batch, *extra) for batch in BATCHES]

    def script(mesh):
        model, options = Mlp(), {"loss_fn": mse, "forward_fn": forward}
        strategy = mw.Strategy(compile=False)
        run = mw.distribute(model, sgd(model), batches[0], mesh, strategy=strategy, **options)
        losses = [run(batch).item() for batch in batches[:4]]
        with pytest.raises(mw.InputError, match="the ranks make different calls"):
            evaluating(run, batches[4]) if mesh.rank else run(batches[4])
        return losses + [run(batch).item() for batch in batches[4:]]

    expected = on_one_device(Mlp, batches, sgd, mse, forward).losses
    assert simulate({"dp": 2}, script) == [pytest.approx(expected, rel=1e-5)] * 2
