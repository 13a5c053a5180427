"""Ranks that loop in different orders, or hold different plain tensors, give no wrong number."""

import os
import tempfile
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import compare, small
from support.eager import assert_same_model, refusal
from torch import nn

import meshwright as mw
from meshwright.dynamic import lockstep
from meshwright.errors import BatchError
from meshwright.job.simulator import simulate

pytestmark = pytest.mark.filterwarnings("ignore::meshwright.MeshwrightWarning")
NAMES = ("left", "middle", "right")
WEIGHTS = {"left": 0.2, "middle": 0.3, "right": 0.5}


def order_of(mesh):
    return NAMES[:: -1 if mesh.rank % 2 else 1]


class Heads(nn.Module):
    """`combine(model, hidden, y)` loops over `model.names`, as over a set."""

    def __init__(self, combine, names=NAMES, registered=NAMES):
        super().__init__()
        torch.manual_seed(0)
        self.trunk, made = nn.Linear(6, 6), {name: small.Block(6, True, 0.0) for name in NAMES}
        self.heads = nn.ModuleDict({name: made[name] for name in registered})
        self.combine, self.names, self.calls = combine, lambda: names, 0

    def forward(self, x, y):
        self.calls += 1
        return self.combine(self, self.trunk(x), y)


def by_name(model, hidden, y):
    found = {name: model.heads[name](hidden).tanh() for name in model.names()}
    return F.mse_loss(found["left"] * found["middle"] - found["right"], y)


def summed(model, hidden, y):
    return F.mse_loss(sum(WEIGHTS[n] * model.heads[n](hidden) for n in model.names()), y)


def into_slices(model, hidden, y):
    out = torch.zeros_like(hidden)
    for name in model.names():
        columns = slice(2 * NAMES.index(name), 2 * NAMES.index(name) + 2)
        out[:, columns] = model.heads[name](hidden)[:, columns]
    return F.mse_loss(out, y)


def sum_of_losses(model, hidden, y):
    total = 0
    for name in model.names():
        total += WEIGHTS[name] * F.mse_loss(model.heads[name](hidden), y)
    return total


def in_a_chain(model, hidden, y):
    for name in model.names():
        hidden = model.heads[name](hidden)
    return F.mse_loss(hidden, y)


def side_by_side(model, hidden, y):
    return F.mse_loss(torch.cat([model.heads[n](hidden)[:, :2] for n in model.names()], 1), y)


def with_dropout(model, hidden, y):
    found = {name: F.dropout(model.heads[name](hidden), 0.5) for name in model.names()}
    return F.mse_loss(found["left"] * found["middle"] - found["right"], y)


def normalised(model, hidden, y):
    """Each head needs a sum over all rows, and only a number tells them apart."""
    found = {name: (hidden * WEIGHTS[name]).sin().mean(0).exp() for name in model.names()}
    return F.mse_loss(hidden * found["left"] * found["middle"] - found["right"], y)


def own_loop(model, optimizer, batches):
    for x, y in batches:
        optimizer.zero_grad()
        model(x, y).backward()
        optimizer.step()
    return model


def marked(model, mesh, stage=0, parameters=None):
    plan = {"heads.*.up": mw.ColWiseParallel(), "heads.*.down": mw.RowWiseParallel()}
    config = {"mp_config": {"parallelize_plan": plan}} if "tp" in mesh.dim_names else {}
    optimizer = torch.optim.SGD(parameters or model.parameters(), lr=0.1, momentum=0.9)
    return mw.parallelize(
        model, optimizer, mesh, {"dp_config": {"sharding_level": stage}, **config}
    )


def plain_loop(combine, batches):
    return own_loop(model := Heads(combine), compare.sgd(model), batches)


@pytest.mark.parametrize(
    ("combine", "strategy"),
    [
        (by_name, {}),
        (summed, {"sharding_stage": 1}),
        (into_slices, {"sharding_stage": 2, "micro_batches": 2}),
        (sum_of_losses, {"micro_batches": 2}),
    ],
)
def test_a_run_does_not_depend_on_the_order_of_independent_operations(combine, strategy):
    batches = small.vectors(5)

    def script(mesh):
        make = lambda: Heads(combine, order_of(mesh))  # noqa: E731
        return compare.on_mesh(mesh, make, batches, mode="dynamic", **strategy)

    expected = compare.on_one_device(lambda: Heads(combine), batches)
    compare.assert_same_run(simulate({"dp": 2}, script), expected)


