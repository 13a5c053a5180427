"""ZeRO in the user's own loop sends buckets, ahead of their use or during the backward pass."""

import gc
import weakref
from collections import Counter
from functools import partial

import pytest
import torch
from support.compare import sgd
from support.eager import assert_same, assert_same_model
from support.small import Mlp, mse, vectors
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from meshwright.dynamic import buckets, lockstep
from meshwright.job.simulator import simulate

BLOCK_BYTES = 4 * (2 * 6 * 12 + 12 + 6)


@pytest.fixture(autouse=True)
def a_bucket_for_each_block(monkeypatch):
    monkeypatch.setattr(buckets, "_SMALLEST", BLOCK_BYTES)


def pair(mesh, stage, blocks=3):
    """A marked model and a plain one, each with its optimizer."""
    model, reference = Mlp(blocks=blocks), Mlp(blocks=blocks)
    config = {"dp_config": {"sharding_level": stage}}
    if "tp" in mesh.dim_names:
        plan = {".*up": mw.ColWiseParallel(), ".*down": mw.RowWiseParallel()}
        config["mp_config"] = {"parallelize_plan": plan}
    return mw.parallelize(model, sgd(model), mesh, config), (reference, sgd(reference))


def step(model, optimizer, passes=1, forward=None, set_to_none=True):
    optimizer.zero_grad(set_to_none)
    for batch in vectors(passes):
        mse((forward or Mlp.__call__)(model, batch[0]), batch).backward()
    optimizer.step()


@pytest.mark.parametrize("stage", range(4))
def test_each_block_is_one_collective_that_begins_before_the_next_block_computes(stage):
    def script(mesh):
        (model, optimizer), _ = pair(mesh, stage)
        step(model, optimizer, 2)
        seen = []

        def note(*_):
            seen.append(Counter(e.kind for e in traffic if e.bytes > 8))

        def in_both_passes(module, args, output):
            note()
            output.register_hook(note)

        model.blocks[0].down.register_forward_hook(in_both_passes)
        with mw.record_collectives(mesh) as traffic:
            step(model, optimizer, 2)
        note()
        return seen

    first_forward, first_backward, _, last_backward, in_all = simulate({"dp": 2}, script)[0]
    kind = "reduce_scatter" if stage else "all_reduce"
    assert (first_backward[kind], last_backward[kind]) == ((2, 5) if stage >= 2 else (0, 2))
    assert in_all[kind] == (6 if stage >= 2 else 3)
    assert first_forward["all_gather"] == (2 if stage == 3 else 0)
    assert in_all["all_gather"] == [0, 3, 3, 2 * (3 + 2)][stage]


@pytest.mark.parametrize("stage", range(4))
def test_steps_may_have_any_number_of_passes_and_keep_their_gradients(stage):
    def script(mesh):
        ours, theirs = pair(mesh, stage, blocks=2)
        for passes, set_to_none in (1, True), (3, True), (2, False), (3, False):
            for model, optimizer in ours, theirs:
                step(model, optimizer, passes, set_to_none=set_to_none)
            assert_same_model(ours[0], theirs[0])

    simulate({"dp": 2, "tp": 2} if stage % 2 else {"dp": 5}, script)


def test_a_hook_reads_the_whole_gradient_while_its_bucket_travels():
    def script(mesh):
        seen = {}
        for model, optimizer in pair(mesh, 2):
            later, seen[model] = model.blocks[2].up.weight, []
            read = lambda _, p=later, to=seen[model]: to.append(p.grad.clone())  # noqa: E731
            model.blocks[1].down.bias.register_post_accumulate_grad_hook(read)
            step(model, optimizer, 2)
        for ours, theirs in zip(*seen.values(), strict=True):
            assert_same(ours, theirs)

    simulate({"dp": 2}, script)


def under_autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return model(x).float()


def recomputed(model, x):
    for block in model.blocks:
        x = checkpoint(block, x, use_reentrant=False)
    return x


@pytest.mark.parametrize("forward", [under_autocast, recomputed])
def test_stage_3_fetches_buckets_for_casts_and_for_recomputation(forward):
    def script(mesh, stage):
        (model, optimizer), _ = pair(mesh, stage)
        counts = []
        for _ in range(2):
            with mw.record_collectives(mesh) as traffic:
                step(model, optimizer, forward=forward)
            counts.append(sum(e.kind == "all_gather" for e in traffic))
        return counts, [mw.unshard_dtensor(p).detach() for p in model.parameters()]

    (alone, together), weights = simulate({"dp": 2}, partial(script, stage=3))[0]
    assert alone >= 17 and together <= 8
    torch.testing.assert_close(weights, simulate({"dp": 2}, partial(script, stage=0))[0][1])


