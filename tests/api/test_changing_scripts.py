"""Each call is the script as it stands then, in both modes."""

import copy
import functools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.compare import assert_tensors_match, sgd
from support.scripts import check_script, new_script, rows, trained
from support.zoo import tiny_model, token_batch
from torch import nn
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from meshwright.job.simulator import simulate

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")
MODES = ["static", "dynamic"]
CHANGES, ANNEALED, KEEPING, OF_PARAMETERS = {}, {}, {}, {}


def among(*tables):
    def enter(change):
        for table in tables:
            table[change.__name__] = change
        return change

    return enter


def at(step, action):
    return lambda now: action() if now == step else None


class Scaled(nn.Module):
    def __init__(self, function=lambda module, x: x if module.scale is None else x * module.scale):
        super().__init__()
        self.scale, self.function = None, function

    def forward(self, x):
        return self.function(self, x)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.strength * gradient, None


def annealed(script, function):
    """The activation becomes `function(x, number)`, and the number changes in every step."""
    script.model[1] = Scaled(lambda module, x: function(x, module.scale))
    script.model[1].scale = 0.1
    script.before = lambda step: setattr(script.model[1], "scale", 0.1 * (step + 1))


@among(CHANGES, ANNEALED)
def weight_in_a_dict(script):
    weights = {"size": 0.0}
    script.extra = lambda output: weights["size"] * output.square().mean()
    script.before = lambda step: weights.update(size=0.5 * step)


@among(CHANGES, ANNEALED)
def delta_of_a_criterion(script):
    script.criterion = nn.HuberLoss()
    script.before = lambda step: setattr(script.criterion, "delta", 1.0 / (step + 1))


@among(CHANGES, ANNEALED)
def learning_rate_of_the_optimizer(script):
    script.extra = lambda output: script.optimizer.param_groups[0]["lr"] * output.abs().mean()
    script.before = lambda step: script.optimizer.param_groups[0].update(lr=0.1 / (step + 1))


@among(CHANGES, ANNEALED)
def counter_in_the_loss(script):
    def extra(output):
        script.seen.append(len(script.seen))
        return output.mean() * len(script.seen)

    script.extra = extra


@among(CHANGES, ANNEALED)
def gradient_reversal(script):
    annealed(script, lambda x, strength: Reversed.apply(x.tanh(), strength))


class ScaledInPlace(torch.autograd.Function):
    @staticmethod
    def forward(x, gate, factor=2.0):
        return x.mul_(factor), gate + 1

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_dirty(inputs[0])
        ctx.factor = inputs[2]

    @staticmethod
    def backward(ctx, of_x, of_gate):
        return of_x / ctx.factor, 3 * of_gate, None


@among(CHANGES)
def function_bound_before_the_run(script, apply=ScaledInPlace.apply):
    with_a_gate(script, lambda x, gate: torch.mul(*apply(x.sin() + 1, gate)) / 16)


@among(CHANGES, ANNEALED)
def hook_on_an_activation(script):
    def hooked(x, scale):
        x.register_hook(lambda gradient: gradient * scale)
        return x.tanh()

    annealed(script, hooked)


@among(CHANGES, ANNEALED)
def number_under_a_checkpoint(script):
    annealed(script, lambda x, n: checkpoint(lambda y: (y * n).sin(), x, use_reentrant=False))


@among(CHANGES, ANNEALED)
def number_under_a_reentrant_checkpoint(script):
    annealed(script, lambda x, n: checkpoint(lambda y: (y * n).sin(), x, use_reentrant=True))


@among(CHANGES, ANNEALED)
def array_from_numpy(script):
    annealed(script, lambda x, n: x * torch.from_numpy(np.linspace(0, n, 32, dtype="f")))


@among(CHANGES, ANNEALED)
def tensor_read_as_a_number(script):
    weight = torch.ones(())
    script.extra = lambda output: output.mean() * weight.item()
    script.before = lambda step: weight.fill_(step)


@among(CHANGES, ANNEALED)
def hook_on_a_parameter(script):
    factor = SimpleNamespace(now=1.0)
    script.model[0].weight.register_hook(lambda gradient: gradient * factor.now)
    script.before = lambda step: setattr(factor, "now", step + 1.0)


