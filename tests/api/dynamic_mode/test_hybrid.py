"""Schedules, ZeRO and recomputation in dynamic mode, alone and together."""

import random
import threading
import weakref
from collections import Counter
from datetime import timedelta
from functools import partial
from queue import SimpleQueue

import pytest
import torch
from support.compare import adamw, assert_same_run, check, on_mesh, sgd
from support.eager import refusal
from support.small import Mlp, mse, start, vectors
from support.zoo import ARCHITECTURES, tiny_model, token_batch
from torch import nn

import meshwright as mw
from meshwright.api import planning
from meshwright.backends import matmul
from meshwright.dynamic import lockstep, micro_batches
from meshwright.ir.call import Call
from meshwright.job.simulator import simulate

pytestmark = pytest.mark.filterwarnings("error:.*couples the rows")
SCHEDULES = {
    "gpipe": {"schedule": "gpipe"},
    "1f1b": {"schedule": "1f1b"},
    "interleaved": {"schedule": "interleaved", "virtual_stages": 2},
    "zero_bubble": {"schedule": "zero_bubble"},
    "zbv": {"schedule": "zbv"},
}
check_dynamic = partial(check, mode="dynamic")
slow = pytest.mark.slow


class Notes:
    """A list that every micro-batch adds to. Of a plain one, a step keeps the first one's items."""

    def __init__(self):
        self._items = SimpleQueue()

    def append(self, item):
        self._items.put(item)

    def __iter__(self):
        items = [self._items.get() for _ in range(self._items.qsize())]
        for item in items:
            self._items.put(item)
        return iter(items)


@slow
@pytest.mark.parametrize(
    ("architecture", "tied", "options"),
    [
        ("llama", True, {"sharding_stage": 1}),
        ("llama", False, {"sharding_stage": 2, "recompute": "full"}),
        ("qwen2", True, {"sharding_stage": 3, "recompute": "selective"}),
        ("qwen2", False, {"schedule": "gpipe"}),
    ],
)
def test_twenty_steps_on_eight_processes(workers, architecture, tied, options):
    check_dynamic(
        {"pp": 2, "dp": 2, "tp": 2},
        partial(tiny_model, architecture, tie_word_embeddings=tied),
        [token_batch(8, 12, seed, ragged=True) for seed in range(20)],
        workers,
        make_optimizer=adamw,
        clip=1.0,
        micro_batches=2,
        sequence_parallel=True,
        **options,
    )


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.slow
def test_each_schedule_takes_changing_lengths_and_evaluation(workers, schedule):
    batches = [token_batch(4, length, length, padded=True) for length in (8, 16, 5)]
    make_model = partial(tiny_model, num_hidden_layers=4, tie_word_embeddings=True)
    options = {"micro_batches": 4, **SCHEDULES[schedule]}
    records = check_dynamic({"pp": 2}, make_model, batches, workers, clip=0.3, **options)

    def with_evaluation():
        model, strategy, mesh = (
            make_model(),
            mw.Strategy(clip_grad_norm=0.3, **options),
            mw.init_mesh(pp=2),
        )
        run = mw.distribute(model, sgd(model), batches[0], mesh, strategy=strategy, mode="dynamic")
        return [(run.eval()(batch).item(), run.train()(batch).item()) for batch in batches]

    evaluated, trained = zip(*workers(2).run(with_evaluation)[0])
    assert list(trained) == records[0].losses
    assert evaluated == pytest.approx(trained, rel=1e-6)


@pytest.mark.parametrize(
    ("architecture", "ranks", "changes"),
    [
        pytest.param("llama", 4, {"num_attention_heads": 8, "head_dim": 8}, marks=slow),
        pytest.param("phi3", 2, {}, marks=slow),
    ],
    ids=["fewer key heads than ranks", "fused projections"],
)
def test_micro_batches_keep_heads_and_segments_apart(architecture, ranks, changes):
    make_model = partial(tiny_model, architecture, **changes)
    options = {"micro_batches": 2, "sequence_parallel": True, "recompute": "selective"}
    check_dynamic({"tp": ranks}, make_model, [token_batch(ragged=True)], **options)


