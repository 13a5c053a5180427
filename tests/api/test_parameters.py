"""A run's parameters, gradients and optimizer state act as those of one device."""

import copy
import io
from functools import partial

import pytest
import torch
from support.compare import adamw, assert_tensors_match, sgd
from support.small import Mlp, mse, vectors
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, parameters_to_vector
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import meshwright as mw
from meshwright.errors import UnsupportedError
from meshwright.job.simulator import simulate

pytestmark = pytest.mark.filterwarnings("ignore:.*is not known to treat each element")

LAYOUTS = {
    "tp": ({"tp": 2}, {}),
    "pp": ({"pp": 2}, {}),
    "dp": ({"dp": 2}, {}),
    "ZeRO-1": ({"dp": 2}, {"sharding_stage": 1}),
    "ZeRO-3 and tp": ({"dp": 2, "tp": 2}, {"sharding_stage": 3}),
    "ZeRO-2 and pp": ({"pp": 2, "dp": 2}, {"sharding_stage": 2}),
}
MODES = ["static", "dynamic"]


def plain_step(model, optimizer, loss_fn=mse):
    def step(batch):
        optimizer.zero_grad()
        loss = loss_fn(model(*batch), batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def step_on(mesh, mode, options):
    strategy = mw.Strategy(compile=False, **options)

    def start(model, optimizer, loss_fn=mse):
        given = {"loss_fn": loss_fn, "strategy": strategy, "mode": mode}
        return mw.distribute(model, optimizer, vectors()[0], mesh, **given)

    return start


def assert_as_on_one_device(script, sizes, options, mode):
    """`script(start)` gives named tensors. `start(model, optimizer)` gives what takes a step."""
    expected = script(plain_step)
    found = simulate(sizes, lambda mesh: script(step_on(mesh, mode, options)))
    for each in found:
        assert {type(tensor) for tensor in each.values()} == {torch.Tensor}
        assert_tensors_match(each, expected)
        torch.testing.assert_close(each, found[0], rtol=0, atol=0)


def copies(label, tensors):
    return {f"{label} {index}": tensor.detach().clone() for index, tensor in enumerate(tensors)}


def reloaded(item):
    torch.save(item, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def with_hooks(start, register=None):
    model, seen = Mlp(), []
    optimizer, parameters = adamw(model), list(model.parameters())
    first, frozen, last = parameters[0], parameters[2].requires_grad_(False), parameters[-2]

    def before(*_):
        seen.append(clip_grad_norm_(parameters, 0.05))
        seen.append(clip_grad_norm_(optimizer.param_groups[0]["params"], 0.04, 1, foreach=True))
        seen.append(clip_grad_norm_(model.parameters(), 0.002, "inf"))
        clip_grad_value_(parameters, 0.001, foreach=True)
        old, first.grad = first.grad, first.grad - first.grad.mean(1, keepdim=True)
        last.grad.data = last.grad.data + 0.001 * last.data.flip(0)
        last.grad[1:3] *= 2
        parameters[1].grad = None
        seen.append(old.clone())

    def after(stepped, *_):
        if stepped is optimizer:
            frozen.data.lerp_(last.detach(), 0.5)
            state = optimizer.state[last]
            state["exp_avg"].mul_(state["exp_avg_sq"].max() / state["exp_avg_sq"].sum())
            state["slow"] = 0.5 * state.get("slow", 0) + last.detach()
            seen.extend([state["step"].clone(), state["slow"].clone()])

    step = start(model, optimizer)
    optimizer.register_step_pre_hook(before)
    with (register or optimizer.register_step_post_hook)(after):
        losses = [step(batch) for batch in vectors()]
    gradients = (p.grad for p in parameters if p.grad is not None)
    moments = (state["exp_avg"] for _, state in sorted(optimizer.state_dict()["state"].items()))
    return copies("item", [*losses, *seen, *parameters, *gradients, *moments])


def between_steps(start):
    model, teacher, seen = Mlp(), Mlp(1), []
    optimizer, parameters = sgd(model), list(model.parameters())
    up, bias, down = parameters[:3]
    up.is_special = True
    earlier = [*model.state_dict().values(), up.data[1:3].T]
    step = start(model, optimizer)
    average, view = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5)), down.detach().T
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert (up.shape, up.numel(), len(up), up.is_special) == ((12, 6), 72, 12, True)
    for index, batch in enumerate(vectors()):
        seen.append(step(batch))
        average.update_parameters(model)
        seen.append(torch.tensor([up.norm().item(), down.grad.abs().max().item()]))
        with torch.no_grad():
            for theirs, ours in zip(teacher.parameters(), parameters):
                theirs.lerp_(ours, 0.1)
            up.mul_(0.9)
            view[2] = 0.1
        down.data.clamp_(-0.2, 0.2)
        torch.manual_seed(index)
        nn.init.normal_(bias, std=0.1)
        backup, up.data = up.data, teacher.blocks[0].up.weight.data.clone()
        seen += [up.sum(0), parameters_to_vector(parameters)]
        up.data = backup
        if index == 0:
            early = reloaded(optimizer.state_dict())
        if index == 1:
            optimizer.load_state_dict(early)
    x = vectors()[0][0]
    seen += [average(x), copy.deepcopy(model)(x), reloaded(model)(x), teacher(x), reloaded(up)]
    return copies("item", [*seen, *parameters, view, *earlier])


