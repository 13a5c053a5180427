"""Faults that people have met with other libraries, where no other test has the very case."""

import pytest
import torch
from support.compare import check, sgd
from support.small import EAGER, Mlp, mse, start, vectors
from support.zoo import tiny_model, token_batch
from torch import nn

import meshwright as mw
from meshwright.job.simulator import simulate

MODES = pytest.mark.parametrize("mode", ["static", "dynamic"])


@pytest.mark.parametrize(("ranks", "dim"), [(2, 0), (2, 1), (4, 0), (4, 1)])
def test_a_weight_split_by_rows_or_by_columns_is_initialised_alike(ranks, dim):
    def script(mesh):
        layer = nn.Linear(10, 6, device="meta")
        layer.weight = mw.shard_tensor(layer.weight, mesh, [mw.Shard(dim)])
        torch.manual_seed(0)
        batch = (torch.ones(2, 10),)
        run = mw.distribute(
            layer, sgd(layer), batch, mesh, loss_fn=lambda y, _: y.sum(), strategy=EAGER
        )
        return run.full_state_dict()

    expected = simulate({"tp": 1}, script)[0]
    assert len(expected["weight"].unique()) == 60
    torch.testing.assert_close(simulate({"tp": ranks}, script)[-1], expected, rtol=0, atol=0)


@MODES
@pytest.mark.parametrize("ranks", [2, 4])
def test_a_vocabulary_that_does_not_divide_keeps_every_row(ranks, mode):
    batch, saved = token_batch(vocabulary=67), tiny_model(seed=1, vocab_size=67)

    def script(mesh):
        model = tiny_model(vocab_size=67)
        run = mw.distribute(model, sgd(model), batch, mesh, strategy=EAGER, mode=mode)
        with run.gathered() as whole:
            whole.load_state_dict(saved.state_dict())
        torch.testing.assert_close(run.full_state_dict(), saved.state_dict(), rtol=0, atol=0)
        output, expected = run.predict()(batch), saved(**batch)
        torch.testing.assert_close((output.logits, output.loss), (expected.logits, expected.loss))

    assert 66 in batch["labels"]
    simulate({"tp": ranks}, script)


@MODES
def test_a_mean_over_uneven_and_empty_shards(mode):
    def script(mesh):
        model, x = nn.PReLU(), torch.arange(12.0).view(3, 4)
        run = mw.distribute(
            model, None, x, mesh, loss_fn=lambda y, _: y.mean(), strategy=EAGER, mode=mode
        )
        return run(x).item(), run(x[:1]).item()

    assert simulate({"dp": 2}, script) == [(5.5, 1.5)] * 2


@MODES
def test_evaluation_ends_when_the_ranks_streams_differ_in_length(mode):
    data = vectors(5, rows=2)

    def script(mesh):
        run = start(mesh, sharding_stage=3, mode=mode).eval()
        loader = mw.shard_dataloader(
            data[mesh.rank :: 2], mesh, shard_dims="dp", is_dataset_splitted=True
        )
        losses = [(run(batch), len(batch[0])) for batch in loader]
        return sum(loss * rows for loss, rows in losses) / sum(rows for _, rows in losses)

    x, y = (torch.cat(column) for column in zip(*data))
    torch.testing.assert_close(simulate({"dp": 2}, script), [mse(Mlp()(x), (x, y))] * 2)


@MODES
def test_each_stage_sees_the_mask_of_the_micro_batch_in_hand(mode):
    batch = token_batch()
    documents = (torch.arange(12) >= torch.tensor([[3], [5], [8], [12]])).long()
    same = documents[:, :, None] == documents[:, None, :]
    batch["attention_mask"] = same.tril()[:, None]
    batch["position_ids"] = same.tril().sum(-1) - 1
    check({"pp": 2}, tiny_model, [batch], micro_batches=4, mode=mode)


@MODES
def test_rotary_angles_in_bf16_are_those_of_the_fp32_model(mode):
    class Rotary(nn.Linear):
        def __init__(self):
            super().__init__(8, 1)
            self.register_buffer("frequencies", 1e-4 ** torch.linspace(0, 1, 8))

        def forward(self, positions):
            angles = positions[:, None] * self.frequencies
            return {"loss": super().forward(angles.cos()).mean(), "angles": angles}

    positions = torch.arange(4096.0)

    def script(mesh):
        model, strategy = Rotary(), mw.Strategy(compile=False, precision="bf16", sharding_stage=3)
        run = mw.distribute(
            model,
            sgd(model),
            positions,
            mesh,
            loss_fn=lambda out, _: out,
            strategy=strategy,
            mode=mode,
        )
        run(positions)
        return run.metrics["angles"], run.full_state_dict()["frequencies"]

    expected = Rotary()(positions)["angles"], Rotary().frequencies
    torch.testing.assert_close(simulate({"dp": 2}, script), [expected] * 2, rtol=0, atol=0)
