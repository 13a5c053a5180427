"""Four real processes, joined by NCCL, against plain PyTorch on the CPU."""

import tempfile
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from support.compare import adamw, assert_same_run, on_mesh, on_one_device
from support.cuda import COMPILED, only_on_a_gpu, visible
from support.cuda_job import join, run_cases
from support.routes import check_random_routes
from support.small import Mlp, mse, start, vectors
from support.zoo import tiny_model, token_batch

import meshwright as mw
from meshwright.comm.transport import Collective
from meshwright.job.process_transport import join_job
from meshwright.train.launch.processes import launch
from meshwright.train.launch.watchdog import Watchdog

pytestmark = [pytest.mark.cuda, pytest.mark.xdist_group("nccl")]
BATCHES = [token_batch(7, 16, seed, ragged=True) for seed in range(2)]
mixtral = partial(tiny_model, "mixtral", num_local_experts=4)
tied = partial(tiny_model, tie_word_embeddings=True)
deep = partial(tiny_model, num_hidden_layers=4)
one_layer = partial(tiny_model, num_hidden_layers=1)
REPEATED = [token_batch(4, 8, seed, padded=True, ragged=True) for seed in range(5)]
INTERLEAVED = {"schedule": "interleaved", "virtual_stages": 2, "micro_batches": 2}
LAYOUTS = {
    "dp x tp, ZeRO-3": ({"dp": 2, "tp": 2}, tiny_model, {"sharding_stage": 3, "compile": COMPILED}),
    "pp x dp, ZeRO-2": ({"pp": 2, "dp": 2}, tied, {"sharding_stage": 2, "micro_batches": 2}),
    "pp x ep": ({"pp": 2, "ep": 2}, mixtral, {"micro_batches": 2, "recompute": "full"}),
    "dp x cp, ZeRO-1": ({"dp": 2, "cp": 2}, tiny_model, {"sharding_stage": 1}),
    "interleaved": ({"pp": 2, "tp": 2}, deep, INTERLEAVED),
    "dynamic, dp x tp": ({"dp": 2, "tp": 2}, tiny_model, {"mode": "dynamic", "sharding_stage": 3}),
    "dynamic, pp x ep": ({"pp": 2, "ep": 2}, mixtral, {"mode": "dynamic", "micro_batches": 2}),
}


def train(layout):
    sizes, make_model, options = LAYOUTS[layout]
    mesh = mw.init_mesh(**sizes)
    assert mesh.device.type == "cuda" and torch.distributed.get_backend() == "nccl"
    return on_mesh(mesh, make_model, BATCHES, **options)


def replayed(stage):
    mesh, options = mw.init_mesh(dp=2, tp=2), {"micro_batches": 2, "compile": COMPILED}

    def has_a_graph(run):
        return run._engine._replay._recording is not None

    return on_mesh(
        mesh,
        one_layer,
        REPEATED,
        look=has_a_graph,
        sharding_stage=stage,
        cuda_graphs=True,
        **options,
    )


def resume(folder):
    run = start(mw.init_mesh(dp=4), adamw, sharding_stage=1)
    run(vectors()[0])
    run.save(folder)
    resumed = start(mw.init_mesh(dp=2, tp=2), adamw, sharding_stage=3)
    resumed.load(folder)
    return [[each(batch).item() for batch in vectors()] for each in (run, resumed)]


def one_rank_calls_otherwise():
    """By the fifth call the others do not wait to hear from it."""
    mesh = mw.init_mesh(dp=2, tp=2)
    run, batches = start(mesh, sharding_stage=3), vectors(5)
    losses = [run(batch).item() for batch in batches[:4]]
    with pytest.raises(mw.InputError, match="the ranks make different calls"):
        run(vectors(rows=3)[0] if mesh.rank == 2 else batches[4])
    return [*losses, run(batches[4]).item()]


def stall(folder):
    """Rank 2 is late for an all-reduce, and the others wait for their GPUs."""
    transport, errors = join_job(), []
    watchdog = Watchdog(transport, 1, errors.append, folder)
    transport.largest(0)
    watchdog.expect("step 1")
    while transport.rank == 2 and not errors:
        time.sleep(0.1)
    one = torch.ones(1, device="cuda")
    transport.start(Collective.all_reduce((0, 1, 2, 3), (1,)), [one], one.dtype)()[0].item()
    while not errors:
        time.sleep(0.1)
    return str(errors[0]), (folder / "nccl-traces" / f"rank_{transport.rank}").stat().st_size


@pytest.fixture(scope="module")
def outcome():
    with tempfile.TemporaryDirectory() as name:
        cases = {
            "routes": lambda: check_random_routes(join_job(), 60),
            **{layout: partial(train, layout) for layout in LAYOUTS},
            **{f"graph {stage}": partial(replayed, stage) for stage in (1, 3)},
            "resume": partial(resume, Path(name) / "checkpoint"),
            "otherwise": one_rank_calls_otherwise,
            **({"stall": partial(stall, Path(name))} if COMPILED else {}),
        }
        found = run_cases(cases, 4, visible(4).split(","))

    def of(case):
        if isinstance(found[case], Exception):
            raise found[case]
        return found[case]

    return of


def test_any_layout_reaches_any_other(outcome):
    assert outcome("routes") == [60] * 4


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_trains_as_one_cpu_does(outcome, layout):
    assert_same_run(outcome(layout), on_one_device(LAYOUTS[layout][1], BATCHES))


@pytest.mark.parametrize("stage", [1, 3])
def test_a_cuda_graph_with_collectives_trains_as_one_cpu_does(outcome, stage):
    records = outcome(f"graph {stage}")
    assert all(record.seen for record in records)
    assert_same_run(records, on_one_device(one_layer, REPEATED))


def test_a_checkpoint_resumes_on_another_mesh(outcome):
    for unbroken, resumed in outcome("resume"):
        assert resumed == pytest.approx(unbroken, rel=1e-5)


def test_a_rank_with_another_call_stops_all_and_the_run_goes_on(outcome):
    expected = on_one_device(Mlp, vectors(5), loss_fn=mse).losses
    assert outcome("otherwise") == [pytest.approx(expected, rel=1e-5)] * 4


@only_on_a_gpu
def test_the_watchdog_blames_the_rank_that_is_late_and_not_those_that_wait(outcome):
    for message, trace_bytes in outcome("stall"):
        assert "It is held up by rank 2 on" in message and message.count("rank ") == 1
        assert trace_bytes > 0


@only_on_a_gpu
def test_two_ranks_on_one_gpu_are_told_so(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible(1))
    with pytest.raises(mw.InputError, match="several processes were started on one GPU"):
        launch(join, 2, print)
