"""Models that take part in their own backward pass, or hold their tensors in unusual places."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.compare import check
from support.graphs import Applied, check_capture, evaluated, graph_of
from support.small import Mlp, mse, vectors
from torch import nn
from torch.utils.checkpoint import checkpoint

from meshwright.errors import CaptureError


def applied(function):
    torch.manual_seed(0)
    return Applied(function, *torch.randn(2, 4, 4))


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sign()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.saved_tensors[0].abs() < 1)


class Recomputed(torch.autograd.Function):
    """As reversible layers do, it leaves the gradients of its weights in their `grad`."""

    @staticmethod
    def forward(ctx, x, function):
        ctx.x, ctx.function = x.detach(), function
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.function(ctx.x.requires_grad_()).backward(gradient)
        return ctx.x.grad, None


def hooked(x, w):
    hidden = x @ w
    hidden.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return hidden.tanh()


def penalised(x, w):
    (slope,) = torch.autograd.grad((x @ w).tanh().sum(), x, create_graph=True)
    return slope.square()


def autocast(x, w):
    with torch.autocast("cpu", torch.bfloat16):
        hidden = x @ w
        with torch.autocast("cpu", enabled=False):
            return hidden, hidden.float() @ w


def attend(x):
    x = x[None, None]
    return F.scaled_dot_product_attention(x, x, x, is_causal=True)


FUNCTIONS = {
    "custom function": lambda x, w: StraightThrough.apply(x) @ w,
    "backward in a backward": lambda x, w: Recomputed.apply(x, lambda x: (x @ w).tanh()) @ w,
    "checkpoint": lambda x, w: checkpoint(lambda x: attend(x @ w), x, use_reentrant=False),
    "reentrant checkpoint": lambda x, w: checkpoint(lambda x: attend(x @ w), x, use_reentrant=True),
    "hook": hooked,
    "gradient penalty": penalised,
    "autocast": autocast,
    "literals": lambda x, w: x * torch.tensor([1.0, 2, 3, 4]) + w * torch.tensor(0.5),
    "known branch": lambda x, w: x @ w if torch.arange(4).sum() == 6 else x,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_are_those_of_autograd(name):
    check_capture(applied(FUNCTIONS[name]))


def test_a_second_derivative_of_fused_attention_is_refused():
    def penalty(x, w):
        return torch.autograd.grad(attend(x @ w).sum(), x, create_graph=True)[0]

    with pytest.raises(CaptureError, match="second derivative"):
        graph_of(applied(penalty))


def test_a_distribution_validates_its_arguments_in_each_step():
    normal = partial(torch.distributions.Normal, validate_args=True)  # `compile` ends the default.
    model = Applied(lambda s: normal(0, s).log_prob(s + 1), torch.ones(3))
    graph = check_capture(model)
    with torch.no_grad():
        model.tensors[0][1] = -1
    assert any(evaluated(graph, model)["check"].values())


def test_a_hook_on_a_parameter_sees_the_whole_gradient():
    def make_model():
        model = Mlp()
        model.blocks[0].up.weight.register_hook(lambda gradient: gradient / gradient.norm())
        return model

    check({"dp": 2, "tp": 2}, make_model, vectors(2), loss_fn=mse)


def test_a_hook_that_runs_after_accumulation_is_refused():
    model = applied(torch.mm)
    model.tensors[0].register_post_accumulate_grad_hook(lambda parameter: None)
    with pytest.raises(CaptureError, match="register_post_accumulate_grad_hook"):
        graph_of(model)


def test_parameters_in_a_plain_list_are_still_the_parameters():
    def make_model():
        model = Mlp()
        model.decayed = [block.up.weight for block in model.blocks]
        return model

    def forward(model, batch):
        return mse(model(*batch), batch) + sum(w.square().sum() / len(w) for w in model.decayed)

    check({"tp": 2}, make_model, [*vectors(1), *vectors(1, rows=3)], forward_fn=forward)


def test_a_kept_parameter_reaches_a_custom_function_and_a_kept_view_is_refused():
    model = applied(lambda x, _: x @ StraightThrough.apply(held))
    held = model.tensors[1]
    check_capture(model)
    held = held.T
    with pytest.raises(CaptureError, match="Read the parameter from its module"):
        graph_of(model)


def test_a_tensor_from_outside_is_read_anew_and_gets_no_gradient():
    outside = torch.ones(4, requires_grad=True)
    model = applied(lambda x, w: x @ w * outside)
    graph = graph_of(model)
    with torch.no_grad():
        outside.mul_(3)
    assert outside.grad is None
    torch.testing.assert_close(evaluated(graph, model)["result"]["0"], model())


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_dropout_has_one_mask_for_both_passes(reentrant):
    def dropped(x):
        return F.dropout(x, 0.25), F.dropout(x, 0.25)

    def function(x):
        return dropped(x) if reentrant is None else checkpoint(dropped, x, use_reentrant=reentrant)

    model = Applied(function, torch.ones(4000))
    found = evaluated(graph_of(model), model)
    first, second = found["result"]["0"], found["result"]["1"]
    torch.testing.assert_close(first.unique(), torch.tensor([0, 4 / 3]))
    assert 0.22 < (first == 0).float().mean() < 0.28
    assert 0.04 < (first + second == 0).float().mean() < 0.085
    slopes = torch.arange(1, 4001).sin()
    torch.testing.assert_close(found["gradient"]["tensors.0"], (first + second) * slopes)


class Called(nn.Module):
    def __init__(self, module, *shape):
        super().__init__()
        self.module = module.double()
        self.register_buffer("x", torch.randn(shape).double())

    def forward(self):
        output = self.module(self.x)
        return output[0] if isinstance(output, tuple) else output


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm, nn.utils.spectral_norm]
)
def test_a_weight_that_is_computed_from_others(wrap):
    torch.manual_seed(0)
    check_capture(Called(wrap(nn.Linear(4, 3).double()), 2, 4))