@among(CHANGES, ANNEALED)
def distance_function_of_a_loss(script):
    def distance(a, b):
        return (a - b).square().sum(-1) * script.scale

    loss = nn.TripletMarginWithDistanceLoss(distance_function=distance)
    script.extra, script.scale = lambda y: loss(y, y.flip(1), y.roll(1, 1)), 0.1
    script.before = lambda step: setattr(script, "scale", 0.1 * (step + 1))


@among(CHANGES)
def number_that_decides_a_branch(script):
    annealed(script, lambda x, n: x.tanh() if torch.tensor(n) > 0.25 else x.relu())


@among(CHANGES)
def attribute_that_was_none(script):
    script.model.append(Scaled())
    script.before = at(2, lambda: setattr(script.model[3], "scale", 3.0))


@among(CHANGES)
def forward_hook_added_and_removed(script):
    handles = []

    def before(step):
        if step == 2:
            handles.append(script.model[0].register_forward_hook(lambda m, x, y: y * 2))
        elif handles:
            handles.pop().remove()

    script.before = before


@among(CHANGES)
def backward_hook_added(script):
    def double(module, of_inputs, of_outputs):
        return (of_inputs[0] * 2,)

    script.before = at(2, lambda: script.model[2].register_full_backward_hook(double))


@among(CHANGES)
def parameter_hook_added(script):
    weight = script.model[0].weight
    script.before = at(2, lambda: weight.register_hook(lambda gradient: gradient * 3))


@among(CHANGES)
def parameter_hook_installed_on_first_use(script):
    def hooking(module, x):
        if module.scale is None:
            module.scale = script.model[2].weight.register_hook(lambda gradient: gradient * 3)
        return x.tanh()

    script.model[1] = Scaled(hooking)


def in_forward(script, action):
    """`action(step)` is called between the two layers."""

    def acting(module, x):
        module.scale = 0 if module.scale is None else module.scale + 1
        action(module.scale)
        return x.tanh()

    script.model[1] = Scaled(acting)


@among(CHANGES, OF_PARAMETERS)
def parameter_hook_replaced_in_every_step(script):
    def rehook(step):
        while handles:
            handles.pop().remove()
        handles.append(script.model[2].weight.register_hook(lambda g: g.clamp(max=step / 100)))

    handles = []
    in_forward(script, rehook)


@among(CHANGES, OF_PARAMETERS)
def parameter_frozen_in_forward(script):
    in_forward(script, at(1, lambda: script.model[2].weight.requires_grad_(False)))


@among(CHANGES, OF_PARAMETERS)
def layer_frozen_for_one_term(script):
    def extra(output):
        term = script.model[2].requires_grad_(False)(output.repeat(1, 4)).square().mean()
        script.model[2].requires_grad_(True)
        return term

    script.extra = extra


@among(CHANGES, OF_PARAMETERS)
def optimizer_state_read_by_the_loss(script):
    def extra(output):
        states = [(p, script.optimizer.state.get(p)) for p in script.model.parameters()]
        return sum((state["momentum_buffer"] * p).sum() for p, state in states if state)

    script.extra = extra
    script.before = lambda step: script.optimizer.param_groups[0].update(momentum=0.9)


def with_a_gate(script, function):
    script.model[1] = Scaled(lambda module, x: function(x, module.gate))
    script.model[1].gate = nn.Parameter(torch.ones(32))


@among(CHANGES, OF_PARAMETERS)
def scripted_function_of_a_parameter(script):
    unit = torch.jit.CompilationUnit("def f(x, g):\n    return (x * g + g).tanh() * x.sigmoid()\n")
    with_a_gate(script, unit.f)


@among(CHANGES)
def vmap_over_a_parameter(script):
    with_a_gate(script, lambda x, gate: torch.vmap(lambda row: (row * gate).tanh())(x))


@among(CHANGES)
def traced_teacher_that_changes(script):
    teacher = torch.jit.trace(nn.Sequential(nn.Linear(8, 8), nn.Tanh()), torch.ones(2, 8))
    script.extra = lambda output: teacher(output).square().mean()
    script.before = lambda step: next(teacher.parameters()).data.mul_(0.9)


@among(CHANGES, ANNEALED)
def number_from_a_generator(script):
    weights = (0.1 * n for n in range(1, 100))
    script.extra = lambda output: output.mean() * next(weights)


@among(CHANGES)
def buffer_written_through_an_earlier_reference(script):
    script.model.append(Scaled())
    script.model[3].scale = (weights := torch.ones(2, 8))[0]
    script.before = lambda step: weights.mul_(1.1)