@pytest.mark.parametrize("script", [with_hooks, between_steps])
@pytest.mark.parametrize(
    ("layout", "mode"),
    [
        pytest.param(layout, mode, marks=[pytest.mark.slow] * (mode != MODES[index % 2]))
        for index, layout in enumerate(LAYOUTS)
        for mode in MODES
    ],
)
def test_user_code_gets_the_one_device_tensors(script, layout, mode):
    assert_as_on_one_device(script, *LAYOUTS[layout], mode)


def test_a_global_hook_gets_them_on_real_processes(workers):
    script = partial(with_hooks, register=register_optimizer_step_post_hook)
    options = {"sharding_stage": 1}
    for found in workers(2).run(lambda: script(step_on(mw.init_mesh(dp=2), "static", options))):
        assert_tensors_match(found, script(plain_step))


class Normalised(torch.optim.SGD):
    """It looks across parameters, knows them by identity, and assigns to their data."""

    def __init__(self, model):
        super().__init__(model.parameters(), 0.1, 0.9)
        self.decays = {p: 1 - index / 100 for index, p in enumerate(model.parameters())}

    def step(self):
        clip_grad_norm_(self.param_groups[0]["params"], 0.05)
        for parameter in self.param_groups[0]["params"]:
            parameter.data = parameter.data * self.decays[parameter]
        super().step()


def with_a_wrapped_step(model):
    optimizer = torch.optim.Adafactor(model.parameters())
    step = optimizer.step
    optimizer.step = lambda: (clip_grad_norm_(model.parameters(), 0.05), step())
    return optimizer


@pytest.mark.parametrize("make_optimizer", [Normalised, with_a_wrapped_step])
@pytest.mark.parametrize(
    ("sizes", "mode"), [({"pp": 2, "tp": 2}, "static"), ({"dp": 2}, "dynamic")]
)
def test_a_step_of_the_users_own_gets_them_too(make_optimizer, sizes, mode):
    def script(start):
        model = Mlp()
        optimizer = make_optimizer(model)
        step = start(model, optimizer)
        losses = [step(batch) for batch in vectors()]
        states = (optimizer.state[p].values() for p in model.parameters())
        return copies("item", [*losses, *model.parameters(), *(t for s in states for t in s)])

    assert_as_on_one_device(script, sizes, {}, mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["meta", "bf16"])
