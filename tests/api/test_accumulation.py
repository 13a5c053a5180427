"""`run.accumulate` against plain PyTorch on one batch that has the rows of all the batches."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.compare import Record, assert_same_run, assert_tensors_match, on_one_device, sgd
from support.zoo import VOCABULARY, tiny_config, tiny_model
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForSequenceClassification

import meshwright as mw
from meshwright.job.simulator import simulate

WIDTH, CLASSES = 6, 4
ALONE = {"dp": 1}


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.dropout, self.head = nn.Dropout(dropout), nn.Linear(WIDTH, CLASSES)
        self.temperature = nn.Parameter(torch.tensor(0.3))

    def forward(self, x, **_):
        for layer in self.layers:
            x = layer(x).tanh()
        decay = self.head.weight.square().sum()
        return {"y": self.head(self.dropout(x)), "decay": decay, "t": self.temperature}


def batch_of(rows, length, seed):
    generator = torch.Generator().manual_seed(seed)
    mask = torch.rand(rows, length, generator=generator) < 0.6
    mask[:, 0] = True
    labels = torch.randint(CLASSES, (rows, length), generator=generator)
    return {
        "x": torch.randn(rows, length, WIDTH, generator=generator),
        "target": torch.randn(rows, length, CLASSES, generator=generator),
        "labels": labels.masked_fill(~mask, -100),
        "mask": mask.float(),
    }


def updates(shapes=((3, 5), (1, 2), (2, 4)), count=2):
    return [[batch_of(*s, 10 * n + i) for i, s in enumerate(shapes)] for n in range(count)]


def padded(batches):
    """One batch, in which the shorter rows are filled up with tokens that do not count."""
    length = max(t.shape[1] for batch in batches for t in batch.values() if t.ndim > 1)

    def pad(name, t):
        sizes = [0, 0] * (t.ndim - 2) + [0, length - t.shape[min(1, t.ndim - 1)]]
        return F.pad(t, sizes, value=-100 * (name == "labels")) if t.ndim > 1 else t

    return {name: torch.cat([pad(name, batch[name]) for batch in batches]) for name in batches[0]}


def start(mesh, model, example, loss_fn=None, mode="static", clip=math.inf, **strategy):
    strategy = mw.Strategy(**{"compile": False, **strategy}, clip_grad_norm=clip)
    return mw.distribute(
        model, sgd(model), example, mesh, loss_fn=loss_fn, strategy=strategy, mode=mode
    )


def accumulated(mesh, make_model, groups, weights=None, shard=False, **options):
    run, record = start(mesh, make_model(), groups[0][0], **options), Record()
    for batches in groups:
        if shard:
            own = slice(None, 2) if mesh.rank == 0 else slice(2, None)
            batches = [run.shard_batch({k: t[own] for k, t in b.items()}) for b in batches]
        record.losses.append(run.accumulate(batches, weights=weights).item())
        record.norms.append(run.grad_norm.item())
        record.gradients.append(run.full_gradients())
    assert run.steps == len(groups)
    record.weights, record.seen = run.full_state_dict(), run.metrics
    return record


def check(sizes, make_model, groups, join=padded, **options):
    records = simulate(sizes, partial(accumulated, make_model=make_model, groups=groups, **options))
    metrics, loss_fn = {}, options.get("loss_fn")

    def plain_loss(output, batch):
        found = loss_fn(output, batch)
        metrics.update(found if isinstance(found, dict) else {"loss": found})
        loss = metrics.pop("loss")
        return loss.ratio if isinstance(loss, mw.Mean) else loss

    joined, clip = list(map(join, groups)), options.get("clip")
    assert_same_run(
        records, on_one_device(make_model, joined, loss_fn=loss_fn and plain_loss, clip=clip)
    )
    for record in records:
        assert list(record.seen) == list(metrics)
        torch.testing.assert_close(record.seen, {name: t.detach() for name, t in metrics.items()})


def errors(out, batch):
    return (out["y"] - batch["target"]).square().sum(-1) * batch["mask"]


def entropy(out, batch, **options):
    return F.cross_entropy(out["y"].flatten(0, 1), batch["labels"].flatten(), **options)


def many_terms(out, batch):
    """Means over tokens, over rows and over elements, a sum, and terms of the weights alone."""
    fit = errors(out, batch).sum() / batch["mask"].sum()
    loss = entropy(out, batch) * out["t"].exp() + fit + 0.1 * out["decay"] + out["t"]
    loss = loss + out["y"][:, 0].square().mean() + 0.01 * errors(out, batch).sum()
    correct = (out["y"].argmax(-1) == batch["labels"]).sum()
    return {
        "loss": loss + (errors(out, batch).sum(1) / batch["mask"].sum(1)).mean(),
        "perplexity": entropy(out, batch).exp(),
        "fit": fit,
        "accuracy": correct / batch["mask"].sum(),
        "correct": correct,
        "tokens": batch["mask"].sum(),
        "worst": errors(out, batch).max(),
        "decay": out["decay"],
        "of each row": errors(out, batch).sum(1),
    }


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"dp": 2}, {"clip": 0.5}),
        ({"dp": 2}, {"sharding_stage": 1, "shard": True}),
        pytest.param({"dp": 2}, {"sharding_stage": 2, "micro_batches": 2}, marks=pytest.mark.slow),
        pytest.param(
            {"dp": 4}, {"sharding_stage": 3, "sharding_degree": 2}, marks=pytest.mark.slow
        ),
        ({"tp": 2}, {}),
        ({"pp": 2}, {"micro_batches": 2}),
    ],
    ids=str,
)
def test_terms_with_different_counts_are_weighted_as_in_one_batch(sizes, options):
    check(sizes, Net, updates(), loss_fn=many_terms, **options)


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_on_a_gpu_the_batches_may_lie_on_either_device(device):
    groups = updates(count=1)

    def loss_fn(out, batch):
        return many_terms(out, batch)["loss"]

    def script(mesh):
        moved = [[{name: t.to(device) for name, t in b.items()} for b in each] for each in groups]
        return accumulated(mesh, Net, moved, loss_fn=many_terms, sharding_stage=1)

    expected = on_one_device(Net, list(map(padded, groups)), loss_fn=loss_fn)
    assert_same_run(simulate({"dp": 2}, script, device="cuda"), expected)


def standardised(out, batch):
    first = batch["target"][:, 0]
    return F.mse_loss(out["y"][:, 0], (first - first.mean(0)) / first.std(0, correction=0))


LOSSES = {
    "Mean": lambda o, b: 2 * mw.Mean(errors(o, b).sum(), b["mask"].sum()) + o["decay"],
    "class weights": lambda o, b: entropy(o, b, weight=torch.tensor([1.0, 2.0, 0.5, 3.0])),
    "smoothing": lambda o, b: entropy(o, b, label_smoothing=0.1),
    "len": lambda o, b: errors(o, b).sum() / len(b["x"]),
    "len inside the sum": lambda o, b: (errors(o, b) * (1 / len(b["x"]))).sum(),
    "len as a tensor": lambda o, b: errors(o, b).sum() / torch.tensor(len(b["x"])),
    "count inside the sum": lambda o, b: (errors(o, b) / b["mask"].sum().clamp(min=1)).sum(),
    "count from numel": lambda o, b: (
        errors(o, b).sum() / (b["mask"].numel() - (1 - b["mask"]).sum())
    ),
    "batchmean": lambda o, b: F.kl_div(
        o["y"][:, 0].log_softmax(-1), b["target"][:, 0].softmax(-1), reduction="batchmean"
    ),
    "a weight added to each row": lambda o, b: (errors(o, b).sum(1) + o["t"]).sum(),
    "statistics of the targets": standardised,
    "a constant": lambda o, b: entropy(o, b) + 1.0,
}


@pytest.mark.parametrize("name", LOSSES)
def test_each_way_to_write_a_mean(name):
    check(ALONE, Net, updates(count=1), loss_fn=LOSSES[name])


def selecting(out, batch):
    assert batch["labels"].max() < CLASSES
    counted = batch["labels"] != -100
    loss = F.cross_entropy(out["y"][counted], batch["labels"][counted])
    return loss + out["y"][counted].square().mean() + out["y"][:, 0].mean()


@pytest.mark.parametrize("shard", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_loss_may_read_the_batch_and_select_with_a_mask(shard):
    groups = updates(count=1)
    groups[0][1]["mask"].fill_(1)
    check({"dp": 2} if shard else ALONE, Net, groups, loss_fn=selecting, shard=shard)


def test_a_mean_over_elements_counts_those_of_every_length():
    def end_to_end(batches):
        return {k: torch.cat([b[k].flatten(0, 1) for b in batches])[None] for k in batches[0]}

    def loss_fn(out, batch):
        return F.mse_loss(out["y"], batch["target"]) + out["y"].abs().mean()

    check({"dp": 2}, Net, updates(), join=end_to_end, loss_fn=loss_fn)


def test_a_batch_with_no_counted_token_and_a_mask_of_ones_add_their_terms():
    ((first, _, third),) = groups = updates(count=1)
    first["mask"].zero_(), first["labels"].fill_(-100), third["mask"].fill_(1)

    def loss_fn(out, batch):
        return entropy(out, batch) + errors(out, batch).sum() / batch["mask"].sum()

    check(ALONE, Net, groups, loss_fn=loss_fn)


def test_a_number_may_change_from_update_to_update():
    model, plain = Net(), Net()
    optimizer = sgd(plain)

    def loss_fn(out, batch, beta):
        return entropy(out, batch) * scale + beta * out["y"][:, 0].mean() + scale * out["decay"]

    scale = 1.0
    run = start(mw.init_mesh(), model, updates()[0][0], loss_fn)
    for step, batches in enumerate(updates(count=3)):
        scale = 1.0 + step
        run.accumulate(batches, beta=step / 2)
        optimizer.zero_grad()
        loss_fn(plain(**padded(batches)), padded(batches), step / 2).backward()
        optimizer.step()
        assert_tensors_match(run.full_state_dict(), plain.state_dict())


def tokens(rows, length, seed):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, VOCABULARY, (rows, length), generator=generator)
    mask = (torch.arange(length) < length - 2 * torch.arange(rows)[:, None]).long()
    labels = ids.masked_fill(mask == 0, -100)
    return {"input_ids": ids * mask, "attention_mask": mask, "labels": labels}


TEXTS = [[tokens(2, 9, 0), tokens(1, 6, 1)]]


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"dp": 2}, {}),
        pytest.param({"tp": 2}, {}, marks=pytest.mark.slow),
        pytest.param({"cp": 2}, {"recompute": "full"}, marks=pytest.mark.slow),
        pytest.param(
            {"pp": 2}, {"schedule": "zero_bubble", "micro_batches": 2}, marks=pytest.mark.slow
        ),
        pytest.param({"pp": 2, "dp": 2}, {"sharding_stage": 1}, marks=pytest.mark.slow),
        pytest.param({"pp": 2}, {"micro_batches": 2, "compile": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_language_models_own_loss(sizes, options):
    check(sizes, partial(tiny_model, tie_word_embeddings=True), TEXTS, **options)


def test_num_items_in_batch_is_the_total_and_the_same_in_all():
    counts = [(batch["labels"][:, 1:] != -100).sum() for batch in TEXTS[0]]
    batches = [{**batch, "num_items_in_batch": sum(counts)} for batch in TEXTS[0]]
    make_model = partial(tiny_model, num_hidden_layers=1)
    check(ALONE, make_model, [batches], join=lambda _: padded(TEXTS[0]))
    run = start(mw.init_mesh(), make_model(), batches[0])
    for kind in (int, torch.as_tensor):
        own = [{**b, "num_items_in_batch": kind(count)} for b, count in zip(batches, counts)]
        with pytest.raises(mw.InputError, match=r"batch\.num_items_in_batch differs between them"):
            run.accumulate(own)


@pytest.mark.slow
def test_a_classifier_that_picks_each_rows_last_token():
    def make_model():
        torch.manual_seed(0)
        config = tiny_config("llama", num_hidden_layers=1)
        return AutoModelForSequenceClassification.from_config(config)

    batches = [{**b, "labels": torch.arange(len(b["labels"])) % 2} for b in TEXTS[0]]
    check(ALONE, make_model, [batches])


def with_weights(make_model, groups, weights, loss_fn):
    """Plain PyTorch's own accumulation."""
    return on_one_device(
        make_model,
        groups,
        forward_fn=lambda model, batches: sum(
            weight * loss_fn(model(**batch), batch) for weight, batch in zip(weights, batches)
        ),
    )


