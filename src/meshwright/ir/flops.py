"""The arithmetic of an operation, for the planner's costs, for MFU and for recomputation."""

import math
from collections.abc import Sequence

from meshwright.layout.placement import Shape

KEPT_BY_SELECTIVE_RECOMPUTE = {"mm", "routed_mm", "topk", "attention", "convolution", "lookup"}
"""With recompute="selective", both modes keep the results of these, and compute the rest again."""


def multiply_adds(name: str, inputs: Sequence[Shape], result: Shape) -> int:
    """Of the products in an operation. Attention counts as unmasked."""
    if name in ("mm", "bmm", "scaled_mm", "routed_mm", "grouped_mm"):
        return math.prod(result) * inputs[0][-1]
    if name in ("routed_outer", "grouped_outer"):
        return sum(map(math.prod, inputs[::3])) * result[-1]
    if name == "attention":
        return 2 * math.prod(result) * inputs[1][2]
    if name == "attention_backward":  # it computes the scores again
        return 5 * math.prod(result) * inputs[2][2]
    if name == "convolution":
        return math.prod(result) * math.prod(inputs[1][1:])
    if name == "convolution_backward":
        return math.prod(inputs[0]) * math.prod(inputs[2][1:])
    return 0
