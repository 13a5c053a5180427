"""Each operation, as capture writes it, against torch's own: values, types and gradients."""

import pytest
import torch
import torch.nn.functional as F
from support.graphs import Applied, check_capture

from meshwright.rules.table import rule_for

M, CUBE, IMAGE = (4, 6), (3, 4, 5), (2, 4, 4, 4)


def labels(*shape):
    return torch.arange(torch.Size(shape).numel()).view(shape) * 3 % 4


def running():
    return torch.linspace(-1, 1, 4).double(), torch.linspace(1, 2, 4).double()


def rotary(x, angles):
    pairs = torch.view_as_complex(x.view(4, 3, 2))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(1)


def masked_columns(x):
    x = x.clone()
    x[:, x[0] > 0] = 2.0
    return x


# A function, and the shapes of its arguments.
CASES = {
    "addmm": (lambda c, a, b: torch.addmm(c, a, b, beta=0.5, alpha=2), (3,), M, (6, 3)),
    "baddbmm": (lambda c, a: torch.baddbmm(c, a, a.mT, beta=0, alpha=2), (4, 4), CUBE),
    "addbmm": (lambda c, a: torch.addbmm(c, a, a.mT, beta=3, alpha=2), (4, 4), CUBE),
    "vectors": (lambda a, v: (a @ v, v @ v, torch.outer(v, v), v.addmv(a.T @ a, v)), M, (6,)),
    "bilinear": (F.bilinear, M, (4, 3), (2, 6, 3), (2,)),
    "distances": (torch.cdist, (30, 4), (30, 4)),
    "triplets": (F.triplet_margin_loss, M, M, M),
    "nothing to reduce": (lambda x: (x[:0].logsumexp(0).exp(), x[:, :0].log_softmax(1)), M),
    "bits": (lambda x: x * (x.detach().T.contiguous().view(torch.int32)[:, ::2].T > 0), M),
    "einsum": (lambda a, b: torch.einsum("bij,ik->bkj", a, b), CUBE, M),
    "sums": (lambda x: (x.sum(), x.sum((-1, 0), True), x.mean(1), x[0, 0, 0].sum(0)), CUBE),
    "typed sums": (
        lambda x: (x, *((x > 0).sum(1, dtype=t) for t in (torch.int32, torch.bool, torch.half))),
        M,
    ),
    "extremes": (lambda x: (*x.max(1), *x.min(0, True), x.amax((0, 1)), x.argmin(1)), M),
    "ties": (
        lambda x: (*(x + x.round() - x.detach()).round().max(1), x.sign().amax(1) * x[0, 0]),
        M,
    ),
    "any and all": (lambda x: (x, (x > 1).any(1), (x > -1).all(0, True), x.any()), M),
    "spread": (
        lambda x: (x.var(1), x.std(0, correction=0), *torch.var_mean(x, 1, keepdim=True)),
        M,
    ),
    "std_mean": (lambda x: torch.std_mean(x, 1), M),
    "norms": (
        lambda x: (x.norm(), x.norm(1, 1), F.normalize(x), F.cosine_similarity(x, x.cos())),
        M,
    ),
    "other norms": (lambda x: (x.norm(3, 1), x.norm(torch.inf, 0)), M),
    "logsumexp": (lambda x: (x.logsumexp(1), x.logsumexp((0, 1), True)), M),
    "viewed log_softmax": (lambda x: x.T.log_softmax(1).view(-1), M),
    "viewed triangle": (lambda x: (x.T.tril(1).view(-1), x.triu(-1)), M),
    "viewed factory": (lambda x: x.view(-1) + torch.ones_like(x.T).T.view(-1), M),
    "cross_entropy": (
        lambda x: [
            F.cross_entropy(x, labels(3, 5), running()[1], ignore_index=2, reduction=reduction)
            for reduction in ("none", "mean", "sum")
        ],
        CUBE,
    ),
    "smoothed labels": (lambda x: F.cross_entropy(x, labels(4), label_smoothing=0.1), M),
    "soft labels": (lambda x, y: F.cross_entropy(x, y.softmax(1)), M, M),
    "one row": (lambda x: F.cross_entropy(x, torch.tensor(2)), (6,)),
    "regression losses": (
        lambda x, y: [f(x, y) for f in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)],
        M,
        M,
    ),
    "binary losses": (
        lambda x, y: (
            F.binary_cross_entropy(x.sigmoid(), y.sigmoid().detach()),
            F.binary_cross_entropy_with_logits(x, y.sigmoid(), pos_weight=y[0].detach().abs()),
            F.soft_margin_loss(x, y.sign().detach()),
            F.kl_div(x, y.softmax(1), reduction="batchmean"),
        ),
        M,
        M,
    ),
    "gates": (lambda x, a: (F.glu(x), F.prelu(x, a), F.logsigmoid(x)), M, (6,)),
    "activations": (
        lambda x: [f(x) for f in (F.relu6, F.selu, F.celu, F.softsign, F.softshrink, F.hardshrink)],
        M,
    ),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), IMAGE, (4,), (4,)),
    "bare group_norm": (lambda x, b: (F.group_norm(x, 1), F.group_norm(x.mT, 3, b)), (6, 6), (6,)),
    "batch_norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), CUBE, (4,), (4,)),
    "frozen batch_norm": (lambda x, w, b: F.batch_norm(x, *running(), w, b), IMAGE, (4,), (4,)),
    "instance_norm": (lambda x, w: F.instance_norm(x, *running(), w), IMAGE, (4,)),
    "rms_norm": (lambda x, w: F.rms_norm(x, [6], w), M, (6,)),
    "weight_norm": (lambda v, g: torch._weight_norm(v, g, 0), M, (4, 1)),
    "convolution": (lambda x, w, b: F.conv1d(x, w, b, padding="same"), CUBE, (2, 4, 3), (2,)),
    "pixel_shuffle": (lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2)), IMAGE),
    "pools": (
        lambda x: (F.max_pool1d(x, 2), F.avg_pool1d(x, 2), F.adaptive_avg_pool1d(x, 1)),
        CUBE,
    ),
    "adaptive max_pool": (lambda x: F.adaptive_max_pool2d(x, 3), IMAGE),
    "volumes": (lambda x: (F.max_pool3d(x, 2), F.avg_pool3d(x, 2)), IMAGE),
    "resizing": (lambda x: [F.interpolate(x, 7, mode=m) for m in ("nearest", "linear")], CUBE),
    "patches": (lambda x: F.fold(F.unfold(x, 2), 4, 2), IMAGE),
    "windows": (lambda x: x.unfold(1, 3, 2), M),
    "cat": (lambda x: (torch.cat([x, x[:0], x.float()]), torch.stack([x, x], -1)), M),
    "repeats": (lambda x: (x.repeat(2, 1, 2), x.repeat_interleave(2, 1), x.tile(2)), M),
    "pad": (lambda x: (F.pad(x, (2, -1, -1, 1), value=3), F.pad(x, (1, 2), "circular")), M),
    "slices": (lambda x: (x[1::2, -5:100:3], x[-1], x[3:1], *x.unbind(1), *x.chunk(3)), M),
    "diagonals": (lambda x: (x.diagonal(1), x[0].diag(), x.trace()), M),
    "embedding": (lambda w: F.embedding(labels(2, 5), w, padding_idx=-1), M),
    "gather": (lambda x: (x.gather(1, labels(4, 1)), x.gather(0, labels(2, 6))), M),
    "one of each row": (lambda x: x[torch.arange(3), labels(3) - 2], CUBE),
    "ranges": (lambda x: (x[torch.arange(4)[:, None], torch.arange(6)], x[:, [0, 2, 2]]), M),
    "masked columns": (masked_columns, M),
    "one_hot": (lambda x: x * F.one_hot(x.argmax(1), 6), M),
    "scatter_reduce": (lambda x: x.scatter_reduce(1, labels(4, 6), x.cos(), "amax"), M),
    "scans": (lambda x: (x.cumsum(1), x.logcumsumexp(1), x.cummax(1)[0]), M),
    "equal bags": (
        lambda w, s: (
            F.embedding_bag(labels(3, 2), w, padding_idx=3),
            F.embedding_bag(labels(3, 2), w, mode="sum", per_sample_weights=s),
        ),
        M,
        (3, 2),
    ),
    "unequal bags": (
        lambda w, s: [
            F.embedding_bag(labels(5), w, torch.tensor([0, 2, 2, 3, 5]), padding_idx=2, **options)
            for options in ({}, {"mode": "sum", "per_sample_weights": s})
        ],
        M,
        (5,),
    ),
    "flat places": (lambda x, y: (x.take(labels(2, 2) - 1), x.put(labels(6), y, True)), M, (6,)),
    "more reductions": (
        lambda x: (x.log().nansum(1).detach(), *x.aminmax(dim=0), x.argmax(), x.count_nonzero(0)),
        M,
    ),
    "odd norms": (lambda x: (x.norm(-1, 1), x.norm(-torch.inf, 0), x.norm(0).detach()), M),
    "copies of views": (
        lambda x: (torch.t_copy(x), torch.view_copy(x.T, [-1]), *torch.unbind_copy(x)),
        M,
    ),
    "select_scatter": (lambda x, y: x.select_scatter(y, 0, -1), M, (6,)),
    "rotary": (rotary, M, (4, 3)),
    "conjugates": (
        lambda x, y: (torch.complex(x, y).conj() * torch.complex(y, x)).conj().imag,
        M,
        M,
    ),
    "pointwise": (lambda x, y: (x.lerp(y, 0.3), x.clamp(y), x.xlogy(y.abs()), x % 2, 2**x), M, M),
}
RUN_WHOLE = ("nothing to reduce", "bits")


@pytest.mark.parametrize("name", CASES)
def test_gives_torchs_result_with_operations_that_have_rules(name):
    torch.manual_seed(0)
    function, *shapes = CASES[name]
    graph = check_capture(Applied(function, *(torch.randn(s).double() for s in shapes)))
    varying = graph.computed_from("parameter", "scalar")
    calls = [node.call for node in graph.nodes if node.outputs[0] in varying]
    assert name in RUN_WHOLE or {call.op for call in calls if rule_for(call) is None} == set()
