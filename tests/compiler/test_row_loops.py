"""The head and the loss in chunks: the same run as on one device, with less memory and work."""

import gc

import pytest
import torch
import torch.nn.functional as F
from support.compare import assert_same_run, check, distance, on_mesh, on_one_device, sgd
from support.meter import Meter
from support.work import WorkMeter
from support.zoo import tiny_model, token_batch
from torch import nn

import meshwright as mw
from meshwright.backends.cpu.backend import CpuBackend
from meshwright.job.simulator import simulate
from meshwright.program.program import Accumulate, ComputeInTiles

CLASSES, WIDTH = 1030, 8
SLOW = pytest.mark.slow


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(CpuBackend, "chunk_rows", 7)
    monkeypatch.setattr(CpuBackend, "tile_rows", 3)


class Net(nn.Module):
    """`loss(self, hidden, labels)` ends it."""

    def __init__(self, loss, tied=False, bias=False, frozen=False, width=WIDTH):
        super().__init__()
        torch.manual_seed(0)
        self.loss, self.embedding = loss, nn.Embedding(CLASSES, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.head = nn.Linear(width, CLASSES, bias=bias).requires_grad_(not frozen)
        self.other = nn.Linear(width, CLASSES, bias=False).requires_grad_(False)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, ids, labels):
        hidden = self.embedding(ids)
        for layer in self.layers:
            hidden = hidden + layer(hidden).tanh()
        return self.loss(self, hidden, labels)


def batches(rows=4, lengths=(10, 10), ignored=(0.5, 0.0)):
    generator = torch.Generator().manual_seed(0)
    found = []
    for length, share in zip(lengths, ignored):
        ids, labels = torch.randint(CLASSES, (2, rows, length), generator=generator)
        labels[torch.rand(rows, length, generator=generator) < share] = -100
        if share:
            labels[-1] = -100  # so some rank or micro-batch counts nothing
        found.append({"ids": ids, "labels": labels})
    return found


def entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), **options)


def plain(net, hidden, labels):
    return entropy(net.head(hidden), labels)


def capped(net, hidden, labels):
    return entropy((net.head(hidden) / 0.7).tanh() * 0.7, labels)


def smoothed(net, hidden, labels):
    return entropy(net.head(hidden), labels, label_smoothing=0.1)


def weighted(net, hidden, labels):
    weights = torch.linspace(1, 2, CLASSES, device=labels.device)
    return entropy(
        net.head(hidden), labels.masked_fill(labels < 0, 5), weight=weights, ignore_index=5
    )


def with_z_loss(net, hidden, labels):
    logits = net.head(hidden)
    return entropy(logits, labels) + 0.1 * logits.logsumexp(-1).square().mean()


def focal(net, hidden, labels):
    losses = entropy(net.head(hidden), labels, reduction="none")
    return (losses * (1 - (-losses).exp()) ** 2).mean()


def preferring(net, hidden, labels):
    def answers(logits):
        losses = entropy(logits, labels, reduction="none").view(labels.shape)
        answer = (torch.arange(labels.shape[1], device=labels.device) % 2).expand(labels.shape)
        return losses.new_zeros(len(labels), 2).scatter_add(1, answer, losses)

    with torch.no_grad():
        reference = answers(net.other(hidden))
    gains = reference - answers(net.head(hidden))
    return -F.logsigmoid(0.3 * (gains[:, 0] - gains[:, 1])).mean()


def gathering(net, hidden, labels):
    picked = net.head(hidden).log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])
    return -F.logsigmoid((picked[..., 0] * (labels >= 0)).sum(1) / 30).mean()


def distilling(net, hidden, labels):
    teacher = (net.other(hidden.detach()) * 4).softmax(-1)
    return F.kl_div(net.head(hidden).log_softmax(-1), teacher, reduction="batchmean")


def brier(net, hidden, labels):
    errors = net.head(hidden).softmax(-1) - F.one_hot(labels.clamp(min=0), CLASSES)
    return (errors.square().sum(-1) * (labels >= 0)).sum()


def with_accuracy(net, hidden, labels):
    logits = net.head(hidden)
    return entropy(logits, labels) + (logits.argmax(-1) % 2 == labels % 2).float().mean()


def shifted(net, hidden, labels):
    return entropy(net.head(hidden)[:, :-1], labels[:, 1:])


def capped_and_shifted(net, hidden, labels):
    return entropy((net.head(hidden).tanh() * 3).float()[:, 2:-1], labels[:, 3:])


