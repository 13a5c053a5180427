"""Autocast follows CUDA's table, on the CPU too."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from support.autocast_cases import CASES, LOW, operands, results_on
from support.compare import sgd
from torch import nn
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from meshwright import _torch
from meshwright.backends import autocast
from meshwright.capture.precision import mixed_precision
from meshwright.job.simulator import simulate
from meshwright.manual.precision import with_cudas_table

MODES = pytest.mark.parametrize("mode", ["static", "dynamic"])
TYPES = pytest.mark.parametrize("low", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])


def test_every_operation_in_the_dispatchers_list_for_cuda_has_a_rule():
    rules = autocast.rules()
    assert len(listed := _torch.autocast_operations("cuda")) > 100
    assert [op for op in listed if rules.get(op) is None] == []
    assert {op for op, rule in rules.items() if rule is not None} == set(listed)


def test_what_only_the_cpu_casts_is_left_alone_unless_it_has_no_kernel():
    kept = set(_torch.autocast_operations("cpu")) - autocast.rules().keys()
    names = {op.overloadpacket.__name__ for op in kept}
    assert {name for name in names if not name.startswith(("linalg_", "fft_"))} <= {
        *("cholesky", "cholesky_inverse", "cholesky_solve", "geqrf", "inverse", "lu_solve", "qr"),
        *("_lu_with_info", "orgqr", "ormqr", "pinverse", "svd", "triangular_solve", "stft"),
        *("polar", "view_as_complex", "quantile", "nanquantile", "ctc_loss", "mkldnn_rnn_layer"),
        *("fake_quantize_per_tensor_affine", "multilabel_margin_loss_forward"),
        *("_grid_sampler_2d_cpu_fallback", "avg_pool3d", "trace"),
        "index_copy",  # It is cast only where the types differ, which CUDA refuses.
    }


@TYPES
@pytest.mark.parametrize(
    "function",
    [
        lambda v: F.adaptive_avg_pool3d(v, 2),
        lambda v: F.adaptive_max_pool3d(v, 2),
        lambda v: F.fractional_max_pool2d(v[0], 2, 2),
        lambda v: F.fractional_max_pool3d(v, 2, 2),
        lambda v: F.max_unpool2d(*F.max_pool2d(v[0], 2, return_indices=True), 2),
        lambda v: F.max_unpool3d(*F.max_pool3d(v, 2, return_indices=True), 2),
        lambda v: F.grid_sample(v[0], v[0, ..., :2], align_corners=False),
        lambda v: F.grid_sample(v, v[..., :3], align_corners=False),
        lambda v: F.pad(v, (1,) * 6, "replicate"),
        lambda v: F.pad(v[0, 0], (1, 1), "reflect"),
    ],
)
def test_operations_that_cuda_leaves_in_16_bits_run_so(function, low):
    volume = torch.rand(1, 1, 4, 4, 4, dtype=low, requires_grad=True)
    with autocast.casting_as_cuda("cpu"), torch.autocast("cpu", low):
        result = function(volume)
    result.sum().backward()
    assert result.dtype == low
    assert volume.grad.any()


@pytest.mark.filterwarnings("ignore::meshwright.MeshwrightWarning")
@MODES
@TYPES
def test_each_operation_has_cudas_type_and_the_right_value(mode, low):
    found = simulate({"dp": 2}, lambda mesh: results_on(mesh, low, mode))[0]
    types = {name: low if kind == LOW else torch.float32 for name, (kind, _) in CASES.items()}
    assert {name: result.dtype for name, result in found.items()} == types
    h, x = operands(low)
    for name, (_, function) in CASES.items():
        exact = function(h.double(), x.double())
        rounds_inside = types[name] == low or name in ("cosine_similarity", "2 ** h")
        tolerance = 2 * torch.finfo(low).eps if rounds_inside else 1e-5
        torch.testing.assert_close(found[name].double(), exact, rtol=tolerance, atol=1e-6, msg=name)


def test_torchs_own_table_is_back_afterwards():
    h = torch.ones(2, dtype=torch.bfloat16)
    with mixed_precision(mw.Strategy(precision="bf16"), "cpu"):
        assert h.exp().dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        assert h.exp().dtype == torch.bfloat16


def test_a_forced_operation_still_writes_into_out():
    h, out = torch.ones(2, dtype=torch.bfloat16), torch.zeros(2, dtype=torch.bfloat16)
    with mixed_precision(mw.Strategy(precision="bf16", high_precision_ops=["sqrt"]), "cpu"):
        torch.sqrt(h, out=out)
    assert out.tolist() == [1, 1]


def test_the_users_list_wins_over_the_table():
    h = torch.ones(2, dtype=torch.bfloat16)
    with mixed_precision(mw.Strategy(precision="bf16", low_precision_ops=["pow", "sum"]), "cpu"):
        assert {t.dtype for t in (h**2, 2**h, h.pow(2), h.sum())} == {torch.bfloat16}


class Normalised(nn.Module):
    """In 16 bits the squares overflow, and every row becomes zero."""

    def __init__(self, checkpointed=False):
        super().__init__()
        self.linear, self.checkpointed = nn.Linear(4, 4, bias=False), checkpointed
        self.linear.weight.data = 300 * torch.eye(4)

    def rows(self, x):
        h = self.linear(x)
        return h * torch.rsqrt(h.pow(2).sum(-1, keepdim=True))

    def forward(self, x):
        rows = checkpoint(self.rows, x, use_reentrant=False) if self.checkpointed else self.rows(x)
        return {"loss": rows[:, 0].mean(), "norm": rows.pow(2).sum(-1).mean()}


FP16 = {"compile": False, "precision": "fp16", "autocast": True, "loss_scale": 1024}


@MODES
@pytest.mark.parametrize(
    ("checkpointed", "options"),
    [(False, {}), (True, {}), (False, {"recompute": "full", "micro_batches": 2})],
)
def test_rows_near_300_are_normalised_in_fp16(mode, checkpointed, options):
    x, plain = 1 + torch.rand(4, 4, generator=torch.Generator().manual_seed(0)) / 10, Normalised()
    plain(x)["loss"].backward()

    def script(mesh):
        model, strategy = Normalised(checkpointed), mw.Strategy(**FP16, **options)
        run = mw.distribute(
            model, sgd(model), x, mesh, loss_fn=lambda y, _: y, strategy=strategy, mode=mode
        )
        run(x)
        return run.metrics["norm"].item(), run.full_gradients()["linear.weight"]

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        norm, gradient = simulate({"dp": 2}, script)[0]
    assert norm == pytest.approx(1.0, abs=1e-6)
    torch.testing.assert_close(gradient, plain.linear.weight.grad, rtol=4e-3, atol=0)


@MODES
def test_a_region_for_cuda_holds_when_a_checkpoint_runs_again(mode):
    class Exact(Normalised):
        def rows(self, x):
            with torch.autocast("cuda", enabled=False):
                return self.linear(x).sin()

    x, plain = torch.rand(4, 4, generator=torch.Generator().manual_seed(0)), Exact()
    plain(x)["loss"].backward()

    def script(mesh):
        model, strategy = Exact(checkpointed=True), mw.Strategy(**FP16)
        run = mw.distribute(
            model, sgd(model), x, mesh, loss_fn=lambda y, _: y, strategy=strategy, mode=mode
        )
        run(x)
        return run.full_gradients()["linear.weight"]

    torch.testing.assert_close(simulate({"dp": 1}, script)[0], plain.linear.weight.grad)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_manual_runs_have_the_table_too(compiled):
    def function(h):
        with torch.autocast("cpu", enabled=False):
            plain = h.exp()
        joined = torch.cat([h, -h])
        return plain, joined, joined.pow(2)

    function = torch.compile(function, fullgraph=True, backend="aot_eager", disable=not compiled)
    with with_cudas_table(torch.device("cpu")), torch.autocast("cpu", torch.bfloat16):
        results = function(torch.ones(2, dtype=torch.bfloat16, requires_grad=True))
    assert [result.dtype for result in results] == [torch.bfloat16, torch.bfloat16, torch.float32]


@MODES
def test_running_statistics_in_16_bits_are_updated(mode):
    x, plain = 3 + torch.rand(8, 4, generator=torch.Generator().manual_seed(0)), nn.BatchNorm1d(4)
    plain(x)

    def script(mesh):
        model, strategy = nn.BatchNorm1d(4).bfloat16(), mw.Strategy(compile=False, precision="bf16")
        run = mw.distribute(
            model, sgd(model), x, mesh, loss_fn=lambda y, _: y.sum(), strategy=strategy, mode=mode
        )
        run(x)
        return run.full_state_dict()["running_mean"]

    torch.testing.assert_close(simulate({"dp": 2}, script)[0], plain.running_mean.bfloat16())
