"""Micro-batches in dynamic mode."""

import queue
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.compare import assert_same_run, check, on_mesh, on_one_device, sgd
from support.eager import refusal
from support.small import Mlp, mse, vectors
from support.zoo import VOCABULARY, tiny_model, token_batch
from torch import nn

import meshwright as mw
from meshwright.job.simulator import simulate

pytestmark = pytest.mark.filterwarnings("error::meshwright.MeshwrightWarning")
check_dynamic = partial(check, mode="dynamic")


@pytest.mark.parametrize(("sizes", "micro_batches"), [({"dp": 1}, 4), ({"dp": 2}, 2)])
def test_the_loss_is_normalised_over_the_whole_batch(sizes, micro_batches):
    batch = token_batch(4, 16)
    for row, counted in enumerate([0, 3, 9, 15]):
        batch["labels"][row, counted + 1 :] = -100
    batches = [batch, token_batch(3, 7, padded=True), token_batch(1, 5)]
    check_dynamic(sizes, tiny_model, batches, micro_batches=micro_batches)


def weight_penalty(model, batch):
    return model(*batch), sum(p.square().sum() for p in model.blocks[1].parameters())


def labels_changed_in_place(output, batch):
    labels = batch[1].argmax(1)
    labels[labels == 2] = -100
    return F.cross_entropy(output[0], labels)


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda o, b: (o[0] - b[1]).square().sum() / len(b[1]) / 9 + 0.01 * o[1],
        lambda o, b: ((o[0] - b[1]).abs() * (b[1] > 0)).sum() / (b[1] > 0).sum().clamp(min=1),
        lambda o, b: (o[0] * (b[1] - b[1].mean(0))).mean(1).square().mean(),
        lambda o, b: F.cross_entropy(o[0], b[1].argmax(1), torch.arange(6.0), label_smoothing=0.1),
        lambda o, b: (
            -F.logsigmoid(torch.sub(*torch.cat([o[0], o[0] * b[1]]).sum(1).chunk(2))).mean()
        ),
        lambda o, b: o[0][torch.arange(len(b[1])), b[1].argmax(1)].square().mean(),
        lambda o, b: o[0].square().mean() * (2 if b[1].max() > 2 else 3),
        labels_changed_in_place,
    ],
)
def test_micro_batches_change_no_kind_of_loss_and_need_not_meet(loss_fn):
    options = {"loss_fn": loss_fn, "forward_fn": weight_penalty, "sharding_stage": 3}
    check_dynamic({"pp": 2, "dp": 2}, Mlp, vectors(2, rows=7), micro_batches=3, **options)


def test_a_skip_and_a_term_of_the_loss_cross_stages():
    def forward(model, batch):
        first = model.blocks[0](batch[0])
        loss = mse(model.blocks[2](model.blocks[1](first)) + first, batch)
        loss += 0.1 * first.square().mean()
        return loss

    make_model = partial(Mlp, blocks=3)
    check_dynamic({"pp": 3}, make_model, vectors(2), forward_fn=forward, micro_batches=2)


def with_batch_norm():
    model = Mlp()
    model.blocks[0].dropout = nn.BatchNorm1d(12)
    model.blocks[0].up.bias = None
    return model


class Branching(Mlp):
    def forward(self, x, y):
        h = self.blocks[0](x)
        while h.abs().max() > 1:
            h = h / 2
        chosen = x[:, 0] > 0
        h[chosen] = h[chosen].tanh()
        return self.blocks[1](h)


@pytest.mark.parametrize(
    ("make_model", "loss_fn", "recompute"),
    [
        (with_batch_norm, mse, "none"),
        (with_batch_norm, mse, "full"),
        (Mlp, lambda output, batch: mse(output, batch).sqrt(), "none"),
        (Mlp, lambda o, _: F.cross_entropy(o @ o.T.flip(0), torch.arange(6)), "selective"),
        (Branching, mse, "none"),
    ],
    ids=["batch norm", "recomputed batch norm", "root of a mean", "contrastive", "branches"],
)
def test_code_that_couples_rows_warns_and_stays_right(make_model, loss_fn, recompute):
    options = {"loss_fn": loss_fn, "micro_batches": 2, "recompute": recompute, "sharding_stage": 2}
    with pytest.warns(mw.MeshwrightWarning, match="couples the rows"):
        check_dynamic({"pp": 2, "dp": 2}, make_model, vectors(2, rows=6), **options)


class Sometimes(Mlp):
    """The last block runs only if the batch asks for it, and counts only for the rows that do."""

    def forward(self, x, y):
        wanted, h = x[:, :1] > 5, self.blocks[1](self.blocks[0](x))
        return torch.where(wanted, self.blocks[2](h), h) if wanted.any() else h


@pytest.mark.parametrize("stage", [1, 3])
def test_a_block_that_one_row_of_one_rank_uses_gets_its_gradient(stage):
    batches = vectors(rows=8)
    batches[1][0][0, 0] = 6
    options = {"loss_fn": mse, "micro_batches": 2, "sharding_stage": stage}
    check_dynamic({"pp": 2, "dp": 2}, partial(Sometimes, blocks=3), batches, **options)