class Branching(Net):
    """Only the longest batch uses the second layer, in a backward pass of its own."""

    def forward(self, x, **_):
        x = self.layers[0](x)
        if x.shape[1] == 5:
            x = checkpoint(self.layers[1], self.layers[1](x), use_reentrant=True)
        return {"y": self.head(x - x.mean(0, keepdim=True) / 2)}


@pytest.mark.parametrize("mode", ["static", "dynamic"])
@pytest.mark.parametrize("stage", [0, 1, 3])
def test_given_weights_serve_coupled_rows_and_parameters_that_one_batch_alone_uses(mode, stage):
    weights, options = [0.5, 0.125, 2.0], {"loss_fn": entropy, "sharding_stage": stage}
    records = simulate(
        {"dp": 2},
        lambda mesh: accumulated(mesh, Branching, updates(), weights, mode=mode, **options),
    )
    assert_same_run(records, with_weights(Branching, updates(), weights, entropy))


@pytest.mark.parametrize("mode", ["static", "dynamic"])
@pytest.mark.parametrize(("stage", "kind"), [(0, "all_reduce"), (1, "reduce_scatter")])
def test_gradients_travel_once_in_an_update(mode, stage, kind):
    def script(mesh):
        (batch, *_), seen = updates()[0], []
        run = start(mesh, Net(), batch, entropy, mode, sharding_stage=stage)
        for count in (1, 3):
            seen.append(sent := [])
            with mesh.transport.observed_by(lambda c, _, sent=sent: sent.append((c.kind, c.sent))):
                run.accumulate([batch] * count, weights=[1.0] * count)
        return [[c for c in sent if c[0] == kind and math.prod(c[1][0]) > 8] for sent in seen]

    for once, thrice in simulate({"dp": 2}, script):
        assert once and thrice == once


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.slow)])
def test_low_precision_rounds_no_worse_than_on_one_batch(precision):
    def script(mesh):
        (batches,), found = updates(count=1), []
        for given in (batches, [padded(batches)]):
            options = {"loss_scale": 1024.0} if precision == "fp16" else {}
            run = start(mesh, Net(), given[0], many_terms, precision=precision, **options)
            run.accumulate(given)
            found.append(torch.cat([g.flatten() for _, g in sorted(run.full_gradients().items())]))
        return found

    def loss_fn(out, batch):
        return many_terms(out, batch)["loss"]

    (exact,) = on_one_device(Net, [padded(updates()[0])], loss_fn=loss_fn).gradients
    exact = torch.cat([g.flatten() for _, g in sorted(exact.items())])
    for several, one in simulate({"dp": 2}, script):
        assert 0 < (several - exact).norm() <= 2 * (one - exact).norm()