@pytest.mark.parametrize(
    ("combine", "stage"), [(by_name, 0), (summed, 1), (into_slices, 2), (sum_of_losses, 2)]
)
def test_your_own_loop_does_not_depend_on_it_nor_on_that_of_the_parameters(combine, stage):
    batches = small.vectors(5)
    expected = plain_loop(combine, batches)

    def script(mesh):
        model = Heads(combine, order_of(mesh), registered=order_of(mesh))
        own_loop(*marked(model, mesh, stage), batches)
        for name in ("trunk", *(f"heads.{name}" for name in NAMES)):
            assert_same_model(model.get_submodule(name), expected.get_submodule(name))

    simulate({"dp": 2}, script)


REFUSED = [
    ({"dp": 2}, in_a_chain, 0),
    ({"dp": 2}, side_by_side, 0),
    ({"dp": 2}, with_dropout, 0),
    ({"dp": 2}, normalised, 0),
    ({"dp": 2}, by_name, 3),
    ({"tp": 2}, by_name, 0),
]


@pytest.mark.parametrize(("sizes", "combine", "stage"), REFUSED)
def test_exchanges_in_different_orders_raise_everywhere_and_the_remedy_works(sizes, combine, stage):
    batches = small.vectors(2)

    def script(mesh):
        model, optimizer = marked(Heads(combine, order_of(mesh)), mesh, stage)
        with pytest.raises(mw.InputError, match=r"sorted\(...\).*PYTHONHASHSEED"):
            own_loop(model, optimizer, batches)
        assert_same_model(model, Heads(combine), gradients=False)
        model.names = lambda: sorted(order_of(mesh))
        own_loop(model, optimizer, batches)
        if combine is not with_dropout:
            assert_same_model(model, expected)

    expected = plain_loop(combine, batches)
    simulate(sizes, script)


@pytest.mark.parametrize(
    ("sizes", "combine", "stage"), [*REFUSED[::2], REFUSED[-1], ({"pp": 2, "dp": 2}, by_name, 3)]
)
def test_a_run_is_right_or_raises_before_any_weight_changes(sizes, combine, stage):
    batches = small.vectors(1)
    expected = compare.on_one_device(lambda: Heads(combine), batches).weights

    def script(mesh):
        model, strategy = Heads(combine, order_of(mesh)), mw.Strategy(sharding_stage=stage)
        run = mw.distribute(
            model, compare.sgd(model), batches[0], mesh, strategy=strategy, mode="dynamic"
        )
        try:
            run(batches[0])
        except mw.InputError as error:
            assert "PYTHONHASHSEED" in str(error)
            torch.testing.assert_close(run.full_state_dict(), Heads(combine).state_dict())
        else:
            torch.testing.assert_close(run.full_state_dict(), expected)

    simulate(sizes, script)


def test_metrics_may_come_in_any_order():
    _, y = batch = small.vectors(1)[0]

    def script(mesh):
        def loss_fn(output, batch):
            metrics = {name: (batch[1] * WEIGHTS[name]).sum() for name in order_of(mesh)}
            return {"loss": small.mse(output, batch), **metrics}

        model = small.Mlp()
        run = mw.distribute(model, compare.sgd(model), batch, mesh, loss_fn=loss_fn, mode="dynamic")
        run(batch)
        torch.testing.assert_close(run.metrics, {n: (y * WEIGHTS[n]).sum() for n in NAMES})

    simulate({"dp": 2}, script)


def later_normalised(model, hidden, y):
    return (normalised if model.calls > lockstep.FIRST_STEPS + 1 else summed)(model, hidden, y)