def test_means_metrics_evaluation_and_prediction():
    def terms(output, batch, mean):
        kept = batch[1] > 0
        return {
            "loss": 2 * mean(((output - batch[1]).square() * kept).sum(), kept.sum()),
            "accuracy": (output.argmax(1) == batch[1].argmax(1)).sum().float() / len(output),
            "largest": output.max(),
            "best": output.argmax(1),
        }

    batch = vectors(rows=7)[0]
    output = Mlp()(*batch).detach()
    expected = terms(output, batch, torch.div)

    def script(mesh):
        model, strategy = Mlp(), mw.Strategy(micro_batches=3)
        options = {"loss_fn": partial(terms, mean=mw.Mean), "strategy": strategy}
        run = mw.distribute(model, sgd(model), batch, mesh, mode="dynamic", **options)
        torch.testing.assert_close(run.predict()(batch), output)
        for switch in (run.eval, run.train):
            torch.testing.assert_close({"loss": switch()(batch), **run.metrics}, expected)

    simulate({"pp": 2, "dp": 2}, script)


class Remembering(Mlp):
    def __init__(self):
        super().__init__()
        self.calls, self.seen = 0, []
        self.register_buffer("steps", torch.zeros(()))
        self.register_buffer("average", torch.zeros(6))

    def forward(self, x, y):
        self.calls += 1
        self.steps += 1
        for block in self.blocks:
            x = block(x)
            self.seen.append(x)
        self.average = 0.9 * self.average + 0.1 * x.detach().mean(0)
        return (self.seen.pop() + self.seen.pop()) / self.calls / self.steps


def test_what_the_model_changes_in_itself_changes_once_a_step():
    options = {"loss_fn": mse, "micro_batches": 4, "look": lambda run: run._spec.model.calls}
    assert check_dynamic({"pp": 2}, Remembering, vectors(), **options)[0].seen == 3


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_pythons_generator_draws_once_a_step(workers, recompute):
    def make_model():
        model = Mlp()
        model.blocks[1].up.register_forward_hook(lambda _, __, output: output * random.random())
        return model

    options = {"loss_fn": mse, "micro_batches": 3, "recompute": recompute, "mode": "dynamic"}
    random.seed(0)
    expected = on_one_device(make_model, vectors(), loss_fn=mse)

    def script():
        mesh = mw.init_mesh(dp=2)
        random.seed(mesh.rank)
        return on_mesh(mesh, make_model, vectors(), **options)

    assert_same_run(workers(2).run(script), expected)


def test_marks_in_the_forward_pass_make_the_stages():
    def script(mesh):
        stages = [mesh.get_mesh_with_dim("pp", stage) for stage in range(2)]

        def make_model():
            model = Mlp()
            for block, stage in zip(model.blocks, stages):
                block.register_forward_pre_hook(
                    lambda _, args, stage=stage: mw.reshard(args[0], stage, [mw.Shard(0)])
                )
                for linear in (block.up, block.down):
                    linear.weight = mw.shard_tensor(linear.weight, stage, [mw.Replicate()])
                    linear.bias = mw.shard_tensor(linear.bias, stage, [mw.Replicate()])
            return model

        return on_mesh(mesh, make_model, vectors(), loss_fn=mse, mode="dynamic", micro_batches=2)

    expected = on_one_device(Mlp, vectors(), loss_fn=mse)
    assert_same_run(simulate({"pp": 2, "dp": 2}, script), expected)


def test_what_micro_batches_cannot_do_is_refused_and_the_run_goes_on():
    def script(mesh):
        model, batch, strategy = Mlp(blocks=3), vectors()[0], mw.Strategy(micro_batches=4)
        options = {"loss_fn": mse, "mode": "dynamic", "strategy": strategy}
        run = mw.distribute(model, sgd(model), batch, mesh, **options)
        blocks, outside = model.blocks, queue.LifoQueue()  # no snapshot covers a queue
        with (
            blocks[0].register_forward_hook(lambda *args: outside.put(args[2])),
            blocks[2].register_forward_hook(lambda *args: args[2] + outside.get()),
        ):
            refusal(lambda: run(batch), "another micro-batch", "micro_batches=1")
        calls = queue.Queue()
        with blocks[1].register_forward_hook(lambda *args: mw.dtensor_to_local(args[2])):
            refusal(lambda: run(batch), "dtensor_to_local", "micro_batches=1")

        def only_at_first(module, args, output):
            calls.put(module)
            return output / output.max().item() if calls.qsize() == 1 else output

        with blocks[1].register_forward_hook(only_at_first):
            refusal(lambda: run(batch), "different paths")
        with blocks[1].register_forward_hook(
            lambda *args: args[2] * (calls.put(0) or calls.qsize() / 8)
        ):
            refusal(lambda: run(batch), "different numbers")
        noise = partial(torch.rand, 6, generator=torch.Generator())
        with blocks[1].register_forward_hook(lambda *args: args[2] + noise()):
            refusal(lambda: run(batch), "generator=")
        return run(batch).item()

    expected = on_one_device(partial(Mlp, blocks=3), vectors(1), loss_fn=mse).losses
    assert simulate({"pp": 3}, script) == pytest.approx(expected * 3, rel=1e-5)


def test_a_bad_label_in_the_last_micro_batch_raises_on_every_rank():
    def script(mesh):
        model, bad, strategy = tiny_model(), token_batch(), mw.Strategy(micro_batches=4)
        run = mw.distribute(model, sgd(model), bad, mesh, mode="dynamic", strategy=strategy)
        bad["labels"][3, 5] = VOCABULARY
        refusal(lambda: run(bad), f"outside the {VOCABULARY} classes")
        return run(token_batch()).item()

    expected = tiny_model()(**token_batch()).loss.item()
    assert simulate({"pp": 2}, script) == pytest.approx([expected] * 2, rel=1e-5)