@among(CHANGES)
def activation_swapped(script):
    script.before = at(2, lambda: script.model.__setitem__(1, nn.Tanh()))


@among(CHANGES)
def forward_patched(script):
    script.before = at(2, lambda: setattr(script.model[1], "forward", F.silu))


@among(CHANGES)
def teacher_rebound(script):
    teachers = [nn.Linear(8, 8), nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.Tanh())]
    script.extra = lambda output: F.mse_loss(output, script.teacher(output.detach()))
    script.teacher = teachers[0]
    script.before = lambda step: setattr(script, "teacher", teachers[step % 3])


@among(CHANGES)
def scripted_function(script):
    unit = torch.jit.CompilationUnit("def f(x, n: float):\n    return torch.tanh(x * n)\n")
    annealed(script, unit.f)


@among(CHANGES, KEEPING)
def tensor_kept_from_the_last_step(script):
    def mixed(module, x):
        before, module.scale = module.scale, x.detach().mean(0)
        return x.tanh() if before is None else x.tanh() + before

    script.model[1] = Scaled(mixed)


@among(CHANGES, KEEPING)
def state_detached_in_the_next_step(script):
    def recurrent(module, x):
        module.scale = x.tanh() if module.scale is None else (x + module.scale.detach()).tanh()
        return module.scale

    script.model[1] = Scaled(recurrent)


@among(CHANGES, KEEPING)
def table_cached_on_first_use(script):
    def shifted(module, x):
        if module.scale is None:
            module.scale = torch.arange(32.0).cos()
        return (x + module.scale).tanh()

    script.model[1] = Scaled(shifted)


@among(CHANGES, KEEPING)
def hooks_that_log(script):
    def log(module, inputs, output):
        script.seen.append(output.detach().mean())
        output.register_hook(lambda gradient: script.seen.append(gradient.square().sum()))

    script.model[0].register_forward_hook(log)


@among(CHANGES, KEEPING)
def tensor_outside_changed_in_place(script):
    script.seen.append(centre := torch.zeros(8))

    def extra(output):
        centre.lerp_(output.detach().mean(0), 0.5)
        return (output - centre).square().mean()

    script.extra = extra


@among(CHANGES, KEEPING)
def table_in_an_lru_cache(script):
    table = functools.lru_cache(lambda size: {"angles": torch.arange(float(size)).cos()})
    script.model[1] = Scaled(lambda module, x: (x + table(32)["angles"]).tanh())


@among(KEEPING)
def buffer_replaced(script):
    def centred(module, x):
        module.centre = 0.5 * module.centre + 0.5 * x.detach().mean(0)
        return x.tanh() - module.centre

    script.model[1] = Scaled(centred)
    script.model[1].register_buffer("centre", torch.zeros(32))


@pytest.mark.parametrize("name", CHANGES | KEEPING)
@pytest.mark.parametrize("mode", MODES)
def test_a_changing_script_gives_plain_pytorchs_run(name, mode):
    record = check_script((CHANGES | KEEPING)[name], {"dp": 2}, mode)
    if mode == "static" and name in ANNEALED:
        assert record.captures == 2


@pytest.mark.parametrize(
    "name", ["delta_of_a_criterion", "gradient_reversal", "hooks_that_log", "teacher_rebound"]
)
def test_changes_reach_every_stage_and_micro_batch(name):
    check_script(CHANGES[name], {"pp": 2, "tp": 2}, micro_batches=2)


@pytest.mark.parametrize("name", OF_PARAMETERS)
def test_what_a_repeated_forward_pass_does_to_parameters_happens_once(name):
    options = {"micro_batches": 2, "recompute": "full", "sharding_stage": 1}
    check_script(OF_PARAMETERS[name], {"dp": 2}, "dynamic", **options)


@pytest.mark.parametrize("mode", MODES)
def test_a_parameter_says_that_it_requires_a_gradient_also_where_it_gets_none(mode):
    def script(mesh=None):
        own = new_script()
        own.optimizer = torch.optim.SGD(own.model[0].parameters(), 0.1)
        own.extra = lambda y: sum(
            p.square().sum() for p in own.model.parameters() if p.requires_grad
        )
        if mesh is None:
            return [trained(own, rows(1)).losses[0] for _ in range(2)]
        first = (run := started(own, mesh, mode))(rows()[0])
        with torch.no_grad():
            return [first, run(rows()[0])]

    torch.testing.assert_close(simulate({"dp": 2}, script), [script()] * 2)