def order_of_passes(sizes, blocks, **strategy):
    """For each rank, the passes through blocks in which it had numbers to work on."""

    def script(mesh):
        model, batch, passes = Mlp(blocks=blocks), vectors(rows=8)[0], Notes()
        options = {"loss_fn": mse, "mode": "dynamic", "strategy": mw.Strategy(**strategy)}
        run = mw.distribute(model, sgd(model), batch, mesh, **options)

        def note(stage, module, args, output):
            if output._local_tensor.numel():
                name = f"{'abcd'[stage]}{micro_batches.running().micro}"
                passes.append(name)
                output.register_hook(lambda _: passes.append(name.upper()))

        for stage, block in enumerate(model.blocks):
            block.up.register_forward_hook(partial(note, stage))
        run(batch)
        return " ".join(passes)

    return simulate(sizes, script)


def test_each_rank_works_in_the_order_of_the_schedule():
    """A letter is a stage, a capital its backward pass, and the digit the micro-batch."""
    order = partial(order_of_passes, {"pp": 2}, micro_batches=4)
    assert order(2, schedule="gpipe") == ["a0 a1 a2 a3 A0 A1 A2 A3", "b0 b1 b2 b3 B0 B1 B2 B3"]
    assert order(2) == ["a0 a1 A0 a2 A1 a3 A2 A3", "b0 B0 b1 B1 b2 B2 b3 B3"]
    assert order(4, **SCHEDULES["interleaved"]) == [
        "a0 a1 c0 c1 a2 C0 a3 C1 c2 A0 c3 A1 C2 C3 A2 A3",
        "b0 b1 d0 D0 d1 D1 b2 B0 b3 B1 d2 D2 d3 D3 B2 B3",
    ]


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"pp": 2, "dp": 2}, {"schedule": "zero_bubble", "sharding_stage": 3}),
        ({"pp": 2, "tp": 2}, {"schedule": "zbv", "recompute": "selective"}),
        ({"pp": 2}, {"schedule": "zero_bubble", "virtual_stages": 2}),
        ({"dp": 2}, {"schedule": "zbv", "sharding_stage": 2}),
    ],
)
def test_zero_bubble_schedules_match_one_device(sizes, options):
    make_model = partial(Mlp, blocks=4)
    check_dynamic(sizes, make_model, vectors(2, 9), loss_fn=mse, micro_batches=4, **options)


def test_a_zero_bubble_schedule_puts_off_the_weights_gradients():
    """Before the backward pass of each micro-batch: how many have had their gradients computed."""

    def script(mesh, schedule):
        model, batch, seen = Mlp(bias=False), vectors(rows=8)[0], Notes()
        strategy = mw.Strategy(schedule=schedule, micro_batches=4)
        options = {"loss_fn": mse, "mode": "dynamic", "strategy": strategy}
        run, products = mw.distribute(model, sgd(model), batch, mesh, **options), Notes()
        storage = run._updater.store.storage_of[f"blocks.{mesh.rank}.down.weight"]
        own = storage.accumulate_product
        storage.accumulate_product = lambda name, *rest: (products.append(name), own(name, *rest))

        def note(module, args, output):
            output.register_hook(lambda _: seen.append(sum("down" in name for name in products)))

        model.blocks[mesh.rank].down.register_forward_hook(note)
        run(batch)
        return list(seen), sum("down" in name for name in products)

    assert simulate({"pp": 2}, partial(script, schedule="1f1b"))[1] == ([0, 1, 2, 3], 4)
    assert simulate({"pp": 2}, partial(script, schedule="zero_bubble"))[1] == ([0, 0, 1, 2], 4)


