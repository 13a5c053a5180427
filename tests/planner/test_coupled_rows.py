"""Losses in which rows meet keep their micro-batches, and equal one device."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from support.compare import assert_same_run, check, on_mesh
from support.small import Mlp, vectors
from support.zoo import tiny_model, token_batch
from torch import nn

import meshwright as mw
from meshwright.api.preview import preview
from meshwright.job.simulator import simulate
from meshwright.layout.mesh import Mesh

pytestmark = pytest.mark.filterwarnings("error:.*couples the rows")


def preference(output, batch):
    chosen, rejected = output.sin().sum(1).chunk(2)
    return -F.logsigmoid(chosen - rejected).mean()


def best_of_three(output, batch):
    return -output.sin().sum(1).view(-1, 3).log_softmax(1)[:, 0].mean()


def contrast(output, batch):
    a, b = F.normalize(output, dim=1), F.normalize(batch[1] + output.flip(1), dim=1)
    return F.cross_entropy(5 * a @ b.T, torch.arange(len(a)))


def root_of_a_mean(output, batch):
    return (output - batch[1]).square().mean().sqrt()


def micro_batches_of(run):
    lines = run.dist_main_program().splitlines()
    return len({line.split()[0] for line in lines if line.startswith("  [")})


LAYOUTS = [
    ({"dp": 1}, {}),
    ({"dp": 2, "tp": 2}, {"sharding_stage": 3}),
    ({"pp": 2, "dp": 2}, {"recompute": "full"}),
    ({"pp": 2}, {"schedule": "zero_bubble"}),
]


@pytest.mark.parametrize(("sizes", "options"), LAYOUTS)
@pytest.mark.parametrize("loss_fn", [preference, best_of_three, contrast, root_of_a_mean])
def test_it_keeps_its_micro_batches(loss_fn, sizes, options):
    options = {"micro_batches": 2, "look": micro_batches_of, "clip": 1.0, **options}
    records = check(sizes, Mlp, vectors(2, 12), loss_fn=loss_fn, **options)
    assert {record.seen for record in records} == {2}


@pytest.mark.parametrize(
    ("loss_fn", "passes"), [(preference, 1), (best_of_three, 1), (contrast, 2)]
)
def test_rows_that_can_share_a_micro_batch_need_no_second_pass(loss_fn, passes):
    strategy = mw.Strategy(micro_batches=4, compile=False)
    batch, mesh = vectors(1, 18 if loss_fn is best_of_three else 16)[0], Mesh.of({"dp": 1})
    (program,) = preview(Mlp(), batch, mesh, loss_fn=loss_fn, strategy=strategy).programs
    firsts = [s for s in program.steps if s.micro == 0 and getattr(s.instruction, "block", "")]
    assert [s.instruction.block for s in firsts].count("forward blocks.0") == passes


class WithTemperature(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.body, self.scale = Mlp(), nn.Parameter(torch.tensor(1.5))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x, target):
        a = self.body(self.dropout(x), target)
        return F.cross_entropy(self.scale.exp() * a @ target.T + a @ a.T, torch.arange(len(a)))


def test_a_weight_inside_the_coupled_part_is_trained():
    check({"pp": 2, "dp": 2}, WithTemperature, vectors(2, 12), micro_batches=3)


def test_both_passes_draw_the_same_dropout():
    def script(mesh, count):
        return on_mesh(mesh, lambda: WithTemperature(0.3), vectors(2, 12), micro_batches=count)

    (whole,) = simulate({"dp": 1}, lambda mesh: script(mesh, 1))
    assert_same_run(simulate({"pp": 2}, lambda mesh: script(mesh, 3)), whole)


@pytest.mark.parametrize("sizes", [{"pp": 2, "ep": 2}, {"tp": 2}])
def test_the_balance_loss_of_experts_is_exact(sizes):
    def make_model():
        return tiny_model("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)

    batches = [token_batch(8, seed=seed, padded=bool(seed)) for seed in range(2)]
    records = check(sizes, make_model, batches, micro_batches=4, look=micro_batches_of)
    assert {record.seen for record in records} == {4}


def with_a_teacher():
    teacher = tiny_model(seed=1, num_hidden_layers=4).requires_grad_(False)
    return nn.ModuleDict({"student": tiny_model(), "teacher": teacher})


def distillation(models, batch):
    with torch.no_grad():
        wanted = models["teacher"](batch["input_ids"]).logits.softmax(-1)
    return -(wanted * models["student"](batch["input_ids"]).logits.log_softmax(-1)).sum(-1).mean()


def called_twice(model, batch):
    ids = batch["input_ids"]
    chosen, rejected = (model(x).logits.log_softmax(-1)[..., 5].sum(1) for x in (ids, ids[:, 4:]))
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


@pytest.mark.filterwarnings("error:.*reads every weight")
@pytest.mark.parametrize(
    ("make_model", "forward_fn"), [(tiny_model, called_twice), (with_a_teacher, distillation)]
)
def test_each_stage_holds_a_part_of_each_model_that_is_called(make_model, forward_fn):
    batches = [token_batch(4, 12), token_batch(4, 10, seed=1)]
    options = {"forward_fn": forward_fn, "micro_batches": 2, "look": lambda run: run.plan}
    record, *_ = check({"pp": 2, "tp": 2}, make_model, batches, **options)
    rows = [row for row in record.seen.placements() if "q_proj" in row["name"]]
    assert all(len(row["ranks"]) == 2 and "shard" in row["placements"]["tp"] for row in rows)
    for model in {row["name"].partition(".")[0] for row in rows}:
        assert {row["stage"] for row in rows if row["name"].startswith(model)} == {0, 1}


class Attending(nn.Module):
    """The rows are the queries of causal attention, so each must know its place in the batch."""

    def __init__(self, keys):
        super().__init__()
        self.body, self.table, self.keys = Mlp(), nn.Parameter(torch.randn(12, 6)), keys

    def forward(self, x, target):
        rows = self.body(x)[None, None]
        keys = rows if self.keys == "rows" else self.table[None, None]
        return F.scaled_dot_product_attention(rows, keys, keys, is_causal=True).sin().mean()


@pytest.mark.parametrize("keys", ["rows", "weights"])
def test_a_causal_mask_along_the_rows_does_not_begin_anew_in_each_micro_batch(keys):
    warnings.filterwarnings("ignore", ".*couples the rows")
    check({"dp": 1}, lambda: Attending(keys), vectors(2, 12), micro_batches=2)


class WithNegatives(nn.Module):
    """Rows meet items from a tower, so the last stage has their gradient before any micro-batch."""

    def __init__(self):
        super().__init__()
        self.tower, self.body = Mlp(1, blocks=1), Mlp()

    def forward(self, x, negatives):
        both = torch.cat([self.body(x), self.tower(negatives)])
        both = F.embedding(torch.arange(len(both)).flip(0), both)
        return F.cross_entropy(0.3 * both @ both.flip(1).T, torch.arange(len(both)))


def test_a_gradient_that_precedes_the_micro_batches_reaches_an_earlier_stage():
    batches = [(x, negatives[:5]) for x, negatives in vectors(2, 8)]
    check({"pp": 2}, WithNegatives, batches, micro_batches=2)