def unfreezing(script):
    weight = script.model[2].weight.requires_grad_(False)
    in_forward(script, at(1, weight.requires_grad_))


def hooking_the_sum(script):
    in_forward(script, at(1, lambda: script.model[2].bias.register_post_accumulate_grad_hook(id)))


def scripting(script):
    script.model[0] = torch.jit.script(script.model[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (unfreezing, "2.weight began to require a gradient"),
        (hooking_the_sum, "register_post_accumulate_grad_hook"),
        (scripting, "0 is a TorchScript module"),
    ],
)
@pytest.mark.parametrize("mode", MODES)
def test_what_neither_mode_can_follow_is_refused(change, message, mode):
    with pytest.raises(mw.InputError, match=message):
        simulate({"dp": 2}, lambda mesh: trained(new_script(change), rows(3), mesh, mode))


def test_a_scripted_function_with_a_backward_pass_of_its_own_is_refused():
    unit = torch.jit.CompilationUnit(
        "def f(g):\n    return ((g * g + g).tanh() * g.sigmoid()).exp()\n"
    )

    def change(script):
        with_a_gate(script, lambda x, gate: x * unit.f(gate))

    with pytest.raises(mw.InputError, match="PYTORCH_JIT=0"):
        check_script(change, {"dp": 1})


@pytest.mark.slow
def test_a_compiled_program_takes_a_changing_number(workers):
    def script():
        mesh = mw.init_mesh(dp=2)
        return vars(trained(new_script(delta_of_a_criterion), rows(), mesh, compile=True))

    expected = trained(new_script(delta_of_a_criterion), rows())
    for found in workers(2).run(script):
        torch.testing.assert_close(found["losses"], expected.losses)
        assert found["captures"] == 2


def test_a_step_computes_nothing_for_tensors_that_only_garbage_holds():
    def with_a_cycle(x, number):
        cycle = [checkpoint(lambda y: (y * number).sin().cos(), x, use_reentrant=False)]
        cycle.append(cycle)
        return cycle[0]

    def script(mesh):
        run = started(new_script(lambda own: annealed(own, with_a_cycle)), mesh, "static")
        for batch in rows():
            run(batch)
        assert run._engine.captures == 1
        assert "kept" not in run.serial_main_program()

    simulate({"dp": 1}, script)


def test_numbers_in_many_layers_become_inputs_at_once():
    def change(script):
        weights = [0.5]
        script.model[1] = nn.Sequential(*(Scaled(lambda _, x: x * weights[0]) for _ in range(5)))
        script.before = lambda step: weights.__setitem__(0, 0.5 + step / 8)

    assert check_script(change, {"dp": 1}).captures == 2


@pytest.mark.parametrize("mode", MODES)
def test_pythons_random_numbers_are_rank_0s(mode):
    def change(script):
        script.extra = lambda y: y.mean() * random.random() if np.random.rand() < 0.5 else 0

    def script(mesh=None):
        random.seed(mesh.rank if mesh else 0)
        np.random.seed(mesh.rank if mesh else 0)
        return trained(new_script(change), rows(), mesh, mode).losses

    torch.testing.assert_close(simulate({"dp": 1}, script)[0], script())


@pytest.mark.own_captures
def test_a_number_that_differs_between_ranks_is_refused():
    def script(mesh):
        def change(script):
            annealed(script, torch.mul)
            script.before = lambda n: setattr(
                script.model[1], "scale", n + (n > 3) * mesh.rank + 0.1
            )

        with pytest.raises(mw.InputError, match="differs between ranks 0 and 1"):
            trained(new_script(change), rows(), mesh)

    simulate({"dp": 2}, script)


