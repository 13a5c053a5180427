"""A Python number that changes becomes an input of the graph, which then equals torch's call."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.graphs import Applied, evaluated, results_of, subject_of

from meshwright.capture.capture import trace_step
from meshwright.capture.trie import Traces
from meshwright.introspection.structure import Structure
from meshwright.introspection.tensor_swap import tensor_slots

LABELS, SIGNS = torch.tensor([0, 3, -100, 1]), torch.tensor([1, -1, -1, 1])


def assigned(x, y, n):
    x = x.clone()
    x[1] = n
    return x


def attention(x, y, **options):
    return F.scaled_dot_product_attention(*(t.view(1, 2, 2, 4) for t in (x, y, y)), **options)


CALLS = {
    "operators": lambda x, y, n: (n * x + n - y / n, n - x, n / (y.abs() + 1), x % n),
    "powers": lambda x, y, n: (x.abs() ** n, n**y, torch.pow(y.abs(), exponent=n)),
    "integers": lambda x, y, n: (x * round(n * 10), LABELS * round(n * 10), LABELS * n),
    "in place": lambda x, y, n: (x * y).mul_(n).add_(y, alpha=n).clamp_(max=n).lerp_(x, n),
    "comparisons": lambda x, y, n: (torch.where(x > n, y, n), x.masked_fill(y <= n, n)),
    "clamp": lambda x, y, n: (x.clamp(-1, n), torch.clamp_min(y, n), F.hardtanh(x, -n, n)),
    "products": lambda x, y, n: (x.addcmul(x, y, value=n), x.addcdiv(y, x.abs() + 1, value=n)),
    "16 bits": lambda x, y, n: (x.bfloat16() * n, x.sum().half() * n),
    "filled": lambda x, y, n: (x * torch.full((4,), n), y.clone().fill_(n), assigned(x, y, n)),
    "data": lambda x, y, n: (x * torch.tensor(n), y * x.new_tensor([[1, 2.0, n, 4]])),
    "arrays": lambda x, y, n: (x[np.roll(np.arange(4), int(n * 10))], y * np.float32(n)),
    "activations": lambda x, y, n: [
        f(x, n) for f in (F.leaky_relu, F.elu, F.celu, F.softplus, F.softshrink, F.hardshrink)
    ],
    "threshold": lambda x, y, n: F.threshold(x, n, -n),
    "huber": lambda x, y, n: (F.huber_loss(x, y, delta=n), F.smooth_l1_loss(x, y, beta=n)),
    "smoothing": lambda x, y, n: F.cross_entropy(x, LABELS, label_smoothing=n),
    "margins": lambda x, y, n: (
        F.margin_ranking_loss(x[0], y[0], SIGNS, margin=n),
        F.hinge_embedding_loss(x[0], SIGNS, margin=n, reduction="sum"),
        F.cosine_embedding_loss(x, y, SIGNS, margin=n - 1),
        F.triplet_margin_loss(x, y, y.flip(0), margin=n, swap=True),
    ),
    "attention": lambda x, y, n: attention(x, y, scale=n, is_causal=True),
}
DRAWS = {
    "dropout": lambda x, y, n: (F.dropout(x, n), F.dropout(y * 2, n, inplace=True)),
    "channels": lambda x, y, n: (F.dropout1d(x, n), F.dropout2d(y.view(2, 2, 2, 2), n)),
    "noise": lambda x, y, n: (
        x + torch.empty(4).uniform_(-n, n) + torch.empty(4).normal_(std=n),
        y * torch.empty(4).bernoulli_(n) + torch.normal(0, n, (4,)) + torch.normal(x.detach(), n),
    ),
    "gumbel": lambda x, y, n: F.gumbel_softmax(x, tau=n),
    "attention": lambda x, y, n: attention(x, y, dropout_p=n),
}


def steps_with(call, numbers):
    """The model, and a step for each number."""
    torch.manual_seed(0)
    model, traces, steps = Applied(None, *torch.randn(2, 4, 4)), Traces(), []
    for number in numbers:
        model.function = lambda x, y, number=number: call(x, y, number)
        parts = Structure(model), tensor_slots(model), subject_of(model)
        steps.append(trace_step(traces, *parts, lambda _: results_of(model)))
    return model, steps


@pytest.mark.parametrize("name", CALLS)
def test_a_third_value_needs_no_capture_and_gives_torchs_numbers(name):
    model, (_, second, third) = steps_with(CALLS[name], [0.2, 0.5, 0.7])
    assert third.captured is second.captured
    found, expected = evaluated(third.graph, model), results_of(model)
    expected["loss"].backward()
    torch.testing.assert_close(found["result"], expected)
    torch.testing.assert_close(
        found["gradient"], {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
    )


@pytest.mark.filterwarnings("ignore:attention with dropout")
@pytest.mark.parametrize("name", DRAWS)
def test_a_changing_number_draws_what_a_constant_one_does(name):
    model, (_, second, third) = steps_with(DRAWS[name], [0.2, 0.5, 0.7])
    assert third.captured is second.captured
    (constant,) = steps_with(DRAWS[name], [0.7])[1]
    torch.testing.assert_close(evaluated(third.graph, model), evaluated(constant.graph, model))


def test_one_and_one_point_zero_and_true_are_different_calls():
    _, steps = steps_with(lambda x, y, n: (x, LABELS.bool() * n), [1, 1.0, True])
    types = [step.captured.graph.outputs[2].value.type.dtype for step in steps]
    assert types == [torch.int64, torch.float32, torch.bool]


def test_the_longest_unused_traces_are_dropped(monkeypatch):
    monkeypatch.setattr("meshwright.capture.trie._EVENTS_KEPT", 0)
    monkeypatch.setattr("meshwright.capture.trie._FEWEST_TRACES", 2)
    _, steps = steps_with(lambda x, y, n: x.roll(n), [1, 2, 1, 3, 1, 2])
    assert steps[4].captured is steps[0].captured
    assert steps[5].captured is not steps[1].captured
