"""Attention with sinks, which models write with products and a softmax, runs fused."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.compare import check
from support.graphs import Applied, check_capture, graph_of
from support.masks import PACKED
from support.zoo import tiny_gpt_oss, token_batch
from torch.utils.checkpoint import checkpoint

from meshwright.errors import CaptureError

LENGTH, SLOW, LOWEST = 11, pytest.mark.slow, torch.finfo(torch.float32).min


def visible():
    """The first two queries see nothing but their sinks."""
    at = torch.arange(LENGTH)
    return (at <= at[:, None]) & (at > 1)


def attend(q, k, v, sinks, **changes):
    steps = {
        "scale": lambda x: x * 0.3,
        "mask": lambda x: x + torch.where(visible(), torch.zeros(()), LOWEST),
        "join": lambda x: torch.cat([x, sinks.view(-1, 1, 1).expand(2, -1, LENGTH, 1)], dim=-1),
        "shift": lambda x: x - x.max(dim=-1, keepdim=True).values,
        "softmax": lambda x: F.softmax(x, dim=-1, dtype=x.dtype),
        "drop": lambda x: x[..., :-1],
        "last": lambda x: F.dropout(x, p=0.0).to(v.dtype),
    }
    scores = q @ k.mT
    for step in (steps | changes).values():
        scores = step(scores)
    return (scores @ v).view(2, -1)


def model_of(function):
    torch.manual_seed(0)
    return Applied(function, *torch.randn(3, 2, 3, LENGTH, 4), torch.randn(3))


def without_grad(scores):
    with torch.no_grad():
        return scores * 0.3


def hooked(weights):
    weights.register_hook(lambda gradient: 2 * gradient)
    return weights


FUSED = {
    "as gpt-oss has it": {},
    "bare": dict.fromkeys(("scale", "mask", "shift", "last"), lambda x: x),
    "other spellings": {
        "scale": lambda x: 2 * (x / 5),
        "mask": lambda x: x.masked_fill(~visible(), -torch.inf),
        "shift": lambda x: x - x.amax(3, True).detach(),
        "softmax": lambda x: x.softmax(3),
        "drop": lambda x: x[:, :, :, :LENGTH],
    },
    "a bias": {"mask": lambda x: x + torch.where(visible(), torch.arange(LENGTH) / 4, LOWEST)},
    "a mild mask": {"mask": lambda x: x + torch.where(visible(), 0.0, -2.0)},
}
UNFUSED = {
    "another column is dropped": {"drop": lambda x: x[..., 1:]},
    "another dimension": {"softmax": lambda x: x.softmax(2)},
    "a shift that the sinks do not get": {"mask": lambda x: x - x.amax(-1, keepdim=True)},
    "a shift by columns": {"shift": lambda x: x - x.amax(2, keepdim=True), "mask": lambda x: x},
    "a scale after the mask": {"scale": lambda x: x + visible().float(), "mask": lambda x: x * 2},
    "a temperature": {"shift": lambda x: x * 2, "mask": lambda x: x},
    "capped scores": {"scale": torch.tanh},
    "a change in place": {"mask": lambda x: x.mul_(2)},
    "no gradient": {"scale": without_grad},
    "a hook": {"last": hooked},
}


@pytest.mark.parametrize("name", FUSED | UNFUSED)
def test_the_result_is_the_models_whether_it_is_fused_or_not(name):
    graph = check_capture(model_of(partial(attend, **(FUSED | UNFUSED)[name])))
    names = {node.call.name for node in graph.nodes}
    assert ("attention" in names, "bmm" in names) == (name in FUSED, name in UNFUSED)


def test_weights_that_are_also_read_elsewhere_get_both_gradients():
    def function(*tensors):
        return attend(*tensors, last=lambda x: kept.append(x) or x), kept.pop()

    kept = []
    assert "attention" in {node.call.name for node in check_capture(model_of(function)).nodes}


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_a_checkpoint(reentrant):
    graph = check_capture(model_of(partial(checkpoint, attend, use_reentrant=reentrant)))
    assert "bmm" not in {node.call.name for node in graph.nodes}


def test_a_hook_that_comes_too_late_is_refused():
    def function(*tensors):
        out = attend(*tensors, last=lambda x: kept.append(x) or x)
        hooked(kept.pop())
        return out

    kept = []
    with pytest.raises(CaptureError, match="gradient of the scores of attention with sinks"):
        graph_of(model_of(function))


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"cp": 2, "tp": 2}, {}),
        pytest.param({"cp": 2, "dp": 2}, {"context_exchange": "all_to_all"}, marks=SLOW),
        pytest.param({"pp": 2, "ep": 2}, {"micro_batches": 2, "recompute": "full"}, marks=SLOW),
    ],
)
def test_gpt_oss_holds_no_scores_and_no_repeated_heads(sizes, options):
    def attending(run):
        nodes = run._engine.compiled()[0].nodes
        assert not any(v.shape[-2:] == (26, 26) for node in nodes for v in node.outputs)
        return [node.inputs[1].shape[1] for node in nodes if node.call.name == "attention"]

    batches = [PACKED[0], token_batch(2, 26, padded=True)][0 if options else 1 :]
    model = partial(tiny_gpt_oss, num_experts_per_tok=2)
    assert check(sizes, model, batches, look=attending, **options)[0].seen == [2, 2]