@pytest.mark.parametrize("is_run", [False, True])
@pytest.mark.slow
def test_real_ranks_hash_differently_and_a_late_loop_over_a_set_is_caught(workers, is_run):
    def script():
        mesh, batches = mw.init_mesh(dp=2), small.vectors(lockstep.FIRST_STEPS + 2)
        assert not mesh.transport.same_everywhere(hash("left") % 1000)
        model = Heads(later_normalised, order_of(mesh))
        with warnings.catch_warnings(action="ignore"):
            if is_run:
                step = mw.distribute(model, compare.sgd(model), batches[0], mesh, mode="dynamic")
            else:
                optimizer = marked(model, mesh)[1]
                step = lambda batch: own_loop(model, optimizer, [batch])  # noqa: E731
            for batch in batches[:-1]:
                step(batch)
            with pytest.raises(mw.InputError, match="PYTHONHASHSEED"):
                step(batches[-1])
        expected = plain_loop(later_normalised, batches[:-1])
        if is_run:
            torch.testing.assert_close(step.full_state_dict(), expected.state_dict())
        else:
            assert_same_model(model, expected, gradients=False)

    workers(2).run(script)


@pytest.mark.parametrize("mode", [pytest.param("static", marks=pytest.mark.slow), "dynamic"])
def test_modern_bert_which_loops_over_a_set_trains_on_real_ranks(workers, mode):
    def make():
        from transformers import ModernBertDecoderConfig, ModernBertDecoderForCausalLM

        torch.manual_seed(0)
        ids = dict.fromkeys((f"{t}_token_id" for t in ("pad", "bos", "eos", "cls", "sep")), 0)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
        config = ModernBertDecoderConfig(vocab_size=32, num_hidden_layers=2, **sizes, **ids)
        return ModernBertDecoderForCausalLM(config)

    ids = torch.randint(1, 32, (2, 4, 8), generator=torch.Generator().manual_seed(0))
    batches = [{"input_ids": rows, "labels": rows, "use_cache": False} for rows in ids]
    compare.check({"dp": 2}, make, batches, workers, mode=mode)


def rows_differ(model, x, y, rank):
    return F.mse_loss(model(x + rank), y)


def labels_differ(model, x, y, rank):
    return F.mse_loss(model(x), y.roll(rank, 0))


def labels_of_a_plain_loss_differ(model, x, y, rank):
    return F.mse_loss(mw.unshard_dtensor(model(x)), y.roll(rank, 0))


def lengths_differ(model, x, y, rank):
    return F.mse_loss(model(x[rank:]), y[rank:])


def one_index_differs(model, x, y, rank):
    return model(x)[torch.tensor([0, 1, 2 + rank])].square().mean()


def a_number_differs(model, x, y, rank):
    return F.mse_loss(model(x), y) * (1 + rank)


@pytest.mark.parametrize(
    "loss_of",
    [
        *(rows_differ, labels_differ, labels_of_a_plain_loss_differ),
        *(lengths_differ, one_index_differs, a_number_differs),
    ],
)
@pytest.mark.parametrize("axis", ["dp", "tp"])
def test_plain_tensors_that_differ_are_caught_before_any_weight_changes(loss_of, axis):
    """On `tp` nothing is split here, so no exchange would ever show it."""

    def script(mesh):
        model, _ = mw.parallelize(small.Mlp(), None, mesh, {"dp_config": {}})
        optimizer, words = compare.sgd(model), "plain tensors and numbers|not the same on rank 1"
        with pytest.raises(mw.InputError, match=words):
            loss_of(model, *small.vectors(1)[0], mesh.rank).backward()
            optimizer.step()
        assert_same_model(model, small.Mlp(), gradients=False)

    simulate({axis: 2}, script)


@pytest.mark.parametrize("axis", ["dp", "tp"])
def test_the_first_validation_is_checked_too(axis):
    batches = small.vectors(lockstep.FIRST_STEPS + 1)
    (x, y), expected = batches[0], plain_loop(by_name, batches)

    def script(mesh):
        model = own_loop(*marked(Heads(by_name), mesh), batches)
        with torch.no_grad():
            if axis == "dp" and mesh.is_main:
                model(x[:1], y[:1]).item()
            with pytest.raises(BatchError, match="get_eval_dataloader"):
                model(x + mesh.rank, y).item()
            return model(x, y).item()

    assert simulate({axis: 2}, script) == pytest.approx([expected(x, y).item()] * 2)