class Overwrites(torch.autograd.Function):
    """Its backward pass writes to the gradient, and to the input of the next layer."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(doubled := 2 * x)
        return doubled

    @staticmethod
    def backward(ctx, gradient):
        ctx.saved_tensors[0].data.zero_()
        return gradient.mul_(2)


def test_a_gradient_that_is_put_off_is_not_changed_by_later_writes():
    def make_model():
        model = Mlp()
        model.blocks[1].down.register_forward_pre_hook(lambda _, args: Overwrites.apply(*args))
        model.blocks[1].up.weight.register_hook(lambda gradient: gradient * 3)
        model.blocks[0].down.weight.register_hook(lambda gradient: gradient.zero_())
        return model

    options = {"schedule": "zero_bubble", "micro_batches": 2}
    check_dynamic({"pp": 2}, make_model, vectors(2), loss_fn=mse, **options)


def test_later_steps_start_no_thread():
    def script(mesh):
        run, threads = start(mesh, mode="dynamic", micro_batches=3), Notes()
        hook = lambda *_: threads.append(threading.current_thread())  # noqa: E731
        run._spec.model.register_forward_hook(hook)
        for batch in vectors(4):
            run(batch)
        return len(set(threads))

    assert simulate({"dp": 1}, script)[0] <= 3


@pytest.mark.parametrize("schedule", [pytest.param("gpipe", marks=slow), "1f1b"])
def test_stages_work_at_the_same_time(workers, schedule, tmp_path):
    """Inside its block, each stage waits until the other is inside its own."""

    def script():
        model, batch, mesh = tiny_model(tie_word_embeddings=True), token_batch(), mw.init_mesh(pp=2)
        strategy, met = mw.Strategy(micro_batches=4, schedule=schedule), Notes()
        run = mw.distribute(model, sgd(model), batch, mesh, mode="dynamic", strategy=strategy)
        store = torch.distributed.FileStore(str(tmp_path / "store"))

        def meet(name, *_):
            store.set(f"{name} {mesh.rank}", "here")
            store.wait([f"{name} {1 - mesh.rank}"], timedelta(seconds=120))
            met.append(name)

        forward = {(0, 1): "first", (1, 0): "first"}
        backward = {(0, 2): "last", (1, 3): "last"} if schedule == "gpipe" else {}
        if schedule == "1f1b":
            backward, forward[1, 1] = {(0, 0): "last"}, "last"

        def hook(module, args, output):
            place = (mesh.rank, micro_batches.running().micro)
            if place in forward:
                meet(forward[place])
            if place in backward:
                output.register_hook(partial(meet, backward[place]))

        for _ in range(lockstep.FIRST_STEPS):  # in these, the ranks wait for each other
            run(batch)
        model.model.layers[mesh.rank].mlp.register_forward_hook(hook)
        run(batch)
        return list(met)

    assert workers(2).run(script) == [["first", "last"]] * 2


def most_activations_alive(sizes, rows, **strategy):
    """For each rank, the most of the blocks' inner results that it held at once."""

    def script(mesh):
        model, batch, seen, counts = Mlp(), vectors(rows=rows)[0], Notes(), Notes()
        options = {"loss_fn": mse, "mode": "dynamic", "strategy": mw.Strategy(**strategy)}
        run = mw.distribute(model, sgd(model), batch, mesh, **options)

        def note(module, args, output):
            seen.append((weakref.ref(output._local_tensor), output._local_tensor.numel()))
            counts.append(sum(size for alive, size in seen if alive() is not None))

        for block in model.blocks:
            block.up.register_forward_hook(note)
        run(batch)
        return max(counts) // 12

    return simulate(sizes, script)


def test_under_1f1b_live_activations_do_not_grow_with_the_micro_batches():
    for count in (4, 12):
        assert most_activations_alive({"pp": 2}, count, micro_batches=count) == [2, 1]
    assert most_activations_alive({"pp": 2}, 4, micro_batches=4, schedule="gpipe") == [4, 4]


