"""The rules of convolutions, pooling, resizing and sampling. A plane of pixels stays whole."""

import math

from meshwright.ir.call import Call
from meshwright.rules.notation import Maker, batched, einsum, last_whole
from meshwright.rules.rule import Dim, Factors, Rule


def _convolution(call: Call) -> Rule:
    """With several groups, as a depthwise convolution has, the channels are split by groups."""
    backward = call.name == "convolution_backward"
    transposed, _, groups = call.args[7:10] if backward else call.args[6:9]
    space: list[Dim] = [None] * (len(call.inputs[0].shape) - 2)
    first, second = call.inputs[1 + backward].shape[:2]
    outer: Dim = [("group", groups), (None, first // groups)]
    inner: Dim = [("group", groups), (None, second)]
    if groups == 1:
        outer, inner = "outer", "inner"
    weight = [outer, inner if groups == 1 else None, *space]
    taken, made = (outer, inner) if transposed else (inner, outer)
    x, y = ["batch", taken, *space], ["batch", made, *space]
    dims = [y, x, weight, x if call.args[-1][0] else weight] if backward else [x, weight, y]
    return Factors(call=call, dims=dims, heavy=True)


def _grid_sample(call: Call) -> Rule | None:
    """Any point of the grid may read any pixel, so the points may be split, and the pixels not."""
    rank = len(call.inputs[0].shape) - 2
    points = " ".join("dhw"[-rank:])
    image, grid, sampled = "b c" + " _" * rank, f"b {points} _", f"b c {points}"
    if not call.name.endswith("backward"):
        return einsum(f"{image}, {grid} -> {sampled}")(call)
    gradients = ", ".join((image, grid)[-len(call.outputs) :])
    return einsum(f"{sampled}, {image}, {grid} -> {gradients}")(call)


def _patches(call: Call) -> Rule:
    """`F.unfold` and `F.fold`. The elements of a patch are in the order of their channels."""
    folds = call.name == "col2im"
    image = (call.outputs if folds else call.inputs)[0].shape
    area = math.prod(call.args[1 + folds])
    batch: list[Dim] = ["batch"] * (len(image) - 3)
    elements: Dim = [("channel", image[-3]), (None, area)]
    dims = [[*batch, "channel", None, None], [*batch, elements, None]]
    return Factors(call=call, dims=dims[::-1] if folds else dims)


_ON_EACH_PLANE = {
    1: (
        *("reflection_pad1d", "replication_pad1d"),
        *("upsample_nearest1d", "_upsample_nearest_exact1d", "upsample_linear1d"),
    ),
    2: (
        *("max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d", "adaptive_max_pool2d"),
        *("reflection_pad2d", "replication_pad2d"),
        *("upsample_nearest2d", "_upsample_nearest_exact2d"),
        *("upsample_bilinear2d", "_upsample_bilinear2d_aa"),
        *("upsample_bicubic2d", "_upsample_bicubic2d_aa"),
    ),
    3: (
        *("max_pool3d_with_indices", "avg_pool3d", "_adaptive_avg_pool3d", "adaptive_max_pool3d"),
        *("reflection_pad3d", "replication_pad3d"),
        *("upsample_nearest3d", "_upsample_nearest_exact3d", "upsample_trilinear3d"),
    ),
}

IMAGES: dict[str, Maker] = {
    **dict.fromkeys(("convolution", "convolution_backward"), _convolution),
    **dict.fromkeys(("grid_sampler_2d", "grid_sampler_2d_backward"), _grid_sample),
    **dict.fromkeys(("grid_sampler_3d", "grid_sampler_3d_backward"), _grid_sample),
    **dict.fromkeys(("im2col", "col2im"), _patches),
    **{
        name + suffix: last_whole(rank)
        for rank, names in _ON_EACH_PLANE.items()
        for name in names
        for suffix in ("", "_backward")
    },
    "max_unpool2d": last_whole(2),
    "max_unpool3d": last_whole(3),
    "fractional_max_pool2d": batched(2, 1, 2, 2),
    "fractional_max_pool2d_backward": last_whole(2),
    "fractional_max_pool3d": batched(3, 1, 3, 3),
    "fractional_max_pool3d_backward": last_whole(3),
}