def test_pieces_that_are_said_to_be_replicas_are_compared():
    def script(mesh):
        own = torch.full((3,), float(mesh.rank))
        refusal(lambda: mw.dtensor_from_local(own, mesh, [mw.Replicate()]), "Partial")
        rows = mw.dtensor_from_local(own, mesh, [mw.Shard(0)])
        refusal(lambda: mw.local_map(torch.sum, [[mw.Replicate()]])(rows), "Partial")
        return mw.local_map(torch.sum, [[mw.Partial()]])(rows).item()

    assert simulate({"dp": 2}, script) == [3.0, 3.0]


def test_one_rank_alone_may_read_a_loss_whose_terms_came_in_any_order():
    batch = small.vectors(1)[0]

    def script(mesh):
        loss = marked(Heads(sum_of_losses, order_of(mesh)), mesh)[0](*batch)
        loss.backward()
        return loss.item() if mesh.is_main else None

    assert simulate({"dp": 2}, script)[0] == pytest.approx(Heads(sum_of_losses)(*batch).item())


def test_rounding_unwritten_memory_and_the_work_of_one_rank_raise_no_alarm():
    def train(model, rank):
        optimizer = compare.sgd(model)
        for x, y in small.vectors(2):
            optimizer.zero_grad()
            output, unread = model(x * (1 + 2e-7 * rank)), torch.full((5, 6), float(rank))
            output = torch.addmm(unread, output, torch.eye(6), beta=0)
            loss = F.mse_loss(unread.clone().copy_(output), y)
            if rank == 0:
                (output.detach() * torch.rand(6)).abs()
            loss.backward()
            optimizer.step()
        return model

    def script(mesh):
        model, _ = mw.parallelize(small.Mlp(), None, mesh, {"dp_config": {}})
        assert_same_model(train(model, mesh.rank), train(small.Mlp(), 0))

    for grid in (256, 1 << 40):  # the finer one tells any two roundings apart
        with mock.patch("meshwright.dynamic.plain_inputs._GRID", grid):
            simulate({"dp": 2}, script)


def test_with_one_hash_seed_later_steps_compare_nothing():
    def script(mesh):
        model, optimizer = marked(Heads(by_name), mesh)
        own_loop(model, optimizer, small.vectors(lockstep.FIRST_STEPS))
        with mock.patch.object(mesh.transport, "largest", side_effect=AssertionError):
            own_loop(model, optimizer, small.vectors(1))
        assert not lockstep.of(mesh.transport).is_on

    simulate({"tp": 2}, script)


def train_with_trainer(mesh, same_rows):
    from support import zoo
    from transformers import Trainer, TrainingArguments

    ids = torch.randint(32, (12, 8), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row, "labels": row} for row in ids]
    torch.manual_seed(0)
    model = zoo.tiny_model()
    if mesh is None:
        batches = [{"input_ids": part, "labels": part} for part in ids.split(4)]
        return compare.on_one_device(lambda: model, batches)

    class OnOneBatch(Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_dataset, batch_size=4)

    plan = {".*(gate|up)_proj": mw.ColWiseParallel(), ".*down_proj": mw.RowWiseParallel()}
    mw.parallelize(model, None, mesh, {"mp_config": {"parallelize_plan": plan}})
    place = {"RANK": mesh.rank, "LOCAL_RANK": mesh.rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    with (
        mock.patch.dict(os.environ, {name: str(value) for name, value in place.items()}),
        tempfile.TemporaryDirectory() as folder,
    ):
        options = {"save_strategy": "no", "max_grad_norm": 0, "lr_scheduler_type": "constant"}
        arguments = TrainingArguments(
            folder, max_steps=3, per_device_train_batch_size=4, use_cpu=True, **options
        )
        kind, optimizers = OnOneBatch if same_rows else Trainer, (compare.sgd(model), None)
        kind(model, arguments, train_dataset=rows, optimizers=optimizers).train()
    return model


@pytest.mark.slow
def test_the_trainer_of_transformers_is_caught_and_the_remedy_works(workers):
    def script():
        mesh = mw.init_mesh(tp=2)
        with pytest.raises(BatchError, match=r"shape \[4, 8\].*get_train_dataloader"):
            train_with_trainer(mesh, same_rows=False)
        model = train_with_trainer(mesh, same_rows=True)
        return {name: mw.unshard_dtensor(p).detach() for name, p in model.named_parameters()}

    expected = train_with_trainer(None, True).weights
    for weights in workers(2).run(script):
        compare.assert_tensors_match(weights, {name: expected[name] for name in weights})