WRITES = {
    "in place": lambda weight, piece: weight.mul_(2),
    "to the piece": lambda weight, piece: piece.mul_(2),
    "a new tensor": lambda weight, piece: setattr(weight, "data", weight.data * 2),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_weight_that_was_fetched_ahead_follows_a_write_in_the_same_pass(write):
    def script(mesh):
        models, found = pair(mesh, 3), []
        for (model, optimizer), piece_of in zip(models, (mw.dtensor_to_local, lambda p: p)):
            step(model, optimizer)
            weight = model.blocks[1].up.weight

            def hook(*_, weight=weight, piece=piece_of(weight.detach())):  # noqa: B008
                WRITES[write](weight, piece)

            with torch.no_grad(), model.blocks[0].register_forward_hook(hook):
                found.append(model(vectors()[0][0]))
            step(model, optimizer)
        assert_same(*found)
        assert_same_model(models[0][0], models[1][0])

    simulate({"dp": 2}, script)


def test_one_rank_may_write_to_its_piece_between_the_passes():
    def script(mesh):
        ours, theirs = pair(mesh, 3)
        for _ in range(3):
            for model, optimizer in ours, theirs:
                step(model, optimizer)
                with torch.no_grad():
                    model(vectors()[0][0])
            theirs[0].blocks[0].up.weight.data[0] /= 2
            if mesh.is_main:
                ours[0].blocks[0].up.weight.to_local().data[0] /= 2
        assert_same_model(ours[0], theirs[0])

    simulate({"dp": 2}, script)


def test_a_model_that_is_cast_frees_its_old_weights():
    def script(mesh):
        (model, optimizer), _ = pair(mesh, 3)
        old = weakref.ref(model.blocks[0].up.weight.to_local().untyped_storage())
        model.double()
        for _ in range(2):
            step(model, optimizer, forward=lambda model, x: model(x.double()).float())
        gc.collect()
        return old() is None

    assert all(simulate({"dp": 2}, script))


@pytest.mark.parametrize("stage", range(4))
def test_gradients_that_are_kept_stay_the_same_objects(stage):
    def script(mesh):
        (model, optimizer), _ = pair(mesh, stage, blocks=1)
        step(model, optimizer)
        held = [parameter.grad for parameter in model.parameters()]
        step(model, optimizer, 2, set_to_none=False)
        return all(parameter.grad is each for parameter, each in zip(model.parameters(), held))

    assert all(simulate({"dp": 2}, script))


def test_gradients_that_are_views_of_the_users_buffer_stay_in_it():
    def script(mesh):
        ours, theirs = pair(mesh, 0, blocks=1)
        buffers = mw.shard_tensor(torch.zeros(72), mesh, []), torch.zeros(72)
        for (model, optimizer), flat in zip((ours, theirs), buffers):
            model.blocks[0].up.weight.grad = flat.view(12, 6)
            for _ in range(2):
                step(model, optimizer, 2, set_to_none=False)
        assert_same(*buffers)

    simulate({"dp": 2}, script)


@pytest.mark.parametrize("stage", [0, 1])
def test_gradients_may_begin_to_come_in_different_orders_at_any_step(stage):
    def script(mesh):
        def side_by_side(order, model, x):
            found = {n: model.blocks[n](x) for n in order}
            return found[0] * found[1].tanh()

        ours, theirs = pair(mesh, stage, blocks=2)
        for number, passes in enumerate([1] * (lockstep.FIRST_STEPS + 2) + [2, 1]):
            order = (1, 0) if mesh.rank and number > lockstep.FIRST_STEPS else (0, 1)
            for model, optimizer in ours, theirs:
                step(model, optimizer, passes, partial(side_by_side, order))
        assert_same_model(ours[0], theirs[0])

    simulate({"dp": 2}, script)


def test_between_the_passes_no_gathered_weight_is_left():
    def script(mesh):
        (model, optimizer), _ = pair(mesh, 3)
        step(model, optimizer)
        prefetcher, held = model.blocks[0].up.weight._shards.prefetched, []

        def note(*_):
            held.append(sum(bool(+bucket.left) for bucket in prefetcher._present.values()))

        for block in model.blocks:
            block.up.register_forward_hook(note)
        output = model(vectors()[0][0])
        note()
        output.sum().backward()
        note()
        return held

    assert simulate({"dp": 2}, script) == [[2, 2, 1, 0, 0]] * 2


def test_a_fused_optimizer_is_called_once_for_all_parameters():
    calls = Counter()

    class Counting(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if types:
                return NotImplemented
            calls[func.overloadpacket.__name__] += 1
            return func(*args, **(kwargs or {}))

    def script(mesh):
        model = mw.shard_layer(Mlp(), mesh)
        optimizer = mw.shard_optimizer(torch.optim.AdamW(model.parameters(), fused=True))
        with Counting():
            step(model, optimizer)

    simulate({"dp": 1}, script)
    assert calls["_fused_adamw_"] == 1