def test_meta_and_16_bit_models_keep_their_parameter_objects(kind, mode):
    def script(mesh):
        with torch.device("meta" if kind == "meta" else "cpu"):
            model = Mlp().to(torch.float32 if kind == "meta" else torch.bfloat16)
        parameters, batch = list(model.parameters()), vectors()[0]
        parameters[0].register_hook(torch.zeros_like)
        optimizer = sgd(model)
        run = step_on(mesh, mode, {"precision": "bf16", "sharding_stage": 1})(model, optimizer)
        for held in (model.parameters(), optimizer.param_groups[0]["params"]):
            assert all(a is b for a, b in zip(held, parameters, strict=True))
        run(batch)
        assert not parameters[0].grad.any() and parameters[1].grad.any()
        with run.gathered():
            parameters[0].data.fill_(2)
        assert torch.equal(parameters[0], run.full_state_dict()["blocks.0.up.weight"].fill_(2))
        for parameter in parameters:
            parameter.data.zero_()
        torch.testing.assert_close(
            run(batch), mse(batch[0].bfloat16().float(), batch), atol=0.01, rtol=0
        )

    simulate({"dp": 2, "tp": 2}, script)


@pytest.mark.parametrize("stage", [0, 1])
def test_marked_parameters_do_so_after_to_static(stage):
    def script(mesh, model, optimizer):
        def start(*_):
            strategy = mw.Strategy(compile=False, sharding_stage=stage)
            loss = torch.nn.functional.mse_loss
            run = mw.to_static(model, None, loss, optimizer, strategy, list(vectors()[0]))
            return lambda batch: run(*batch)

        step = start() if mesh else plain_step(model, optimizer)

        def clip(*_):
            clip_grad_norm_(parameters, 0.05)

        optimizer.register_step_pre_hook(clip)
        parameters, losses = list(model.parameters()), []
        for batch in vectors():
            losses.append(step(batch))
            parameters[0].data.clamp_(-0.2, 0.2)
        return copies("item", [*losses, *parameters])

    def marked(mesh):
        model, placements = Mlp(), [mw.Replicate(), mw.Shard(0)]
        up = model.blocks[0].up
        up.weight = weight = mw.shard_tensor(up.weight, mesh, placements)
        found = script(mesh, model, sgd(model))
        assert up.weight is weight and list(weight.placements) == placements
        assert weight.to_local().shape == (6, 6)
        torch.testing.assert_close(mw.unshard_dtensor(weight), found["item 3"])
        return found

    model = Mlp()
    expected = script(None, model, sgd(model))
    for found in simulate({"dp": 2, "tp": 2}, marked):
        assert_tensors_match(found, expected)


def alone(mesh, mode):
    model, batches = Mlp(), vectors(6)
    optimizer, weight = sgd(model), model.blocks[0].up.weight
    run = step_on(mesh, mode, {"sharding_stage": 1})(model, optimizer)
    losses = [run(batch).item() for batch in batches[:4]]
    if mesh.is_main:
        assert "sharded" in repr(weight) and weight.shape == (12, 6)
    with pytest.raises(mw.InputError, match="rank 0 is about to take the norm of blocks"):
        weight.norm() if mesh.is_main else run(batches[4])

    def log(*_):
        if mesh.is_main:
            weight.grad.max()

    with (
        optimizer.register_step_pre_hook(log),
        pytest.raises(mw.InputError, match="every rank must compute"),
    ):
        run(batches[4])
    losses += [run(batch).item() for batch in batches[4:]]
    if mesh.is_main:
        weight.data.mul_(2)
    with pytest.raises(mw.InputError, match="changed in place"):
        run(batches[0])
    return losses


def test_a_read_or_a_write_on_one_rank_alone_raises_on_all(workers):
    model = Mlp()
    expected = [loss.item() for loss in map(plain_step(model, sgd(model)), vectors(6))]
    found = simulate({"dp": 2}, partial(alone, mode="dynamic"))
    found += workers(2).run(lambda: alone(mw.init_mesh(dp=2), "static"))
    assert found == [pytest.approx(expected, rel=1e-5)] * 4


def rate_in_a_tensor(optimizer, rank):
    optimizer.param_groups[0]["lr"] = torch.tensor(0.1 + rank)