@pytest.mark.parametrize("mode", MODES)
def test_a_field_of_the_config_and_hidden_states_at_new_lengths(mode):
    batches = [token_batch(length=length) for length in (8, 10, 12, 12)]

    def script(mesh=None):
        model, counts, losses = tiny_model(), [], []
        optimizer = sgd(model)

        def loss_fn(output, batch):
            counts.append(len(output.hidden_states or ()))
            return output.loss + (output.hidden_states[2].square().mean() if counts[-1] else 0)

        def run(batch):
            optimizer.zero_grad()
            (loss := loss_fn(model(**batch), batch)).backward()
            optimizer.step()
            return loss

        model.config.output_hidden_states = True
        if mesh is not None:
            mw.search(model, batches[0], 2, hardware="h100", loss_fn=loss_fn)
            options = {"loss_fn": loss_fn, "mode": mode, "strategy": mw.Strategy(compile=False)}
            run = mw.distribute(model, optimizer, batches[0], mesh, **options)
        for step, batch in enumerate(batches):
            model.config.output_hidden_states = step < 3
            losses.append(run(batch).detach())
        return counts, losses

    expected = script()
    assert expected[0] == [3, 3, 3, 0]
    torch.testing.assert_close(simulate({"dp": 1}, script)[0], expected)


def started(script, mesh, mode, **strategy):
    return mw.distribute(
        script.model,
        script.optimizer,
        rows()[0],
        mesh,
        loss_fn=script.loss_fn,
        forward_fn=lambda model, batch: model(batch[0]),
        strategy=mw.Strategy(compile=False, **strategy),
        mode=mode,
    )


@pytest.mark.parametrize("mode", MODES)
def test_other_parameters_are_refused_until_the_old_ones_are_back(mode):
    def script(mesh):
        run = started(own := new_script(), mesh, mode)
        losses, head = [run(rows()[0])], own.model[2]
        for other, cause in (
            (nn.Linear(32, 8), "2.bias has been replaced"),
            (nn.Identity(), "lost its parameter 2.bias"),
            (nn.Sequential(head), "new parameter 2.0.bias"),
        ):
            own.model[2] = other
            with pytest.raises(mw.InputError, match=cause):
                run(rows()[1])
        own.model[2] = head
        return torch.stack([*losses, run(rows()[1])])

    expected = trained(new_script(), rows()[:2]).losses
    torch.testing.assert_close(simulate({"tp": 2}, script), [expected] * 2)


