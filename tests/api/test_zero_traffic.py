"""Over which ranks ZeRO shards, and when its exchanges are made."""

import copy
from collections import Counter
from functools import partial

import pytest
import torch
from support.compare import (
    adamw,
    assert_same_run,
    assert_tensors_match,
    check,
    on_mesh,
    on_one_device,
)
from support.zoo import tiny_model, token_batch

import meshwright as mw
from meshwright.job.simulator import simulate
from meshwright.predict import calibration
from meshwright.runtime import buckets
from meshwright.runtime.storage import Storage

MODES = pytest.mark.parametrize("mode", ["static", "dynamic"])
BATCHES = [token_batch(8, 12, seed, ragged=True) for seed in range(2)]
mixtral = partial(tiny_model, "mixtral", num_local_experts=4)
deep = partial(tiny_model, num_hidden_layers=4)


def owned(run):
    return sum(handle.numel() for handle in run._updater.handles.values())


@pytest.mark.parametrize(
    ("sizes", "make_model", "options", "parts"),
    [
        ({"dp": 2, "cp": 2}, tiny_model, {"sharding_stage": 3}, 4),
        ({"cp": 2}, tiny_model, {"sharding_stage": 1}, 2),
        ({"dp": 2, "ep": 2}, mixtral, {"sharding_stage": 2}, 4),
        ({"dp": 2, "ep": 2}, mixtral, {"sharding_stage": 3, "mode": "dynamic"}, 4),
        ({"dp": 2, "cp": 2}, tiny_model, {"sharding_stage": 1, "sharding_degree": 1}, 2),
    ],
)
def test_zero_shards_over_dp_cp_and_ep_together(sizes, make_model, options, parts):
    records = check(sizes, make_model, BATCHES, make_optimizer=adamw, look=owned, **options)
    share = sum(p.numel() for p in make_model().parameters()) / parts
    assert [record.seen for record in records] == pytest.approx([share] * len(records), rel=0.02)


def exchanges(run):
    return Counter((e.kind, e.module) for e in run.collectives() if e.axis == "dp" and e.module)


@MODES
@pytest.mark.parametrize("roomy", [True, False])
def test_a_pipeline_gathers_and_reduces_once_a_step_where_memory_allows(mode, roomy, monkeypatch):
    if not roomy:
        monkeypatch.setattr(calibration, "local_memory", lambda *_: 1 << 19)
        monkeypatch.setattr("meshwright.api.distribute.warn_if_too_large", lambda *_: None)
    options = {"sharding_stage": 3, "micro_batches": 4, "mode": mode, "look": exchanges}
    first = check({"pp": 2, "dp": 2}, deep, BATCHES[:1], **options)[0].seen
    gathers, scatters = (
        max(count for (found, _), count in first.items() if found == kind)
        for kind in ("all_gather", "reduce_scatter")
    )
    assert scatters == (1 if roomy else 4)
    assert gathers == 1 if roomy else gathers > 1


@MODES
def test_the_copies_of_a_shard_are_summed_during_the_backward_pass(mode):
    def look(run):
        return [e.kind for e in run.collectives() if e.phase == "gradients"]

    options = {"sharding_stage": 2, "sharding_degree": 2, "mode": mode, "look": look}
    kinds = check({"dp": 4}, tiny_model, BATCHES[:1], **options)[0].seen
    assert kinds[:4] == ["reduce_scatter", "reduce_scatter", "all_reduce", "reduce_scatter"]
    assert kinds.count("all_reduce") == kinds.count("reduce_scatter")


def begin(mesh, make_model=tiny_model, **options):
    model, strategy = make_model(), mw.Strategy(compile=False, **options)
    return mw.distribute(model, adamw(model), BATCHES[0], mesh, strategy=strategy)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_gathers_of_an_update_are_awaited_in_the_next_forward_pass(precision):
    def script(mesh):
        run, under_way = begin(mesh, sharding_stage=1, precision=precision), set()
        start, at_each_wait = mesh.transport.start, []

        def starting(collective, *args, **kwargs):
            wait, ticket = start(collective, *args, **kwargs), object()
            if collective.kind != "all_gather":
                return wait
            under_way.add(ticket)
            return lambda: at_each_wait.append(len(under_way)) or under_way.remove(ticket) or wait()

        mesh.transport.start = starting
        run(BATCHES[0])
        assert len(under_way) == len(run._updater.store.storages) > 2 and not at_each_wait
        run.eval()(BATCHES[1])
        assert not under_way

    simulate({"dp": 2}, script, device="cuda")


@pytest.mark.cuda
def test_an_edit_between_steps_outlasts_the_gather_that_is_under_way():
    def script(mesh):
        run = begin(mesh, sharding_stage=1)
        run(BATCHES[0])
        with torch.no_grad():
            for parameter in run._spec.model.parameters():
                parameter.clamp_(-0.01, 0.01)
        return run(BATCHES[1]).item()

    model = tiny_model()
    model.load_state_dict(on_one_device(tiny_model, BATCHES[:1], adamw).weights)
    for parameter in model.parameters():
        parameter.data.clamp_(-0.01, 0.01)
    expected = model(**BATCHES[1]).loss.item()
    assert simulate({"dp": 2}, script, device="cuda") == pytest.approx([expected] * 2, rel=1e-5)


@pytest.mark.cuda
@MODES
def test_replicas_whose_gradients_round_differently_do_not_drift(mode, monkeypatch):
    accumulate = Storage.accumulate

    def as_atomics_would(storage, name, term):
        accumulate(storage, name, term * (1 + 2e-7 * storage.bucket.rank))

    monkeypatch.setattr(Storage, "accumulate", as_atomics_would)
    options = {"mode": mode, "sequence_parallel": False, "sharding_stage": 1}
    records = simulate(
        {"dp": 2, "tp": 2},
        lambda mesh: on_mesh(mesh, tiny_model, BATCHES, **options),
        device="cuda",
    )
    assert_same_run(records, on_one_device(tiny_model, BATCHES))  # which compares replicas' bits


@pytest.mark.parametrize("sizes", [{"dp": 2, "cp": 2}, {"ep": 2}], ids=str)
def test_a_state_from_when_zero_sharded_over_dp_alone_loads(sizes, monkeypatch):
    def save(mesh):
        run = begin(mesh, mixtral, sharding_stage=1)
        run(BATCHES[0])
        state = copy.deepcopy(run.state_dict()) | {"version": 1}
        run(BATCHES[1])
        return state, run.full_state_dict()

    def load(mesh):
        run = begin(mesh, mixtral, sharding_stage=1)
        assert run.state_dict()["where"] != saved[mesh.rank][0]["where"]
        run.set_state_dict(saved[mesh.rank][0])
        run(BATCHES[1])
        return run.full_state_dict()

    with monkeypatch.context() as patch:
        patch.setattr(buckets, "peer_axes", uncached := buckets.peer_axes.__wrapped__)
        patch.setattr("meshwright.runtime.store.peer_axes", uncached)
        for axis in "EXPERT_AXIS", "CONTEXT_AXIS":
            patch.setattr(buckets, axis, "dp")
        saved = simulate(sizes, save)
    for weights in simulate(sizes, load):
        assert_tensors_match(weights, saved[0][1])
