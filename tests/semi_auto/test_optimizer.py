import copy
from functools import partial

import pytest
import torch
from support.eager import assert_same, assert_same_model, refusal, whole
from torch import nn
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from meshwright import Replicate, Shard
from meshwright.job.simulator import simulate

STAGES = {0: None, 1: mw.ShardingStage1(), 2: mw.ShardingStage2(), 3: mw.ShardingStage3("dp")}
OPTIMIZERS = {
    "adamw": partial(torch.optim.AdamW, lr=0.01),
    "foreach": partial(torch.optim.AdamW, lr=0.01, amsgrad=True, foreach=True),
    "fused": partial(torch.optim.AdamW, lr=0.01, fused=True),
    "nesterov": partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, foreach=True),
    "adafactor": torch.optim.Adafactor,
}


def mlp(mesh=None, width=12, dropout=0.0):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(8, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 5), nn.LayerNorm(5)
    ).double()
    model[0].unused = nn.Parameter(torch.ones(4, dtype=torch.float64))
    plan = {"0": mw.ColWiseParallel(), "3": mw.RowWiseParallel()}
    if mesh is not None:
        config = {"mp_config": {"parallelize_plan": plan}}
        if "pp" in mesh.dim_names:
            config["pp_config"] = {"split_spec": {"2": mw.SplitPoint.END}}
        mw.parallelize(model, None, mesh, config)
    return model


def loss_of(model, step):
    x = torch.arange(56.0, dtype=torch.float64).view(7, 8).mul(step + 1).sin()
    return (model(x) - x[:, :5]).square().mean()


def train(model, optimizer, steps, clip=mw.clip_grad_norm_):
    norms = []
    for step in steps:
        optimizer.zero_grad()
        for part in range(2):
            loss_of(model, 2 * step + part).backward()
        norms.append(clip(model.parameters(), 0.3).item())
        optimizer.step()
    return norms


@pytest.mark.parametrize(
    ("name", "stage"),
    [*((name, stage) for name in OPTIMIZERS for stage in (0, 3)), ("adamw", 1), ("fused", 2)],
)
def test_any_optimizer_matches_one_device(name, stage):
    def script(mesh):
        model, reference = mlp(mesh), mlp()
        optimizer = mw.shard_optimizer(OPTIMIZERS[name](model.parameters()), STAGES[stage], 2)
        plain = OPTIMIZERS[name](reference.parameters())
        expected = train(reference, plain, range(3), nn.utils.clip_grad_norm_)
        assert train(model, optimizer, range(3)) == pytest.approx(expected, rel=1e-9)
        assert_same_model(model, reference)

    simulate({"pp": 2, "dp": 2, "tp": 2} if name == "fused" else {"dp": 3, "tp": 2}, script)


def test_torchs_own_optimizer_and_clipping_need_no_preparation():
    def script(mesh):
        model, reference = mlp(mesh), mlp()
        for each in (model, reference):
            train(each, OPTIMIZERS["adamw"](each.parameters()), range(2), nn.utils.clip_grad_norm_)
        assert_same_model(model, reference)

    simulate({"dp": 2, "tp": 2}, script)


@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_holds_its_share(workers, stage):
    def script():
        mesh = mw.init_mesh(dp=2, tp=2)
        model, reference = mlp(mesh, width=400), mlp(width=400)
        optimizer = mw.shard_optimizer(OPTIMIZERS["adamw"](model.parameters()), STAGES[stage])
        train(model, optimizer, [0])
        train(reference, OPTIMIZERS["adamw"](reference.parameters()), [0], nn.utils.clip_grad_norm_)
        assert_same_model(model, reference)
        optimizer.zero_grad()
        loss_of(model, 1).backward()

        def share(tensors):
            held = sum(
                memory.nbytes() for memory in {t.to_local().untyped_storage() for t in tensors}
            )
            return held / sum(t.numel() * 8 for t in tensors)

        used = [p for p in model.parameters() if p.grad is not None]
        moments = [optimizer.state[p]["exp_avg"] for p in used]
        return share(moments), share([p.grad for p in used]), share(used)

    ideal = [0.25 if stage > kind else 0.5 for kind in range(3)]
    for shares in workers(4).run(script):
        assert shares == pytest.approx(ideal, rel=0.1)


def test_plain_parameters_start_from_rank_0_and_can_share_their_state():
    def script(mesh):
        model, reference = mlp(), mlp()
        model[0].weight.data += mesh.rank
        model[4].bias = mw.shard_tensor(model[4].bias, mesh, [])
        model.register_forward_pre_hook(lambda _, args: mw.reshard(args[0], mesh, [Shard(0)]))
        optimizer = mw.shard_optimizer(OPTIMIZERS["adamw"](model.parameters()), STAGES[1])
        train(model, optimizer, range(3))
        train(
            reference,
            OPTIMIZERS["adamw"](reference.parameters()),
            range(3),
            nn.utils.clip_grad_norm_,
        )
        assert_same_model(model, reference)
        return optimizer.state[model[0].weight]["exp_avg"].to_local().shape

    assert simulate({"dp": 2}, script) == [(6, 8)] * 2


def test_gradients_are_summed_once_a_step_in_one_collective():
    def script(mesh):
        model = mlp(mesh)
        optimizer = mw.shard_optimizer(OPTIMIZERS["adamw"](model.parameters()))
        with mw.record_collectives(mesh) as traffic:
            for step in range(3):
                loss_of(model, step).backward()
            optimizer.step()
        return [e.bytes for e in traffic if e.bytes > 8]

    assert simulate({"dp": 2, "tp": 1}, script) == [[(9 * 12 + 13 * 5 + 10) * 8]] * 2