@pytest.mark.parametrize(("how", "alive"), [("none", 2), ("selective", 1), ("full", 1)])
def test_recomputation_keeps_one_blocks_activations(how, alive):
    assert most_activations_alive({"dp": 1}, 1, recompute=how) == [alive]


def test_selective_recomputation_repeats_no_matrix_work(monkeypatch):
    names, target_with = [], Call.target_with
    monkeypatch.setattr(
        Call,
        "target_with",
        lambda call, kernel: names.append(call.name) or target_with(call, kernel),
    )
    product = matmul.product  # which a linear layer calls itself
    monkeypatch.setattr(matmul, "product", lambda *a: names.append("mm") or product(*a))
    monkeypatch.setattr("meshwright.api.distribute.choose_kernel", lambda *_: "aten")
    counts = {}
    for how in ("none", "selective", "full"):
        check_dynamic({"dp": 1}, tiny_model, [token_batch()], recompute=how)
        counts[how] = (names.count("mm"), names.count("attention"))
        names.clear()
    assert counts["none"] == counts["selective"]
    assert all(full > none > 0 for full, none in zip(counts["full"], counts["none"]))


def test_blocks_that_are_differentiated_twice_are_recomputed_twice():
    def with_gradient_penalty(model, batch):
        x = batch[0].clone().requires_grad_()
        output = model(x)
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return mse(output, batch) + slope.square().mean()

    def make_model():
        model = Mlp()
        for block in model.blocks:
            block.up, block.down = nn.Linear(6, 6), nn.Linear(6, 6)
        return model

    options = {"forward_fn": with_gradient_penalty, "micro_batches": 2, "recompute": "selective"}
    check_dynamic({"dp": 2}, make_model, vectors(2), **options)


def test_a_block_that_overwrites_its_argument_is_not_recomputed():
    def script(mesh):
        model = Mlp()
        model.blocks[1] = nn.Sequential(nn.LeakyReLU(inplace=True), nn.Linear(6, 6))
        options = {"loss_fn": mse, "mode": "dynamic", "strategy": mw.Strategy(recompute="full")}
        run = mw.distribute(model, sgd(model), vectors()[0], mesh, **options)
        return refusal(lambda: run(vectors()[0]), "blocks.1", 'recompute="none"')

    assert all(simulate({"dp": 2}, script))


@pytest.mark.parametrize(("stage", "times"), [(0, 1), (1, 1), (2, 3), (3, 3)])
def test_gradients_are_reduced_during_the_backward_pass_and_no_more_than_needed(stage, times):
    def script(mesh):
        run = start(mesh, mode="dynamic", micro_batches=3, sharding_stage=stage)
        before_block_0 = Notes()

        def reductions():
            return Counter(e.module for e in run.collectives() if e.phase == "gradients")

        def watch(module, args, output):
            output.register_hook(lambda _: before_block_0.append(reductions()))

        run._spec.model.blocks[0].down.register_forward_hook(watch)
        run(vectors(rows=12)[0])
        return list(before_block_0)[-1], reductions()

    for before_block_0, in_all in simulate({"dp": 2}, script):
        assert in_all == {"blocks.0": times, "blocks.1": times}
        assert before_block_0 == Counter({"blocks.0": times - 1, "blocks.1": times})


def test_stage_3_fetches_the_next_block_ahead_and_frees_the_last():
    def script(mesh):
        model, held = Mlp(blocks=4), []
        options = {"loss_fn": mse, "mode": "dynamic", "strategy": mw.Strategy(sharding_stage=3)}
        run = mw.distribute(model, sgd(model), vectors()[0], mesh, **options)

        def note(*_):
            storages = run._updater.store.storages
            held.append("".join(s.bucket.label[-1] for s in storages if s._weights is not None))

        def in_both_passes(module, args, output):
            note()
            output.register_hook(note)

        for block in model.blocks:
            block.up.register_forward_hook(in_both_passes)
        run(vectors()[0])
        return held

    assert simulate({"dp": 2}, script) == [["01", "12", "23", "23", "23", "12", "01", "01"]] * 2


