"""With `bitwise=True`, every layout gives the same bits, and those are the run of one device."""

import math
from functools import partial

import pytest
import torch
from support.bits import assert_same_bits, history
from support.compare import adamw, check
from support.small import Mlp, mse, vectors
from support.zoo import tiny_model, token_batch
from torch import nn

import meshwright as mw
from meshwright.comm.transport import Collective
from meshwright.job.simulator import simulate
from meshwright.program.program import Accumulate
from meshwright.runtime.ordered_sums import start_ordered

BATCHES = [token_batch(8, 12, seed, ragged=True, padded=True) for seed in range(2)]
llama = partial(tiny_model, num_hidden_layers=4)


of_llama = partial(history, make_model=llama, batches=BATCHES)


@pytest.fixture(scope="module")
def alone():
    return simulate({"dp": 1}, of_llama)[0]


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"dp": 3}, {"sharding_stage": 2}),
        ({"pp": 2}, {"schedule": "zbv"}),
        ({"pp": 2, "dp": 2}, {"sharding_stage": 1}),
    ],
)
def test_a_layout_has_the_bits_of_one_device(alone, sizes, options):
    assert_same_bits(simulate(sizes, partial(of_llama, **options)), alone)


def test_it_is_the_run_of_the_plain_model():
    check({"pp": 2, "dp": 2}, llama, BATCHES[:2], clip=0.5, bitwise=True, micro_batches=2)


def test_each_rank_of_dp_computes_only_its_own_micro_batches():
    def products(run):
        steps = run._engine.compiled()[1].steps
        return sorted({s.micro for s in steps if isinstance(s.instruction, Accumulate)})

    records = check(
        {"dp": 3}, Mlp, vectors(1, 7), loss_fn=mse, look=products, bitwise=True, micro_batches=2
    )
    assert [record.seen for record in records] == [[0, 1], [2, 3], []]


def mlp(mesh, **options):
    return history(mesh, Mlp, vectors(3, 7), **{"task": {"loss_fn": mse}} | options)


@pytest.mark.parametrize("weight", [1e-15, 1e9])
def test_a_step_whose_gradients_are_off_the_scale_runs_again(weight):
    def scaled(output, batch):
        return mse(output, batch) * weight

    check({"dp": 2}, Mlp, vectors(1), loss_fn=scaled, bitwise=True, clip=1.0)


def test_an_overflow_in_fp16_is_skipped_alike():
    options = {"precision": "fp16", "loss_scale": 2.0**19}
    found = [simulate({"dp": dp}, partial(mlp, **options))[0] for dp in (1, 2)]
    assert math.isnan(found[0][0][0][1]) and str(found[0][0]) == str(found[1][0])


def test_sums_among_more_than_two_ranks_keep_the_order_of_the_ranks():
    check({"tp": 3}, partial(tiny_model, num_hidden_layers=1), BATCHES[:1], bitwise=True)
    terms = torch.tensor([[1e8, 1.0, 3.0, 5.0], [1.0, 1e8, 3.0, 5.0], [-1e8, -1e8, 3.0, 5.0]])

    def summed(mesh):
        collective = Collective.all_reduce((0, 1, 2), (4,))
        mesh.transport.open_groups([collective.to])
        return start_ordered(mesh.transport, collective, [terms[mesh.rank]])()[0].tolist()

    assert simulate({"tp": 3}, summed) == [[0, 0, 9, 15]] * 3


def test_a_checkpoint_goes_on_with_the_same_bits_or_says_what_has_changed(tmp_path):
    batches = [(x * size, y * size) for (x, y), size in zip(vectors(3, 8), (1, 1e-3, 1e-2))]

    def script(mesh, count, first=False):
        model, strategy = Mlp(), mw.Strategy(bitwise=True, compile=False, micro_batches=count)
        run = mw.distribute(model, adamw(model), batches[0], mesh, loss_fn=mse, strategy=strategy)
        if first:
            run(batches[0]), run(batches[1]), run.save(tmp_path)
        else:
            run.load(tmp_path)
        return run(batches[2]).item(), run.checksum(), run._updater.store.scale.used

    expected = simulate({"dp": 2}, partial(script, count=2, first=True))[0]
    assert simulate({"pp": 2}, partial(script, count=4))[0] == expected
    with pytest.warns(mw.MeshwrightWarning, match="rows in a micro-batch was 2 and is 8"):
        simulate({"dp": 1}, partial(script, count=1))


@pytest.mark.filterwarnings("error::meshwright.MeshwrightWarning")
def test_another_example_batch_is_no_other_condition(tmp_path):
    def started(rows):
        model, strategy = Mlp(), mw.Strategy(bitwise=True, compile=False, micro_batches=2)
        batch, mesh = vectors(1, rows)[0], mw.init_mesh(dp=1)
        return mw.distribute(model, adamw(model), batch, mesh, loss_fn=mse, strategy=strategy)

    (first := started(4)).save(tmp_path)
    (second := started(6)).load(tmp_path)
    assert first.checksum() == second.checksum()


def test_what_cannot_be_exact_is_refused_by_name():
    def normed():
        return nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 6))

    def start(mesh, model=Mlp, batch=vectors()[0], mode="static", **options):  # noqa: B008
        model, strategy = model(), mw.Strategy(bitwise=True, compile=False, **options)
        loss = mse if len(batch) > 1 else lambda output, batch: output.square().mean()
        return mw.distribute(
            model, adamw(model), batch, mesh, loss_fn=loss, strategy=strategy, mode=mode
        )

    for sizes, script, message in (
        ({"dp": 2}, partial(start, model=normed, batch=(torch.randn(4, 6),)), "couples the rows"),
        ({"dp": 1}, partial(start, mode="dynamic"), "does not carry out bitwise"),
        ({"dp": 1}, lambda mesh: start(mesh).accumulate(vectors(2)), "several batches in one step"),
        ({"pp": 2}, partial(start, pipeline_cuts=["blocks.0.down"]), 'Name "blocks.0"'),
    ):
        with pytest.raises(mw.InputError, match=message):
            simulate(sizes, script)