@pytest.mark.parametrize("without_gradients", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("mode", MODES)
def test_the_usual_validation_loop_changes_nothing(mode, without_gradients):
    def normed(script):
        script.model.insert(1, nn.BatchNorm1d(32))

    def script(mesh):
        run, losses = started(own := new_script(normed), mesh, mode), []
        for batch in rows(3):
            run(batch)
            own.model.eval()
            with without_gradients():
                losses.append(run([tensor.clone() for tensor in rows()[4]]))
            own.model.train()
        return losses, run.steps, run.full_state_dict()

    plain, expected = new_script(normed), []
    for batch in rows(3):
        trained(plain, [batch])
        model = copy.deepcopy(plain.model).eval()
        expected.append(plain.loss_fn(model(rows()[4][0]), rows()[4]).detach())
    for losses, steps, weights in simulate({"dp": 2}, script):
        assert steps == 3
        torch.testing.assert_close(losses, expected)
        assert_tensors_match(weights, plain.model.state_dict())


@pytest.mark.parametrize("options", [{}, {"mode": "dynamic", "micro_batches": 2}])
def test_inference_mode_takes_no_step_and_its_tensors_can_be_written_to(options, tmp_path):
    def script(mesh):
        def extra(output):
            for total in own.seen:
                total += output.detach().sum()
            return 0

        (own := new_script()).extra = extra
        own.optimizer.param_groups[0]["momentum"] = 0.9
        run = started(own, mesh, **{"mode": "static"} | options)
        run(rows()[0])
        with torch.inference_mode(), torch.enable_grad():
            own.seen.append(torch.ones(()))
            run(rows()[1])
            run.save(tmp_path)
            run.load(tmp_path)
        return own.seen.pop().clone(), run(rows()[1]), run.steps

    trained(plain := new_script(), rows(1))
    output = plain.model(rows()[1][0]).detach()
    expected = 1 + output.sum(), plain.loss_fn(output, rows()[1]), 2
    torch.testing.assert_close(simulate({"dp": 2}, script), [expected] * 2)


@pytest.mark.parametrize("mode", MODES)
def test_torchs_encoder_is_validated_on_padded_rows(mode):
    class Encoder(nn.TransformerEncoder):
        def forward(self, x):
            padded = (torch.arange(4) > 2).expand(8, 4)
            return super().forward(x.view(8, 4, 8), None, padded)[:, :3].mean(1)

    def change(script):
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        script.model[2] = Encoder(layer, 1).eval()

    with torch.no_grad():
        found = simulate({"dp": 1}, lambda mesh: trained(new_script(change), rows(1), mesh, mode))
    torch.testing.assert_close(found[0].losses, trained(new_script(change), rows(1)).losses)


@pytest.mark.parametrize("mode", MODES)
def test_a_write_to_the_batch_reaches_the_callers_tensor(mode):
    def script(mesh=None):
        def loss_fn(output, batch):
            batch[1].lerp_(output.detach(), 0.5)
            batch[2].add_(1)
            return F.mse_loss(output, batch[1]) * batch[2].clone()

        (own := new_script()).loss_fn = loss_fn
        batch = (*(tensor.clone() for tensor in rows()[0]), torch.zeros(()))
        return trained(own, [batch] * 3, mesh, mode, micro_batches=2).losses, batch

    torch.testing.assert_close(simulate({"dp": 2}, script), [script()] * 2)


@pytest.mark.parametrize("mode", MODES)
def test_a_tensor_of_the_model_may_be_dropped(mode, tmp_path):
    def change(script):
        script.model.append(Scaled())
        script.model[3].scale, script.model.unused = torch.full((8,), 2.0), torch.ones(2)

    def script(mesh):
        run = started(own := new_script(change), mesh, mode)
        own.model[3].scale = None
        del own.model.unused
        run.save(tmp_path)
        with run.gathered():
            pass
        return run(rows()[0])

    expected = trained(new_script(), rows(1)).losses[0]
    torch.testing.assert_close(simulate({"dp": 2}, script), [expected] * 2)


def test_without_gradients_dropout_follows_the_model_and_draws_anew():
    def losses_in(mode):
        def script(mesh):
            run = started(new_script(lambda s: s.model.insert(2, nn.Dropout())), mesh, mode)
            with torch.no_grad():
                return [run(rows()[0]).item() for _ in range(3)]

        return simulate({"dp": 1}, script)[0]

    assert len(set(losses := losses_in("static"))) == 3
    assert losses == pytest.approx(losses_in("dynamic"))


@pytest.mark.parametrize("mode", MODES)
def test_a_call_under_autocast_is_refused(mode):
    def script(mesh):
        run = started(new_script(), mesh, mode)
        with torch.autocast("cpu"), pytest.raises(mw.InputError, match='precision="bf16"'):
            run(rows()[0])

    simulate({"dp": 1}, script)


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("mode", MODES)
def test_a_second_optimizer_steps_as_on_one_device_or_is_stopped(mode, inside):
    def script(mesh=None):
        own = new_script()
        scale = own.model[2].bias if inside else nn.Parameter(torch.ones(8))
        own.extra, other = lambda y: (y * scale).square().mean(), torch.optim.SGD([scale], 0.1)
        own.optimizer = torch.optim.SGD(own.model[0].parameters(), 0.1)
        own.before = lambda step: step and (other.step(), other.zero_grad())
        return trained(own, rows(3), mesh, mode).losses

    if inside or mode == "static":
        with pytest.raises(mw.InputError, match="this SGD has no gradient"):
            simulate({"dp": 2}, script)
    else:
        torch.testing.assert_close(simulate({"dp": 2}, script), [script()] * 2)


def test_a_step_that_is_left_in_the_loop_is_stopped():
    def script(mesh):
        run = started(own := new_script(), mesh, "static")
        losses = [run(rows()[0])]
        for optimizer in own.optimizer, torch.optim.Adam(own.model.parameters()):
            with pytest.raises(mw.InputError, match=r"Leave `step\(\)` out"):
                optimizer.step()
        own.optimizer.zero_grad()
        return torch.stack([*losses, run(rows()[1])])

    expected = trained(new_script(), rows(2)).losses
    torch.testing.assert_close(simulate({"tp": 2}, script), [expected] * 2)


def test_a_refused_step_leaves_no_tensor_without_numbers_in_the_model():
    def script(mesh):
        run = started(new_script(table_cached_on_first_use), mesh, "static")
        with pytest.raises(mw.InputError, match="differs"):
            run(rows()[mesh.rank])
        return torch.stack([run(batch) for batch in rows(2)])

    expected = trained(new_script(table_cached_on_first_use), rows(2)).losses
    torch.testing.assert_close(simulate({"dp": 2}, script), [expected] * 2)


def kept_view(module, x):
    module.scale = module.weight.detach()[:32] if module.scale is None else module.scale
    return x * module.scale


def kept_history(module, x):
    module.scale = module.weight[:32] + 1 if module.scale is None else module.scale
    return x * module.scale


def rounding_what_is_saved(module, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float):
        return x.tanh() * module.weight[:32]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (kept_view, "would not follow"),
        (kept_history, "part of the gradient would be lost"),
        (rounding_what_is_saved, "saved_tensors_hooks"),
    ],
)
def test_what_a_trace_cannot_follow_is_refused(function, message):
    def change(script):
        script.model[1] = Scaled(function)
        script.model[1].weight = nn.Parameter(torch.ones(40))

    with pytest.raises(mw.InputError, match=message):
        simulate({"dp": 1}, lambda mesh: trained(new_script(change), rows(2), mesh))