def test_a_tied_weight_is_worked_on_where_it_is_used_and_summed_once():
    def sent(run):
        run(token_batch())
        return Counter((e.phase, e.kind) for e in run.collectives() if e.bytes > 8)

    make_model = partial(tiny_model, tie_word_embeddings=True)
    first, last = check_dynamic({"pp": 2}, make_model, [token_batch()], micro_batches=4, look=sent)
    assert first.seen == {("forward", "send"): 4, ("gradients", "all_reduce"): 1}
    assert last.seen == {("backward", "send"): 4, ("gradients", "all_reduce"): 1}


@pytest.mark.parametrize("stage", [0, 2])
def test_a_tied_weight_that_the_loss_reads_too_gets_every_gradient(stage):
    def forward(model, batch):
        return model.lm_head.weight.square().mean() + model(**batch).loss

    make_model = partial(tiny_model, tie_word_embeddings=True)
    options = {"forward_fn": forward, "micro_batches": 2, "sharding_stage": stage}
    check_dynamic({"pp": 2, "dp": 2}, make_model, [token_batch()], **options)


@slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_no_architecture_makes_its_micro_batches_meet(architecture):
    batches = [token_batch(), token_batch(3, 9, padded=True)]
    options = {"micro_batches": 2, "recompute": "selective"}
    check_dynamic({"pp": 2}, partial(tiny_model, architecture), batches, **options)


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(s, marks=slow) for s in range(3, 30))])
def test_random_meshes_and_strategies_draw_and_compute_as_one_device(seed):
    rng = random.Random(seed)
    sizes = dict(
        zip(
            ("pp", "dp", "tp"),
            rng.choice(
                [
                    (2, 3, 1),
                    (3, 1, 2),
                    (1, 4, 1),
                    (4, 1, 1),
                    (2, 1, 3),
                    (1, 2, 4),
                    (2, 2, 1),
                    (3, 2, 1),
                ]
            ),
        )
    )
    strategy = {
        "micro_batches": rng.choice([2, 3, 4]),
        "sharding_stage": rng.randrange(4),
        "sequence_parallel": rng.choice([None, False]),
        "recompute": rng.choice(["none", "selective", "full"]),
        **rng.choice(list(SCHEDULES.values())),
    }
    make_model = partial(Mlp, seed, blocks=2 * sizes["pp"], dropout=0.2)
    batches = [vectors(rows=rng.randint(1, 13))[step] for step in range(3)]
    script = partial(on_mesh, make_model=make_model, batches=batches, loss_fn=mse, clip=0.5)
    (expected,) = simulate({"dp": 1}, script)
    assert_same_run(simulate(sizes, partial(script, mode="dynamic", **strategy)), expected)


def test_a_recomputed_block_may_be_given_a_method_of_a_model_that_counts_its_calls():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(6, 6)

        def forward(self, x, activation):
            return activation(self.linear(x))

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.blocks = nn.ModuleList([Block(), Block()])
            self.register_buffer("calls", torch.zeros(()))

        def activation(self, x):
            return x.tanh()

        def forward(self, x, target):
            for block in self.blocks:
                x = block(x, self.activation)
            self.calls += 1
            return x

    check({"dp": 2}, Model, vectors(), loss_fn=mse, mode="dynamic", recompute="full")


def test_a_field_of_the_strategy_that_dynamic_mode_does_not_know_is_refused(monkeypatch):
    monkeypatch.setattr(planning, "IN_DYNAMIC_MODE", planning.IN_DYNAMIC_MODE - {"recompute"})
    with pytest.raises(mw.InputError, match="dynamic mode does not carry out recompute"):
        check({"dp": 1}, Mlp, vectors(), loss_fn=mse, mode="dynamic", recompute="full")