def test_an_overflow_in_one_batch_skips_the_whole_update():
    (batches,) = updates(count=1)
    run = start(mw.init_mesh(), Net(), batches[0], many_terms, precision="fp16", loss_scale=8.0)
    before = run.full_state_dict()
    run.accumulate([{**batches[0], "target": batches[0]["target"] * 1e6}, *batches[1:]])
    assert (run.steps, run.loss_scale) == (0, 4.0)
    torch.testing.assert_close(run.full_state_dict(), before, rtol=0, atol=0)
    run.accumulate(batches)
    assert run.steps == 1


def test_each_batch_draws_its_own_numbers_and_its_counts_see_the_same_ones():
    def loss_fn(out, batch):
        kept = (torch.rand_like(batch["mask"]) < 0.5).float()
        return {
            "loss": (errors(out, batch) * kept).sum() / kept.sum(),
            "errors": errors(out, batch),
            "kept": kept,
        }

    def script(mesh):
        run = start(mesh, Net(dropout=0.5), batch := batch_of(4, 5, 0), loss_fn)
        return run.accumulate([batch, batch]), run.metrics, run.full_gradients()

    ((loss, metrics, gradients),) = simulate(ALONE, script)
    assert not torch.equal(*metrics["errors"].chunk(2)) and not torch.equal(
        *metrics["kept"].chunk(2)
    )
    expected = (metrics["errors"] * metrics["kept"]).sum() / metrics["kept"].sum()
    torch.testing.assert_close(loss, expected)
    assert_tensors_match(simulate({"dp": 2}, script)[1][2], gradients)