def random_edits(seed):
    """Before each step, one or two of these are drawn and made."""

    def change(script):
        draw, handles = random.Random(seed), []
        model, settings = script.model, {"weight": 0.5, "terms": [], "target": torch.zeros(8)}
        model.append(Scaled())
        terms = [
            lambda y: settings["weight"] * y.square().mean(),
            lambda y: (y - settings["target"]).abs().mean(),
            lambda y: Reversed.apply(y, settings["weight"]).clamp(max=settings["weight"]).mean(),
            lambda y: sum(p.square().sum() for p in model.parameters()) / 100,
        ]
        script.extra = lambda y: sum(term(y) for term in settings["terms"])

        def scaling(factor):
            return lambda *args: args[-1] * factor

        edits = [
            lambda n: settings.update(weight=n),
            lambda n: settings.update(terms=draw.sample(terms, draw.randrange(3))),
            lambda n: settings.update(target=torch.full((8,), n)),
            lambda n: settings["target"].add_(n),
            lambda n: setattr(model[3], "scale", draw.choice([None, n, 2])),
            lambda n: model.__setitem__(1, draw.choice([nn.Tanh(), nn.GELU(), nn.LeakyReLU(n)])),
            lambda n: setattr(
                script, "criterion", draw.choice([nn.L1Loss(), nn.HuberLoss(delta=n)])
            ),
            lambda n: handles.append(model[draw.randrange(4)].register_forward_hook(scaling(n))),
            lambda n: handles.append(model[2].bias.register_hook(scaling(n))),
            lambda n: handles and handles.pop(0).remove(),
            lambda n: model[0].weight.requires_grad_(n > 0.5),
            lambda n: script.optimizer.param_groups[0].update(lr=n / 10),
        ]
        script.before = lambda step: [
            edit(draw.uniform(0.1, 1.0)) for edit in draw.sample(edits, draw.randint(1, 2))
        ]

    return change


@pytest.mark.filterwarnings("ignore:the model has been captured")
@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.sweep) for n in range(4, 100))]
)
def test_scripts_that_change_at_random(seed):
    sizes = [{"dp": 2}, {"tp": 2}, {"pp": 2}, {"dp": 2}][seed % 4]
    for mode in MODES:
        check_script(random_edits(seed), sizes, mode, rows(10), micro_batches=1 + seed % 4 // 2)


@pytest.mark.parametrize("mode", MODES)
def test_a_buffer_that_the_ranks_change_differently_is_refused(mode):
    def script(mesh):
        def change(own):
            own.model.append(Scaled())
            own.model[3].scale = torch.ones(8)
            own.before = at(4, lambda: own.model[3].scale.add_(mesh.rank))

        with pytest.raises(mw.InputError, match="a buffer that the loop has changed differs"):
            trained(new_script(change), rows(), mesh, mode)

    simulate({"dp": 2}, script)


def test_a_run_may_be_made_under_inference_mode():
    def script(mesh):
        own, strategy = new_script(), mw.Strategy(compile=False, sharding_stage=1)
        options = {"loss_fn": own.loss_fn, "forward_fn": lambda model, batch: model(batch[0])}
        batch = rows()[0]
        with torch.inference_mode():
            run = mw.distribute(own.model, own.optimizer, batch, mesh, strategy=strategy, **options)
        return torch.stack([run(batch) for batch in rows(2)])

    expected = trained(new_script(), rows(2)).losses
    torch.testing.assert_close(simulate({"dp": 2}, script), [expected] * 2)
