"""precision="fp8" by torch's scaled matrix product."""

from functools import partial

import pytest
import torch
from support.cuda import only_emulated
from support.fp8 import LAYOUTS, assert_exactly_fp8
from support.small import start

from meshwright.errors import UnsupportedError
from meshwright.ir import fp8
from meshwright.job.simulator import simulate

pytestmark = pytest.mark.cuda
needs_fp8 = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 9),
    reason="needs compute capability 8.9",
)


def factor(rows, depth):
    matrix = torch.randn(rows, depth) * 10.0 ** torch.randint(-6, 6, (rows, 1))
    scales = fp8.scales(matrix.abs().amax(1, keepdim=True))
    return fp8.to_fp8(matrix, scales), scales


@needs_fp8
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_has_the_bits_of_one_cpu(layout):
    assert_exactly_fp8(*LAYOUTS[layout], device="cuda")


@needs_fp8
@pytest.mark.parametrize("sizes", [(5, 32, 16), (1, 7, 1), (1, 16, 32), (17, 40, 23)])
def test_a_product_of_any_size_is_that_of_the_cpu(sizes):
    rows, depth, columns = sizes
    (a, a_scales), (b, b_scales) = factor(rows, depth), factor(columns, depth)
    operands = a, b, a_scales, b_scales
    found = fp8.scaled_mm(*(tensor.cuda() for tensor in operands))
    unit = a_scales * b_scales.T * 256**2  # the largest that a term can be
    assert found.is_contiguous()
    torch.testing.assert_close(
        found.cpu() / unit, fp8.scaled_mm(*operands) / unit, rtol=2**-7, atol=2**-9
    )


@needs_fp8
def test_the_kernel_has_rules_of_shape_and_stride():
    (a, a_scales), (b, b_scales) = ([t.cuda() for t in factor(32, 32)] for _ in range(2))
    product = partial(torch.ops.aten._scaled_mm, out_dtype=torch.bfloat16)
    assert product(a, b.T, a_scales, b_scales.T).shape == (32, 32)
    for operands in (
        (a, b, a_scales, b_scales.T),
        (a[:, :24], b.T[:24], a_scales, b_scales.T),
        (a, b[:24].T, a_scales, b_scales[:24].T),
        (a, b.T, a_scales, b_scales),
        (a, b.T, a_scales.bfloat16(), b_scales.T.bfloat16()),
    ):
        with pytest.raises((RuntimeError, ValueError)):
            product(*operands)


@only_emulated
def test_a_device_without_fp8_refuses_it(monkeypatch):
    from emulated.runtime import PROPERTIES

    monkeypatch.setattr(PROPERTIES, "major", 8)
    with pytest.raises(UnsupportedError, match=r"compute capability 8\.9 or higher, .* has 8\.0"):
        simulate({"dp": 2}, partial(start, precision="fp8"), device="cuda")