def members_of_groups(optimizer, rank):
    optimizer.add_param_group({"params": optimizer.param_groups[0]["params"].pop(rank), "lr": 1})


def factor_of_a_weight(optimizer, rank):
    optimizer.param_groups[0]["params"][0].data.mul_(1 + rank)


def limit_in_a_hook(optimizer, rank):
    parameters = optimizer.param_groups[0]["params"]
    optimizer.register_step_pre_hook(lambda *_: clip_grad_value_(parameters, 0.01 + rank))


@pytest.mark.parametrize(
    "change", [rate_in_a_tensor, members_of_groups, factor_of_a_weight, limit_in_a_hook]
)
def test_ranks_that_would_update_by_different_numbers_are_stopped(change):
    def script(mesh):
        run = step_on(mesh, "static", {})(model := Mlp(), optimizer := sgd(model))
        change(optimizer, mesh.rank)
        with pytest.raises(mw.InputError, match="every rank"):
            run(vectors()[0])
        assert not run.steps

    simulate({"dp": 2}, script)


def test_dynamic_mode_refuses_to_read_a_buffer_that_was_a_view_of_a_parameter():
    def script(mesh):
        model = Mlp()
        model.scale = model.blocks[0].down.bias.detach()
        run = step_on(mesh, "dynamic", {})(model, sgd(model), lambda o, b: mse(o * model.scale, b))
        with pytest.raises(UnsupportedError, match="would not follow the training"):
            run(vectors()[0])

    simulate({"dp": 2}, script)


def test_a_weight_with_a_parametrization_can_be_read():
    def script(start):
        model = Mlp()
        up = nn.utils.parametrizations.weight_norm(model.blocks[0].up)
        start(model, sgd(model))(vectors()[0])
        return copies("item", [up.weight])

    assert_as_on_one_device(script, {"tp": 2}, {}, "static")


def test_what_shards_cannot_do_is_refused():
    def script(mesh):
        model, batch = Mlp(), vectors()[0]
        run, weight = step_on(mesh, "static", {})(model, sgd(model)), model.blocks[0].up.weight
        torch.testing.assert_close(torch.asarray(weight.data, copy=True), weight.detach().clone())
        for action, advice in [
            (lambda: weight.square().sum().backward(), "Add that term to loss_fn"),
            (lambda: weight.norm().backward(), "Add that term to loss_fn"),
            (weight.data_ptr, "no one address"),
            (lambda: weight.data.t_(), "before `distribute`"),
            (lambda: setattr(torch.ones(12, 6), "data", weight.data), "clone"),
        ]:
            with pytest.raises(UnsupportedError, match=advice):
                action()
        with pytest.raises(ValueError, match="read-only"):
            weight.detach().numpy()[0] = 0
        weight.data = shared = torch.ones(12, 6)
        shared.zero_()
        with pytest.raises(mw.InputError, match="holds only a copy"):
            run(batch)

    simulate({"tp": 2}, script)


@pytest.mark.parametrize("options", [{}, {"micro_batches": 2, "recompute": "full"}])
def test_dynamic_mode_knows_a_parameter_by_its_identity_and_its_attributes(options):
    def script(start):
        model = Mlp()
        first, second, third, *_ = model.parameters()
        fisher, ids, uses, third.strength = {first: torch.rand(12, 6)}, {id(second)}, {}, 0.3

        def loss_fn(output, batch):
            loss = mse(output, batch)
            for p in model.parameters():
                uses[p] = uses.get(p, 0) + 1
                weight = fisher.get(p, 0.2 * (id(p) in ids) + getattr(p, "strength", 0))
                loss = loss + (weight * p.square()).sum() / uses[p] * (1 + (p is first))
            return loss

        step = start(model, sgd(model), loss_fn)
        losses = [step(batch) for batch in vectors()]
        assert (uses[first], ids) == (3, {id(second)})
        return copies("item", [*losses, *model.parameters()])

    assert_as_on_one_device(script, {"dp": 2, "tp": 2}, options, "dynamic")