def shifted_twice(net, hidden, labels):
    logits = net.head(hidden)
    return entropy(logits[:, :-1], labels[:, 1:]) + entropy(logits[:, 1:], labels[:, :-1])


def centred(net, hidden, labels):
    logits = net.head(hidden)
    return entropy(logits - logits.mean((0, 1)), labels)


def by_sequence(net, hidden, labels):
    temperatures = 1 + (labels >= 0).float().mean(1)
    return entropy(net.head(hidden) / temperatures[:, None, None], labels)


def widest(run):
    """The most rows of logits that a local graph is given, or gives."""
    graphs = run._engine.compiled()[1].graphs()
    values = (v for graph in graphs for node in graph.nodes for v in node.outputs)
    shapes = (v.shape for v in values if WIDTH not in v.shape and len(v.shape) > 1)
    widths = (CLASSES, CLASSES // 2)
    return max((torch.Size(s[:-1]).numel() for s in shapes if s[-1] in widths), default=0)


def check_chunked(sizes, make_model, data=None, **options):
    records = check(sizes, make_model, data or batches(), look=widest, **options)
    assert 0 < max(record.seen for record in records) <= CpuBackend.chunk_rows


LOSSES = (plain, capped, smoothed, weighted, with_z_loss, focal, preferring, gathering, distilling)


@pytest.mark.parametrize("loss", [*LOSSES, brier, with_accuracy, shifted, capped_and_shifted])
def test_a_loss_runs_in_chunks(loss):
    check_chunked({"dp": 1}, lambda: Net(loss))


@pytest.mark.parametrize("loss", [plain, with_z_loss, preferring, with_accuracy])
def test_a_split_vocabulary_runs_in_chunks(loss):
    check_chunked({"tp": 2}, lambda: Net(loss, bias=True))


@pytest.mark.parametrize("loss", [centred, by_sequence, shifted_twice])
def test_other_losses_are_still_right(loss):
    check({"dp": 2}, lambda: Net(loss), batches())


@pytest.mark.parametrize(
    ("sizes", "model", "options"),
    [
        ({"dp": 3}, {"tied": True}, {"sharding_stage": 3}),
        ({"dp": 2}, {"frozen": True}, {"micro_batches": 2, "recompute": "full"}),
        ({"pp": 2}, {}, {"micro_batches": 2, "schedule": "zero_bubble"}),
        ({"cp": 2}, {"bias": True}, {}),
        ({"dp": 2, "tp": 2}, {}, {"sharding_stage": 2, "micro_batches": 2}),
    ],
)
@pytest.mark.parametrize(
    "loss", [plain, *(pytest.param(f, marks=SLOW) for f in (preferring, shifted))]
)
def test_chunks_combine_with_each_layout(loss, sizes, model, options):
    check_chunked(sizes, lambda: Net(loss, **model), **options)


@pytest.mark.parametrize(
    ("sizes", "tied"),
    [({"dp": 1}, True), ({"dp": 2, "cp": 1}, False), ({"tp": 2}, True), ({"pp": 2}, False)],
)
def test_each_chunk_adds_straight_to_the_heads_gradient(sizes, tied):
    def terms(run):
        found = (step.instruction for step in run._engine.compiled()[1].steps)
        name = "embedding.weight" if tied else "head.weight"
        own = (each for each in found if isinstance(each, Accumulate) and each.parameter == name)
        return [each.left.shape[1] for each in own if each.views]

    records = check(sizes, lambda: Net(plain, tied=tied), batches()[:1], look=terms)
    assert max(records[-1].seen) == 7 and sum(records[-1].seen) == 40 // sizes.get("dp", 1)


def test_as_many_rows_as_features_or_classes():
    check_chunked({"dp": 1}, lambda: Net(plain), batches(2, (4, 4)))
    check({"dp": 1}, lambda: Net(with_z_loss, bias=True), batches(2, (CLASSES // 2,), (0.9,)))


def test_shapes_may_change():
    check_chunked({"dp": 2}, lambda: Net(plain), batches(4, (10, 3, 17), (0.5, 0.2, 0.9)))


@pytest.mark.parametrize(
    ("architecture", "sizes", "options"),
    [
        ("llama", {"tp": 2}, {"sequence_parallel": True}),
        pytest.param("gemma2", {"pp": 2, "tp": 2}, {"micro_batches": 2}, marks=SLOW),
        pytest.param("phi", {"cp": 2, "dp": 2}, {"sharding_stage": 1}, marks=SLOW),
        pytest.param("cohere", {"tp": 2}, {}, marks=SLOW),
        pytest.param("granite", {"dp": 2}, {}, marks=SLOW),
    ],
)
def test_models_of_transformers_run_in_chunks(architecture, sizes, options):
    def is_chunked(run):
        return any(isinstance(c, ComputeInTiles) for c in run._engine.compiled()[1].computes())

    data = [token_batch(seed=seed, padded=True, vocabulary=CLASSES) for seed in range(2)]
    records = check(
        sizes,
        lambda: tiny_model(architecture, vocab_size=CLASSES),
        data,
        look=is_chunked,
        **options,
    )
    assert records[-1].seen


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bit_gradients_are_as_close_as_with_whole_logits(precision, monkeypatch):
    def errors():
        options = {"precision": precision, "sharding_stage": 1}
        (found, _) = simulate({"dp": 2}, lambda mesh: on_mesh(mesh, make, data, **options))
        return [distance(found.gradients[0][name], exact[name]) for name in exact]

    make, data = lambda: Net(plain), batches(8, (10,), (0.3,))
    exact = on_one_device(make, data).gradients[0]
    chunked = errors()
    monkeypatch.setattr("meshwright.compiler.partition.with_row_loops", lambda placed, _: placed)
    assert all(own <= 1.5 * whole for own, whole in zip(chunked, errors(), strict=True))


def test_evaluation_and_accumulation_give_the_loss_of_one_batch():
    parts = batches(4, (10, 10), (0.6, 0.1))
    whole = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    expected = on_one_device(lambda: Net(plain), [whole])

    def script(mesh):
        model = Net(plain)
        run = mw.distribute(model, sgd(model), whole, mesh, strategy=mw.Strategy(compile=False))
        run.eval()
        evaluated, rows = run(whole).item(), widest(run)
        run.train()
        return evaluated, run.accumulate(parts).item(), max(rows, widest(run)), run.full_gradients()

    for evaluated, accumulated, rows, gradients in simulate({"dp": 2}, script):
        assert [evaluated, accumulated] == pytest.approx(expected.losses * 2, rel=1e-6)
        assert rows <= CpuBackend.chunk_rows
        torch.testing.assert_close(gradients, expected.gradients[0])


def run_of(model, batch):
    strategy = mw.Strategy(compile=False)
    run = mw.distribute(model, sgd(model), batch, mw.init_mesh(dp=1), strategy=strategy)
    run(batch)
    return run


@pytest.mark.parametrize(
    ("loss", "frozen", "products"),
    [
        (plain, False, 3),
        (capped, True, 2),
        (preferring, False, 5),
        (weighted, False, 3),
        (gathering, False, 3),
    ],
)
def test_only_counted_rows_reach_the_head(loss, frozen, products):
    """The reference of DPO takes one product, and its policy's logits are computed twice."""
    some, every = batches()
    run, work = run_of(Net(loss, frozen=frozen), some), []
    for batch in (some, every):
        with WorkMeter() as meter:
            run(batch)
        work.append(meter.multiply_adds)
    ignored = int((some["labels"] < 0).sum())
    assert work[1] - work[0] == products * ignored * WIDTH * CLASSES


@pytest.mark.parametrize(
    ("loss", "products"),
    [(weighted, 3), (smoothed, 3), (with_z_loss, 3), (distilling, 4), (gathering, 4)],
)
def test_logits_are_computed_again_only_for_a_coupled_loss(loss, products):
    def work(loss):
        run = run_of(Net(loss), batch)
        with WorkMeter() as meter:
            run(batch)
        return meter.multiply_adds

    batch = batches()[1]
    assert work(loss) - work(plain) == (products - 3) * batch["ids"].numel() * WIDTH * CLASSES


def test_whole_logits_never_exist():
    model, (batch,) = Net(plain), batches(8, (40,), (0.0,))
    run = run_of(model, batch)
    gc.collect()
    with Meter() as meter:
        run(batch)
    assert meter.peak < 0.4 * 4 * batch["ids"].numel() * CLASSES


@SLOW
@pytest.mark.parametrize(("loss", "sizes"), [(capped, {"tp": 2}), (preferring, {"dp": 2})])
def test_compiled_chunks_on_real_processes(workers, loss, sizes):
    data = batches(4, (300, 300), (0.3, 0.0))

    def script():
        return on_mesh(mw.init_mesh(**sizes), lambda: Net(loss), data, compile=True, look=widest)

    records = workers(2).run(script)
    assert_same_run(records, on_one_device(lambda: Net(loss), data))
    assert records[0].seen == 512
