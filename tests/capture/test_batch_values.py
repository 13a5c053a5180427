"""What depends on the batch alone is real in static mode: branches, reads and selections."""

import pytest
import torch
import torch.nn.functional as F
from support.compare import assert_tensors_match, check, on_one_device, sgd
from support.graphs import Applied, check_capture
from support.small import EAGER, Mlp
from torch import nn

import meshwright as mw
from meshwright.job.simulator import simulate

pytestmark = pytest.mark.filterwarnings("error:(`.*couples the rows|.*no sharding rule)")
CLASSES = 6


def batches(count=3, rows=8, length=5):
    """Each has another number of labels that count, and they lie unevenly among the rows."""
    found, generator = [], torch.Generator().manual_seed(0)
    for number in range(count):
        labels = torch.randint(CLASSES, (rows, length), generator=generator)
        labels[torch.rand(rows, length, generator=generator) < 0.3 + 0.2 * number] = -100
        labels[2] = -100
        found.append((torch.randn(rows, length, CLASSES, generator=generator), labels))
    return found


def selected_logits(logits, batch):
    counted = batch[1] != -100
    return F.cross_entropy(logits[counted], batch[1][counted])


def selected_twice(logits, batch):
    return F.cross_entropy(logits[batch[1] != -100], batch[1][batch[1] != -100])


def mean_of_selected(logits, batch):
    picked = logits.log_softmax(-1).gather(-1, batch[1].clamp_min(0)[..., None]).squeeze(-1)
    return -picked.masked_select(batch[1] >= 0).mean()


def written_back(logits, batch):
    counted, logits = batch[1] != -100, logits.clone()
    logits[counted] = logits[counted].tanh().log_softmax(-1)
    return logits.square().mean()


def branching(logits, batch):
    assert (batch[1] < CLASSES).all()
    count = (batch[1] >= 0).sum().item()
    if count > batch[1].numel() // 2:
        logits = logits.tanh()
    return logits.square().sum() / count


def by_lengths(logits, batch):
    longest = max(torch.tensor([0, *(batch[1] >= 0).sum(1)]).tolist())
    return logits[:, :longest].square().mean()


def connectionist(logits, batch):
    counted = batch[1] > 0
    lengths = torch.full((len(logits),), logits.shape[1])
    scores = logits.log_softmax(-1).transpose(0, 1)
    return F.ctc_loss(scores, batch[1][counted], lengths, counted.sum(1), zero_infinity=True)


def micro_batches_of(run):
    lines = run.dist_main_program().splitlines()
    return len({line.split()[0] for line in lines if line.startswith("  [")})


LOSSES = [selected_logits, mean_of_selected, written_back, branching, by_lengths, connectionist]


@pytest.mark.parametrize("sizes", [{"dp": 2, "tp": 2}, {"pp": 2, "dp": 2}])
@pytest.mark.parametrize("loss_fn", LOSSES)
def test_it_equals_one_device_and_keeps_its_micro_batches(loss_fn, sizes):
    records = check(sizes, Mlp, batches(), loss_fn=loss_fn, micro_batches=2, look=micro_batches_of)
    assert {record.seen for record in records} == {2}


@pytest.mark.parametrize(
    "loss_fn", [selected_logits, selected_twice, mean_of_selected, written_back]
)
def test_selected_rows_stay_on_their_rank_and_any_count_has_one_program(loss_fn):
    def look(run):
        rows = [row for row in run.collectives().rows() if row["phase"] != "gradients"]
        return run._engine.captures, max(row["bytes"] for row in rows)

    for record in check({"dp": 2}, Mlp, batches(), loss_fn=loss_fn, look=look):
        assert record.seen[0] == 1 and record.seen[1] <= 64


def test_a_count_that_is_read_costs_no_capture_when_it_changes():
    def loss_fn(logits, batch):
        return logits.square().sum() / (batch[1] >= 0).sum().item()

    (record,) = check(
        {"dp": 1}, Mlp, batches(4, 16), loss_fn=loss_fn, look=lambda run: run._engine.captures
    )
    assert record.seen == 2


def started(mesh, loss_fn, example):
    model = Mlp()
    return mw.distribute(model, sgd(model), example, mesh, loss_fn=loss_fn, strategy=EAGER)


def test_batches_with_a_mask_that_is_written_twice_accumulate_as_one():
    def script(mesh):
        run = started(mesh, selected_twice, batches()[0])
        return run.accumulate(batches(2)).item(), run.full_gradients()

    joined = tuple(map(torch.cat, zip(*batches(2))))
    expected = on_one_device(Mlp, [joined], loss_fn=selected_twice)
    for loss, gradients in simulate({"dp": 2}, script):
        assert [loss] == pytest.approx(expected.losses, rel=1e-5)
        assert_tensors_match(gradients, expected.gradients[0])


@pytest.mark.parametrize("loss_fn", [selected_logits, branching])
def test_rows_that_each_rank_brings_are_gathered_for_the_read(loss_fn):
    def script(mesh):
        run, rank = started(mesh, loss_fn, batches()[0]), mesh.transport.rank
        losses = [run(run.shard_batch([t.chunk(2)[rank] for t in b])).item() for b in batches()]
        return losses, run.full_state_dict()

    expected = on_one_device(Mlp, batches(), loss_fn=loss_fn)
    for losses, weights in simulate({"dp": 2}, script):
        assert losses == pytest.approx(expected.losses, rel=1e-5)
        assert_tensors_match(weights, expected.weights)


def failing(batch):
    raise ValueError("only here")