@pytest.mark.parametrize("order", [1.0, 2.0, float("inf")])
def test_the_norm_counts_each_element_once_on_every_rank(order):
    def script(mesh):
        model, reference = mlp(mesh), mlp()
        for each in (model, reference):
            loss_of(each, 0).backward()
        expected = nn.utils.clip_grad_norm_(reference.parameters(), 0.01, order)
        torch.testing.assert_close(mw.clip_grad_norm_(model.parameters(), 0.01, order), expected)
        assert_same_model(model, reference)

    simulate({"pp": 2, "dp": 2, "tp": 2}, script)


def test_an_overflow_on_one_stage_makes_every_rank_skip_the_step(workers):
    def script():
        mesh = mw.init_mesh(pp=2, tp=2)
        model, reference = mlp(mesh), mlp()
        optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, reference)]
        mw.shard_optimizer(optimizers[0])
        scaler, scales = mw.shard_scaler(torch.amp.GradScaler("cpu", init_scale=8.0)), []
        for step in range(3):
            optimizers[0].zero_grad()
            scaler.scale(loss_of(model, step)).backward()
            if step == 1 and mesh.rank == 3:
                model[3].weight.grad.to_local()[0, 0] = torch.inf
            scaler.unscale_(optimizers[0])
            mw.clip_grad_norm_(model.parameters(), 0.3)
            scaler.step(optimizers[0])
            scaler.update()
            scales.append(scaler.get_scale())
        for step in (0, 2):
            optimizers[1].zero_grad()
            loss_of(reference, step).backward()
            nn.utils.clip_grad_norm_(reference.parameters(), 0.3)
            optimizers[1].step()
        assert_same_model(model, reference)
        return scales

    assert workers(4).run(script) == [[8.0, 4.0, 4.0]] * 4


def test_dropout_is_the_same_in_every_layout_when_recomputed_and_after_a_resume():
    def script(mesh, recompute=False, stop=None):
        model = mlp(mesh, dropout=0.4)
        if recompute:
            model[2].forward = partial(checkpoint, model[2].forward, use_reentrant=False)
        torch.manual_seed(mesh.rank)
        optimizer = mw.shard_optimizer(OPTIMIZERS["adamw"](model.parameters()))
        norms = train(model, optimizer, [0] * (stop or 3))
        if stop:
            state, model = copy.deepcopy(optimizer.state_dict()), copy.deepcopy(model)
            optimizer = mw.shard_optimizer(OPTIMIZERS["adamw"](model.parameters()), STAGES[1])
            optimizer.load_state_dict(state)
            norms += train(model, optimizer, [0] * (3 - stop))
        return norms, whole(model[0].weight)

    ((norms, weight),) = simulate({"tp": 1}, script)
    assert max(norms) > 1.02 * min(norms)
    for options in ({}, {"recompute": True}, {"stop": 1}):
        for found in simulate({"dp": 2, "tp": 3}, partial(script, **options)):
            assert found[0] == pytest.approx(norms, rel=1e-9)
            assert_same(found[1], weight)


def test_the_users_loop_draws_the_masks_of_to_static():
    x = torch.arange(56.0, dtype=torch.float64).view(7, 8).sin()

    def script(mesh, static):
        model, y = mlp(mesh, dropout=0.4), x[:, :5]
        optimizer = mw.shard_optimizer(torch.optim.SGD(model.parameters(), lr=0.1))
        if static:
            strategy = mw.Strategy(compile=False)
            run = mw.to_static(model, [(x, y)], nn.MSELoss(), optimizer, strategy)
            return [run(x, y).item() for _ in range(3)]
        losses = []
        for _ in range(3):
            optimizer.zero_grad()
            loss = nn.MSELoss()(model(x), y)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    eager, static = (simulate({"dp": 2, "tp": 2}, partial(script, static=s))[0] for s in (0, 1))
    assert eager == pytest.approx(static, rel=1e-9)


def test_random_numbers_follow_rank_0s_seed_and_agree_between_replicas():
    def script(mesh):
        x = mw.shard_tensor(torch.ones(4, 50), mesh, [Replicate(), Shard(0)])
        draws = []
        for seed in (1, 1, 2):
            torch.manual_seed(seed + 10 * mesh.rank)
            draws.append([torch.randn_like(x).tolist(), torch.multinomial(x, 3).tolist()])
        assert draws[0] == draws[1] != draws[2]
        return draws

    assert simulate({"dp": 2, "tp": 2}, script) == simulate({"dp": 1, "tp": 1}, script) * 4


def test_an_optimizer_that_would_train_the_wrong_parameters_is_refused():
    def script(mesh):
        layer = nn.Linear(3, 2)
        early = torch.optim.SGD(layer.parameters())
        twice = [mw.shard_tensor(layer.weight, mesh, [Shard(0)]) for _ in range(2)]
        refusal(lambda: mw.shard_optimizer(early), "[2, 3]", "after marking")
        refusal(lambda: mw.shard_optimizer(torch.optim.SGD(twice)), "[2, 3]", "marked twice")
        good = torch.optim.SGD(twice[:1])
        refusal(lambda: mw.shard_optimizer(good, mw.ShardingStage1), "ShardingStage1()")
        refusal(lambda: mw.shard_optimizer(good, None, 0), "gradient_accumulation_steps")
        return refusal(lambda: mw.shard_optimizer(good, STAGES[1]), "[2, 3]", "no axis 'dp'")

    assert all(simulate({"tp": 2}, script))