def test_the_steps_python_acts_once_for_each_batch_and_a_buffer_sees_each_by_itself():
    model, calls, (batches,) = Net(), [], updates(count=1)
    model.register_buffer("seen", torch.zeros(()))

    def loss_fn(out, batch):
        calls.append(len(batch["x"]))
        model.seen += (count := batch["mask"].sum())
        return errors(out, batch).sum() / count

    start(mw.init_mesh(), model, batches[0], loss_fn).accumulate(batches)
    assert calls == [3, 1, 2] and model.seen == padded(batches)["mask"].sum()


def test_validation_gives_the_loss_of_all_rows_and_takes_no_step():
    (batches,) = updates(count=1)
    run = start(mw.init_mesh(), Net(), batches[0], entropy)
    expected = entropy(Net()(**padded(batches)), padded(batches))
    with torch.no_grad():
        torch.testing.assert_close(run.accumulate(batches), expected)
    torch.testing.assert_close(run.eval().accumulate(iter(batches)), expected)
    assert run.steps == 0


def counting(out, batch, calls=[]):  # noqa: B006
    calls.append(None)
    return entropy(out, batch) * len(calls)


FIRST_INPUT = updates()[0][0]["x"][0, 0, 0].item()
REFUSED = {
    "couples the rows.*a gradient": lambda o, b: (o["y"] - o["y"].mean(0)).square().mean(),
    "`sqrt` in .* couples the rows": lambda o, b: entropy(o, b).sqrt(),
    "`roll` in .* couples the rows": lambda o, b: F.mse_loss(o["y"], b["target"].roll(1, 0)),
    "`div` in .* couples the rows": lambda o, b: errors(o, b).sum() / (o["y"] > 0).sum(),
    "`mul` in .* couples": lambda o, b: (errors(o, b).sum(1) * torch.arange(len(b["x"]))).sum(),
    "couples the rows.*a result": lambda o, b: {"loss": entropy(o, b), "spread": o["y"].median()},
    "is no count of them": lambda o, b: errors(o, b).sum() / (len(b["x"]) + 1),
    "takes the number 5 in one": lambda o, b: errors(o, b).sum() / len(b["x"]) / b["x"].shape[1],
    "has another shape": lambda o, b: (errors(o, b) / b["mask"].sum(0).clamp(min=1)).sum(),
    "otherwise for another number": lambda o, b: (
        entropy(o, b) * 2 if len(b["x"]) > 4 else o["t"] * entropy(o, b)
    ),
    "may come from it": lambda o, b: entropy(o, b) * b["mask"].mean().item(),
    "reads batch.mask, and `div`": lambda o, b: errors(o, b).sum() / b["mask"].sum().item(),
    "only some of them compute": lambda o, b: (
        errors(o, b).tanh().sum() if b["x"][0, 0, 0] == FIRST_INPUT else errors(o, b).sum()
    ),
    "fails when the rows": lambda o, b: (errors(o, b) * torch.ones(3, 1)[: len(b["x"])]).sum(),
    "changes from one batch to the next": counting,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_weighted_is_refused_on_every_rank_and_the_remedy_works(cause):
    def script(mesh):
        (batches,) = updates(((3, 5), (2, 4)), count=1)
        run = start(mesh, Net(), batches[0], REFUSED[cause])
        with pytest.raises(mw.InputError, match=f"{cause}.*ive `weights`"):
            run.accumulate(batches)
        torch.testing.assert_close(run.full_state_dict(), Net().state_dict(), rtol=0, atol=0)
        run.accumulate(batches, weights=[0.5, 0.5])
        return run.steps

    sizes = {"dp": 2} if "gradient" in cause else ALONE
    assert set(simulate(sizes, script)) == {1}


def test_bad_arguments_are_refused_by_name():
    (batches,) = updates(count=1)
    run = start(mw.init_mesh(), Net(), batches[0], many_terms)
    for arguments, weights, cause in (
        ([], None, "no batch"),
        (batches[0], None, "got a dict"),
        (batches, [1.0], "Give 3 numbers"),
        (batches, [1.0, math.nan, 1.0], "Give 3 numbers"),
        (batches, [1.0] * 3, '"of each row" is not a single number'),
        ([batches[0], {**batches[1], "extra": torch.ones(1)}], None, "only some.*batch.extra"),
    ):
        with pytest.raises(mw.InputError, match=cause):
            run.accumulate(arguments, weights=weights)
    with pytest.raises(mw.InputError, match="predict mode"):
        run.predict().accumulate(batches)
    dynamic = start(mw.init_mesh(), Net(), batches[0], entropy, "dynamic")
    with pytest.raises(mw.InputError, match=r"dynamic mode.*Give it `weights`"):
        dynamic.accumulate(batches)
    assert run.steps == dynamic.steps == 0


def test_a_buffer_that_the_step_changes_and_reads_is_refused():
    model, (batches,) = Net(), updates(count=1)
    model.register_buffer("scale", torch.ones(()))
    run = start(mw.init_mesh(), model, batches[0], lambda o, b: entropy(o, b) * model.scale.add_(1))
    with pytest.raises(mw.InputError, match="the step changes scale and computes with it"):
        run.accumulate(batches)


@pytest.mark.own_captures
def test_a_failure_in_a_later_batch_or_on_one_rank_changes_nothing_and_the_run_goes_on():
    batches = updates([(2, 4)] * 3, count=1)[0]

    def script(mesh):
        run = start(mesh, Net(), batches[0], entropy, sharding_stage=1)
        for _ in range(4):  # From here on, a call like the last one runs ahead.
            run(batches[0])
        bad = {**batches[1], "labels": batches[1]["labels"] + CLASSES}
        with pytest.raises(mw.InputError, match="different calls"):
            run.accumulate(batches) if mesh.rank else run(batches[0])
        with pytest.raises(mw.InputError, match="different calls"):
            run.accumulate(batches[mesh.rank :])
        with pytest.raises(mw.InputError, match=r"batch\.x on rank 1 differs"):
            run.accumulate(
                [batches[0], {**batches[1], "x": batches[1]["x"] + mesh.rank}, batches[2]]
            )
        with pytest.raises(mw.InputError, match="a label is outside"):
            run.accumulate([batches[0], bad, batches[2]])
        run.accumulate(batches)
        return run.full_state_dict()

    expected = on_one_device(Net, [batches[0]] * 4 + [padded(batches)], loss_fn=entropy)
    for weights in simulate({"dp": 2}, script):
        assert_tensors_match(weights, expected.weights)


def without_padding(batch):
    """Each pair of rows, as long as the longer one."""
    pairs = [{name: t[row : row + 2] for name, t in batch.items()} for row in (0, 2)]
    return [{k: t[:, : p["attention_mask"].sum(1).max()] for k, t in p.items()} for p in pairs]


@pytest.mark.slow
def test_verify_compares_accumulated_batches_with_one_batch():
    verify = partial(mw.verify, make_optimizer=sgd, batches=[tokens(3, 9, n) for n in range(2)])
    report = verify(tiny_model, mesh={"dp": 2, "tp": 2}, accumulate=without_padding)
    assert report.same, report
    assert any("no dynamic run" in note for note in report.notes)
    assert not verify(tiny_model, mesh=ALONE, accumulate=lambda b: without_padding(b)[:1] * 2).same
    with pytest.raises(mw.InputError, match="Turn dropout off"):
        verify(partial(tiny_model, attention_dropout=0.1), mesh=ALONE, accumulate=without_padding)