@pytest.mark.own_captures
@pytest.mark.parametrize(
    ("on_rank_1", "message"),
    [
        (failing, "only here"),
        (lambda batch: batch[0].sum().item(), "reads the numbers of batch.1 on rank 0, and not"),
    ],
    ids=["fails", "reads more"],
)
def test_a_rank_that_goes_another_way_before_the_read_ends_the_call_on_all(on_rank_1, message):
    def script(mesh):
        rank, differs = mesh.transport.rank, []

        def loss_fn(logits, batch):
            if differs and rank:
                on_rank_1(batch)
            return branching(logits, batch)

        run = started(mesh, loss_fn, batches()[0])
        own = [tensor.chunk(2)[rank] for tensor in batches()[0]]
        differs.append(True)
        with pytest.raises(mw.MeshwrightError, match=message):
            run(run.shard_batch(own))
        differs.clear()
        return run(run.shard_batch(own)).item()

    (expected,) = on_one_device(Mlp, batches(1), loss_fn=branching).losses
    assert simulate({"dp": 2}, script) == pytest.approx([expected] * 2)


def test_an_assertion_on_a_later_batch_changes_no_weight():
    def script(mesh):
        x, labels = batches()[0]
        run = started(mesh, branching, (x, labels))
        run((x, labels))
        before = run.full_state_dict()
        with pytest.raises(mw.MeshwrightError, match=r"AssertionError(?s:.*)batch\[1\] < CLASSES"):
            run((x, labels.abs()))
        torch.testing.assert_close(run.full_state_dict(), before, rtol=0, atol=0)

    simulate({"dp": 2}, script)


class WarmingUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = Mlp()
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x, labels):
        self.calls += 1
        x = self.body(x).square()
        return (
            x.mean() * len(labels.unique()) if self.calls > 1 else x[labels.nonzero()[0, 0]].sum()
        )


def test_a_buffer_is_read_as_the_step_has_left_it():
    check({"dp": 2}, WarmingUp, batches())


def test_a_read_of_what_depends_on_a_weight_is_refused():
    with pytest.raises(mw.MeshwrightError, match=r"depends on a weight.*dynamic"):
        simulate({"dp": 1}, lambda mesh: started(mesh, lambda x, _: x[x > 0].sum(), batches()[0]))


UNEVEN = torch.tensor([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 0, 1]]).bool()
EVEN = torch.tensor([[1, 0, 1, 0], [0, 0, 1, 1], [0, 1, 0, 1]]).bool()
ONE = torch.eye(3, 4).bool() & UNEVEN & ~EVEN.roll(1)


def assigned(x, y, mask):
    x = x * 2
    x[mask] = y.flatten(0, 1)[: int(mask.sum())].exp()
    return x


SELECTING = {
    "rows": lambda x, y, mask: x[mask],
    "a later dimension": lambda x, y, mask: x.permute(2, 0, 1)[:, mask].sin(),
    "elements": lambda x, y, mask: x.masked_select(mask[..., None] & (torch.arange(2) > 0)),
    "broadcast": lambda x, y, mask: x.masked_select(mask[..., None]),
    "scattered": lambda x, y, mask: x.masked_scatter(mask[..., None].expand_as(x), y.exp()),
    "assigned": assigned,
    "a product over the rows": lambda x, y, mask: x[mask].T @ y[mask].cos(),
    "junk that is not finite": lambda x, y, mask: (x / mask[..., None]).detach()[mask] * y[mask],
    "a scan over the rows": lambda x, y, mask: x[mask].exp().cumsum(0).sin(),
    "a weight for each": lambda x, y, mask: x[mask] * torch.arange(int(mask.sum()))[:, None],
    "twice": lambda x, y, mask: x[mask][torch.arange(int(mask.sum())) % 2 == 0].sum(0),
}


@pytest.mark.parametrize("mask", [UNEVEN, EVEN, ONE, ONE & False], ids=["uneven", "even", "1", "0"])
@pytest.mark.parametrize("name", SELECTING)
def test_a_selection_has_torchs_values_and_gradients(name, mask):
    x, y = torch.randn(2, 3, 4, 2, generator=torch.Generator().manual_seed(0))
    listed = mask.tolist()
    check_capture(Applied(lambda x, y: SELECTING[name](x, y, torch.tensor(listed)), x, y))


def test_verify_passes_on_a_selection_and_on_changing_shapes():
    listed = [*batches(2), *batches(1, 6, 7)]
    strategy = mw.Strategy(micro_batches=2)
    report = mw.verify(Mlp, sgd, listed, {"pp": 2}, loss_fn=selected_logits, strategy=strategy)
    assert report, report


def with_derived_indices(logits, batch):
    counted = batch[1] != -100
    chosen, labels = logits[counted], batch[1][counted]
    rounded, last = batch[1].float()[counted].long(), labels + (CLASSES - 1 - batch[1])[counted]
    halved, weights = labels // (2.0 * counted)[counted].long(), torch.arange(1.0, CLASSES + 1)
    return sum((chosen[:, 0] * weights[each]).sin().mean() for each in (rounded, last, halved))


def test_rows_that_are_not_selected_give_no_index_and_no_divisor():
    check({"dp": 2}, Mlp, batches(2), loss_fn=with_derived_indices, micro_batches=2)


class Marking(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.table = Mlp(), nn.Embedding(CLASSES, CLASSES)
        self.blank = nn.Parameter(torch.ones(CLASSES))

    def forward(self, x, labels):
        hidden, counted = self.body(x), labels >= 0
        marked = hidden.clone()
        marked[counted] += self.table(labels[counted])
        marked[~counted] = self.blank
        return marked.square().mean() + hidden.square().mean()


def test_what_the_first_of_two_passes_gives_is_read_whole():
    """A mask of one element couples the rows."""
    ((x, labels),) = batches(1, 4, 3)
    labels = torch.where(torch.arange(12).view(4, 3) == 7, 1, -100)
    check({"dp": 2}, Marking, [(x, labels)], micro_batches=2)
