"""The operations of a product in fp8.

Each row of the left factor and each column of the right one has a scale of its own, a power of two.
So a token's scale follows from that token alone, and a weight's from that weight alone, and neither
depends on which tokens share a rank or a micro-batch. The scales of a weight's gradient would span
all tokens of the batch, so that product stays in bf16.
"""

import torch
from torch import Tensor

from meshwright.backends.registry import backend_of

FP8 = torch.float8_e4m3fn
SCALES, TO_FP8, SCALED_MM = "mw.fp8_scales", "mw.to_fp8", "mw.scaled_mm"

SMALLEST_PEAK = 2.0**-60
"""A row of zeros needs some scale, and the product of two scales must not underflow."""
_EXPONENT_BITS = 0x7F800000


def scales(peaks: Tensor) -> Tensor:
    """The powers of two that bring each row's largest magnitude, in fp32, between 128 and 256.

    The type reaches 448, so nothing overflows. A row that is not finite gives NaN in the product.
    """
    powers = peaks.clamp(min=SMALLEST_PEAK).view(torch.int32) & _EXPONENT_BITS
    return powers.view(torch.float32) / 128


def to_fp8(matrix: Tensor, row_scales: Tensor) -> Tensor:
    return (matrix.float() / row_scales).to(FP8).contiguous()


def scaled_mm(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> Tensor:
    """`(a * a_scales) @ (b * b_scales).T`, summed in fp32 and rounded to bf16."""
    return backend_of(a.device.type).scaled_mm(a, b, a_scales, b_scales)
