"""Brute force: split the tensors of each call every way that its rule allows, run each rank's
local call, join the results, and compare them with the whole call."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

from meshwright.capture import marks
from meshwright.capture.capture import capture
from meshwright.capture.captured import TensorSpec
from meshwright.capture.interpreter import Subject
from meshwright.ir import call as calls
from meshwright.ir.call import TensorType
from meshwright.ir.experts import routed_mm
from meshwright.ir.kernels import COLLECT, SELECT
from meshwright.layout import cuts, pieces
from meshwright.layout.mesh import Mesh
from meshwright.layout.placement import Layout, Pending, Split, whole
from meshwright.rules.local import local_call
from meshwright.rules.rule import Windows
from meshwright.rules.table import RULES, rule_for

CPU = torch.device("cpu")


def real(*shape):
    return torch.randn(shape, dtype=torch.float64)


def ints(high, *shape):
    return torch.randint(high, shape)


def unary(function, *shape):
    return lambda: (function, [real(*shape or (4, 6))])


def attention(heads, kv_heads, mask=None, **options):
    def case():
        tensors = [real(3, heads, 5, 4), real(3, kv_heads, 5, 4), real(3, kv_heads, 5, 4)]
        if mask:
            tensors.append((torch.rand(mask) < 0.7) | torch.eye(mask[-2], 5, dtype=torch.bool))
        return functools.partial(
            F.scaled_dot_product_attention, enable_gqa=True, **options
        ), tensors

    return case


def convolution(function, weight, **options):
    return lambda: (
        functools.partial(function, **options),
        [real(3, 4, 5, 5), real(*weight), real(6)],
    )


def written_to(x, y):
    x = x.clone()
    x[:, 1:5:2] = y
    return x


def results(function, *makers):
    """Only the forward pass, for an operation whose gradient is written with others."""

    def total(*tensors):
        found = tree_leaves(function(*(tensor.detach() for tensor in tensors)))
        parts = (torch.view_as_real(t) if t.is_complex() else t for t in found)
        return sum(part.sum() for part in parts) + tensors[0].sum()

    return lambda: (total, [make() if callable(make) else real(*make) for make in makers])


def definite(*batch):
    def make():
        root = real(*batch, 3, 3)
        return root @ root.mT + torch.eye(3)

    return make


def sampled(x, grid):
    return F.grid_sample(x, grid, align_corners=False)


def unpooled(x, rank):
    pool, unpool = getattr(F, f"max_pool{rank}d"), getattr(F, f"max_unpool{rank}d")
    return unpool(*pool(x, 2, return_indices=True), 2)


def on_the_diagonal(x, y):
    return x.diagonal_scatter(y, 1, 2, 0).diagonal(0, -1, 1).diag_embed(1, 0, 2)


linalg, aten = torch.linalg, torch.ops.aten
IMAGE, VOLUME, MATRICES = (3, 4, 6, 6), (2, 3, 4, 4, 4), (2, 3, 3)
CASES = {
    "mm": lambda: (F.linear, [real(2, 3, 4), real(6, 4), real(6)]),
    "bmm": lambda: (torch.bmm, [real(3, 2, 4), real(3, 4, 5)]),
    "routed": lambda: (routed_mm, [real(6, 4), real(3, 4, 2), ints(3, 6)]),
    "histogram": lambda: (
        lambda x, n: x * torch.histc(n.double(), 4, 0, 4),
        [real(4), ints(6, 2, 3)],
    ),
    "unfold": unary(lambda x: x.unfold(1, 3, 2), 3, 7, 2),
    "searchsorted": lambda: (
        lambda x, table: x * torch.searchsorted(table.sort()[0], (3 * x).long()),
        [real(4, 6), ints(3, 4, 5)],
    ),
    "bucketed": unary(lambda x: x * torch.searchsorted(torch.arange(3), (3 * x).long())),
    "triangular": lambda: (
        functools.partial(torch.linalg.solve_triangular, upper=False, unitriangular=True),
        [real(2, 3, 4, 4), real(2, 3, 4, 2)],
    ),
    "broadcast": lambda: (lambda a, b, c: a * b / c - a + b, [real(4, 1, 3), real(6, 1), real(3)]),
    "constants": unary(lambda x: (2 - x * 3) / 4 + 1 - (-x).floor_divide(2).detach()),
    "where": lambda: (torch.where, [real(4, 6) > 0, real(4, 1), real(6)]),
    "masked_fill": lambda: (
        lambda x, m: x.masked_fill(m, 0) + x.masked_fill(m, 2),
        [real(4, 6), real(6) > 0],
    ),
    "casts": lambda: (
        lambda x, n: x.float().double() * n.sum(0) + x.long(),
        [real(4, 6), ints(9, 3, 6)],
    ),
    "softmax": unary(
        lambda x: x.softmax(1) + x.log_softmax(-1) + torch.ops.aten._safe_softmax(x, 0), 3, 4, 5
    ),
    "reductions": unary(
        lambda x: x.sum(0) + x.amax(0) + x.amin(1)[0] + x.mean() + (x > 0).amax(0), 3, 4, 4
    ),
    "argmax": unary(lambda x: x.max(1).values + x.argmin(1)),
    "reshape": unary(lambda x: x.view(4, 6).mT.reshape(2, 3, 4).flatten(1).unsqueeze(1), 6, 4),
    "heads": unary(lambda x: x.view(2, 3, 3, 2).transpose(1, 2).flatten(0, 1), 6, 6),
    "expand": unary(lambda x: x.expand(2, 4, 6).repeat(1, 2, 1), 4, 1),
    "split": unary(lambda x: torch.cat(x.split([4, 2, 2], 1)[::-1], 1), 3, 8),
    "slice": unary(lambda x: x[1:, 2:6].sum() + x[:, ::2].sum() + x[2].sum(), 4, 8),
    "pad": unary(lambda x: F.pad(x, (2, 2)) + F.pad(x, (4, 0), value=1.5), 3, 4),
    "slice_scatter": lambda: (written_to, [real(4, 6), real(4, 2)]),
    "scans": unary(lambda x: x.cumsum(1) + x.detach().cumprod(0) + x.flip(1) + x.roll(1, 0)),
    "orders": unary(
        lambda x: x.sort(1).values[:, :2] + x.topk(2).values + x.sort(dim=1, stable=True)[0][:, :2]
    ),
    "embedding": lambda: (lambda w, i: F.embedding(i, w, 2), [real(7, 4), ints(7, 3, 4)]),
    "cross_entropy": lambda: (
        functools.partial(F.cross_entropy, ignore_index=1),
        [real(6, 5), ints(5, 6)],
    ),
    "layer_norm": lambda: (
        lambda x, w, b: F.layer_norm(x, [5], w, b),
        [real(3, 4, 5), real(5), real(5)],
    ),
    "bare layer_norm": unary(lambda x: F.layer_norm(x, [4, 2]), 3, 2, 4, 2),
    "causal attention": attention(6, 2, is_causal=True),
    "plain attention": attention(3, 3),
    "padded attention": attention(4, 1, mask=(3, 1, 5, 5)),
    "attention masked by head": attention(4, 2, mask=(1, 4, 1, 5)),
    "convolution": convolution(F.conv2d, (6, 4, 3, 3), padding=1),
    "grouped convolution": convolution(F.conv2d, (6, 2, 3, 3), groups=2),
    "depthwise convolution": lambda: (
        functools.partial(F.conv1d, groups=4, padding=1),
        [real(2, 4, 3), real(4, 1, 2)],
    ),
    "grouped transposed convolution": convolution(F.conv_transpose2d, (4, 3, 2, 2), groups=2),
    "transposed convolution": convolution(F.conv_transpose2d, (4, 6, 2, 2), stride=2),
    "gather": lambda: (lambda x, i: x.gather(1, i), [real(4, 5, 3), ints(5, 4, 2, 3)]),
    "short gather": lambda: (lambda x, i: x.gather(1, i), [real(4, 5, 3), ints(5, 2, 2, 3)]),
    "scatter": lambda: (lambda x, i: x.scatter(1, i, 2.0), [real(4, 5), ints(5, 4, 2)]),
    "index": lambda: (lambda x, i: x[:, i], [real(4, 5, 3), ints(5, 2, 4)]),
    "two indices": lambda: (lambda x, i, j: x[i, :, j], [real(4, 5, 3), ints(4, 2, 1), ints(3, 4)]),
    "index_put": lambda: (
        lambda x, i, v: x.index_put([i], v),
        [real(5, 4), torch.tensor([3, 0]), real(2, 4)],
    ),
    "index_select": lambda: (lambda x, i: x.index_select(1, i), [real(4, 5, 3), ints(5, 6)]),
    "random": unary(lambda x: x * torch.rand(4, 6) + torch.randn(4, 6) + torch.randint(5, (4, 6))),
    "pin": unary(lambda x: marks.pin(x, None)),
    "max_pool": unary(lambda x: F.max_pool2d(x, 2), *IMAGE),
    "avg_pool": unary(lambda x: F.avg_pool2d(x, 2) + F.adaptive_avg_pool2d(x, 3), *IMAGE),
    **{
        f"{mode} padding": unary(
            lambda x, mode=mode: F.pad(x, (1, 1, 1, 1), mode).sum() + F.pad(x[0], (1, 2), mode),
            *IMAGE,
        )
        for mode in ("reflect", "replicate")
    },
    **{
        mode: unary(functools.partial(F.interpolate, scale_factor=2, mode=mode), *IMAGE)
        for mode in ("nearest", "bilinear", "bicubic")
    },
    **{
        name: unary(getattr(F, name))
        for name in (
            *("gelu", "silu", "tanh", "sigmoid", "relu", "softplus", "elu", "mish", "leaky_relu"),
            *("hardtanh", "hardswish", "hardsigmoid", "softshrink", "hardshrink"),
        )
    },
    "more scans": unary(lambda x: x.detach().logcumsumexp(1) + x.cummax(0)[0] + x.cummin(1)[0]),
    "scatter_reduce": lambda: (
        lambda x, i, y: x.scatter_reduce(1, i, y, "amax"),
        [real(4, 5), ints(5, 4, 2), real(4, 2)],
    ),
    "complex": lambda: (
        lambda x, y: torch.view_as_real(
            torch.view_as_complex(x) * torch.polar(y.abs(), y) * torch.complex(y, y)
        ),
        [real(4, 3, 2), real(3)],
    ),
    "group_norm": lambda: (
        lambda x, w, b: F.group_norm(x, 2, w, b),
        [real(3, 4, 3), real(4), real(4)],
    ),
    "batch_norm": lambda: (
        lambda x, w, b: F.batch_norm(x, None, None, w, b, True),
        [real(3, 4, 3), real(4), real(4)],
    ),
    "adaptive max_pool": unary(lambda x: F.adaptive_max_pool2d(x, 3), *IMAGE),
    "3d pools": unary(lambda x: F.max_pool3d(x, 2) + F.avg_pool3d(x, 2), 2, 3, 2, 4, 2),
    **{
        f"resized in {len(shape) - 2}d": unary(
            lambda x, mode=mode: sum(F.interpolate(x, 3, mode=m) for m in ("nearest", mode)), *shape
        )
        for mode, shape in (("linear", (3, 4, 2)), ("trilinear", (2, 3, 2, 2, 2)))
    },
    "logit": unary(lambda x: x.sigmoid().logit()),
    "rsub": lambda: (functools.partial(torch.rsub, alpha=2), [real(3, 2), real(2)]),
    "ranks": results(
        lambda x: (x.median(1), x.nanmedian(0, True), x.kthvalue(2), x.round().mode(), x.prod(-2)),
        MATRICES,
    ),
    "sets": results(
        lambda x, y: (torch.isin(x.round(), y.round()), torch.bucketize(x, y.sort()[0])),
        (2, 3),
        (3,),
    ),
    "index writes": results(
        lambda x, i, y: (
            (x.index_fill(1, i, 2.0), x.index_fill(-2, i, y.sum())),
            (x.index_copy(1, i, y), x.index_reduce(1, i, y, "mean")),
        ),
        MATRICES,
        lambda: torch.tensor([2, 0]),
        (2, 2, 3),
    ),
    "fft": results(
        lambda x: torch.fft.irfft(torch.fft.fft(torch.fft.rfft2(x), dim=0), 4, 1), (2, 3, 4)
    ),
    "diagonal": lambda: (on_the_diagonal, [real(3, 2, 3), real(2, 2)]),
    "cross": results(functools.partial(linalg.cross, dim=1), (2, 3, 2), (1, 3, 2)),
    "distances": lambda: (functools.partial(torch.cdist, p=1.5), [real(2, 3, 2), real(2, 2)]),
    "factorisations": results(
        lambda x: (
            (linalg.svd(x), linalg.svdvals(x), linalg.qr(x), linalg.qr(x, "r"), linalg.lu(x)),
            (linalg.eig(x), linalg.eigh(x), linalg.eigvalsh(x), linalg.cholesky_ex(x)),
            (aten.cholesky(x), torch.lu_unpack(*linalg.lu_factor_ex(x)[:2]), x.matrix_exp()),
        ),
        definite(2),
    ),
    "determinants": results(lambda x: (x.det(), x.slogdet(), x.mT.det()), MATRICES),
    "inverses": results(
        lambda x, t: (linalg.inv_ex(x), x.cholesky_inverse(), x.pinverse(), linalg.pinv(x, rtol=t)),
        definite(2),
        lambda: torch.tensor([0.1, 0.5]).double(),
    ),
    "reflections": results(
        lambda x, t: (linalg.householder_product(x, t), torch.ormqr(x, t, x)), MATRICES, (2, 3)
    ),
    **{
        f"solved for {name}": results(
            lambda a, b: (
                (linalg.solve_ex(a, b), b.cholesky_solve(a), aten.triangular_solve(b, a)),
                linalg.lu_solve(*linalg.lu_factor_ex(a)[:2], b),
            ),
            definite(*batch),
            sides,
        )
        for name, batch, sides in (
            ("a batch", (2,), (2, 3, 2)),
            ("a batch that broadcasts", (2, 1), (1, 2, 3, 2)),
        )
    },
    "ldl": results(
        lambda a, b: linalg.ldl_solve(*linalg.ldl_factor_ex(a)[:2], b), definite(2), (2, 3, 2)
    ),
    "solved for vectors": results(linalg.solve_ex, definite(3), (3, 3)),
    "grid_sample": lambda: (sampled, [real(2, 2, 3, 3), real(2, 3, 2, 2)]),
    "grid_sample of a fixed image": lambda: (
        lambda x, grid: sampled(x.detach(), grid),
        [real(2, 2, 3, 3), real(2, 1, 2, 2)],
    ),
    "grid_sample in 3d": lambda: (sampled, [real(2, 2, 2, 2, 2), real(2, 2, 1, 2, 3)]),
    "patches": unary(lambda x: F.unfold(x, 2).sum(0) + F.unfold(x[0], 2), 2, 3, 3, 3),
    "unpooled": results(lambda x: (unpooled(x, 3), unpooled(x[0], 2)), VOLUME),
    "fractional pools": lambda: (
        lambda x, drawn: (
            F.fractional_max_pool3d(x, 2, 2, _random_samples=drawn.detach()).sum()
            + F.fractional_max_pool2d(x[0, 0], 2, 2, _random_samples=drawn.new_zeros(1, 4, 2)).sum()
        ),
        [real(*VOLUME), torch.rand(2, 3, 3).double()],
    ),
    "adaptive 3d pools": unary(
        lambda x: F.adaptive_avg_pool3d(x, 2) + F.adaptive_max_pool3d(x, 2), 2, 2, 3, 3, 3
    ),
    "3d padding": unary(
        lambda x: F.pad(x, (1,) * 6, "reflect") + F.pad(x, (1,) * 6, "replicate"), 2, 2, 2, 2, 2
    ),
    **{
        f"nearest-exact in {rank}d": unary(
            functools.partial(F.interpolate, size=3, mode="nearest-exact"), *[2] * (2 + rank)
        )
        for rank in (1, 2, 3)
    },
    **{
        f"antialiased {mode}": unary(
            functools.partial(F.interpolate, size=2, mode=mode, antialias=True), 2, 2, 3, 3
        )
        for mode in ("bilinear", "bicubic")
    },
    "ctc": lambda: (
        F.ctc_loss,
        [real(5, 4, 3), ints(2, 4, 2) + 1, ints(3, 4) + 3, ints(3, 4)],
    ),
}


@functools.cache
def calls_of(name):
    """Each call in the forward and backward pass of a case, with real inputs."""
    torch.manual_seed(0)
    function, tensors = CASES[name]()
    given = {str(index): tensor for index, tensor in enumerate(tensors)}
    model = nn.ParameterDict({k: nn.Parameter(t, t.is_floating_point()) for k, t in given.items()})
    state = {
        k: TensorSpec("parameter", TensorType.of(t), t.is_floating_point())
        for k, t in given.items()
    }

    def run(_):
        return {"loss": function(*(model[key] for key in given)).sin().sum()}

    graph = capture(model, Subject(state, {}, backward=True), run)
    known = {**given, **graph.constants}
    values = {
        i.value: torch.tensor(7).to(i.value.type.dtype)
        if i.kind in ("random", "scalar")
        else known[i.name]
        for i in graph.inputs
    }
    found = {}
    for node in graph.nodes:
        found[node.call] = inputs = [values[value] for value in node.inputs]
        values.update(zip(node.outputs, node.call.evaluate(inputs, CPU), strict=True))
    if name == "pin":
        tensor = tensors[0]
        found |= {calls.identity(op, TensorType.of(tensor)): [tensor] for op in (SELECT, COLLECT)}
    return found


def cuts_of(size, ranks):
    """Even, uneven and empty shards, coarser pieces, repeated segments and unequal ones."""
    found = {cuts.chunked(size, ranks)}
    for part in range(2, size):
        if size % part == 0:
            found |= {
                cuts.chunked(part, ranks),
                cuts.widened(cuts.chunked(size // part, ranks), part),
            }
    for first in range(1, size):
        found.add(cuts.shortest(cuts.chunked(first, ranks) + cuts.chunked(size - first, ranks)))
    return found


def choices_of(rule, ranks):
    found = {rule.whole(), *rule.passing_sums()}
    for tensor, shape in enumerate(rule.shapes):
        for dim, size in enumerate(shape):
            options = cuts_of(size, ranks) if size < 13 else {cuts.chunked(size, ranks)}
            if isinstance(rule, Windows) and (tensor, dim) == (rule.parent, rule.dim):
                edges = sorted({0, size, *itertools.chain(*rule.windows.values())})
                lengths = (b - a for a, b in itertools.pairwise(edges))
                options.add(cuts.shortest(tuple(cuts.chunked(n, ranks)[0] for n in lengths)))
            found |= {rule.following(tensor, Split(dim, cut)) for cut in options}
    return sorted(found - {None}, key=repr)


def local_input(tensor, layout, rank):
    piece = pieces.take(tensor, layout.region(tuple(tensor.shape), rank))  # a view: any strides
    for axis in layout.axes(Pending):
        index, ranks = layout.mesh.coordinate(rank)[axis], layout.mesh.shape[axis]
        piece = piece * 2 + 1 if index else piece - (piece * 2 + 1) * (ranks - 1)
    return piece


def check_choices(call, inputs, mesh, choices):
    expected = call.evaluate(inputs, CPU)
    sides = ([c.inputs for c in choices], [c.outputs for c in choices])
    taken, made = ([Layout(mesh, placements) for placements in zip(*side)] for side in sides)
    results = {}
    for rank in mesh.ranks:
        regions = [
            [at.region(t.shape, rank) for at, t in zip(*pair)]
            for pair in ((taken, call.inputs), (made, call.outputs))
        ]
        local = local_call(call, *regions)
        results[rank] = local.evaluate(
            [local_input(t, at, rank) for t, at in zip(inputs, taken)], CPU
        )
        assert tuple(map(TensorType.of, results[rank])) == local.outputs, (call, choices)
    for output, (layout, full) in enumerate(zip(made, expected)):
        pending = layout.axes(Pending)
        fold = pieces.FOLDS[layout.placements[pending[0]].reduction if pending else "sum"]
        for rank in mesh.ranks:
            found = functools.reduce(fold, (results[r][output] for r in mesh.group(rank, *pending)))
            wanted = pieces.take(full, layout.region(tuple(full.shape), rank))
            if any(tensor.dtype == torch.float32 for tensor in inputs):  # so were its terms
                found, wanted = found.float(), wanted.float()
            torch.testing.assert_close(found, wanted, msg=lambda text: f"{call} {choices}: {text}")


@pytest.mark.parametrize("name", CASES)
def test_every_choice_gives_the_whole_result(name):
    for call, inputs in calls_of(name).items():
        rule = rule_for(call)
        assert rule is not None or not call.inputs, f"{call.op} has no rule"
        for ranks in (2, 3) if rule else ():
            for choice in choices_of(rule, ranks):
                assert rule.admits(choice)
                check_choices(call, inputs, Mesh.of({"tp": ranks}), [choice])


@pytest.mark.parametrize("name", ["mm", "heads", "split", "pad", "embedding", "causal attention"])
def test_choices_on_two_axes_combine(name):
    for call, inputs in calls_of(name).items():
        choices = choices_of(rule_for(call), 2) if rule_for(call) else []
        for pair in itertools.islice(itertools.product(choices, choices), 0, None, 7):
            check_choices(call, inputs, Mesh.of({"dp": 2, "tp": 2}), pair)


def test_the_cases_split_every_operation_in_the_table():
    split = {
        call.name
        for name in CASES
        for call in calls_of(name)
        if (rule := rule_for(call)) and len(choices_of(rule, 2)) > 1
    }
    assert RULES.keys() - split == set()


def reversed_strides(tensor):
    order = list(reversed(range(tensor.ndim)))
    return tensor.permute(order).contiguous().permute(order)


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.ndim > 2 else tensor


def with_gaps(tensor):
    return torch.stack([tensor, torch.zeros_like(tensor)], -1)[..., 0]


@pytest.mark.parametrize("name", CASES)
def test_no_kernel_depends_on_strides(name):
    """After an exchange or a recomputation, any one operand may lie otherwise than the rest."""
    for call, inputs in calls_of(name).items():
        expected = call.evaluate(inputs, CPU)
        sides = (call.inputs, call.outputs)
        local = local_call(call, *([whole(t.shape) for t in side] for side in sides))
        for index, lay in itertools.product(
            range(len(inputs)), (reversed_strides, channels_last, with_gaps)
        ):
            found = local.evaluate([*inputs[:index], lay(inputs[index]), *inputs[index + 1 :]], CPU)
            where = f"{call}, operand {index} {lay.__name__}"
            torch.testing.assert_close(found, expected, msg=lambda text, at=where: f"{at}: {text}")
