"""The CTC loss of each row, with lengths that are tensors and shapes that do not depend on them.

Torch's own operation takes the lengths as Python numbers. These kernels wait once for the device,
to read them. The backward one repeats the forward one, whose table has a shape that varies.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright._torch import assert_on_device, ctc_kernels

_FORWARD, _BACKWARD = ctc_kernels()


@torch.library.custom_op("meshwright::ctc", mutates_args=())
def ctc(
    scores: Tensor, targets: Tensor, lengths: Tensor, counts: Tensor, blank: int, finite: bool
) -> Tensor:
    sizes = lengths.tolist(), counts.tolist()
    losses = _FORWARD(scores, targets, *sizes, blank, finite)[0]
    return losses.masked_fill(losses == torch.inf, 0) if finite else losses


@torch.library.custom_op("meshwright::ctc_backward", mutates_args=())
def ctc_backward(
    gradient: Tensor,
    scores: Tensor,
    targets: Tensor,
    lengths: Tensor,
    counts: Tensor,
    blank: int,
    finite: bool,
) -> Tensor:
    given = scores, targets, lengths.tolist(), counts.tolist()
    saved = _FORWARD(*given, blank, finite)
    return _BACKWARD(gradient, *given, *saved, blank, finite).contiguous()


ctc.register_fake(lambda scores, *_: scores.new_empty(scores.shape[1]))
ctc_backward.register_fake(lambda _, scores, *__: scores.new_empty(scores.shape))


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return ctc_backward(gradient, *ctx.saved_tensors, *ctx.options), *[None] * 5


ctc.register_autograd(_gradients, setup_context=_keep)


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """`F.ctc_loss`. Targets that lie end to end are first given a row each."""
    scores = log_probs if log_probs.ndim == 3 else log_probs.unsqueeze(1)
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    lengths, counts = (
        torch.as_tensor(n).reshape(-1).long() for n in (input_lengths, target_lengths)
    )
    fitting = counts
    if targets.ndim == 1:
        fitting = counts.clamp_max(len(scores) + 1)  # no path gives so many, however many more
        places = (counts.cumsum(0) - counts)[:, None] + torch.arange(len(scores) + 1)
        assert_on_device(counts.sum() == len(targets), "The target lengths must add up.")
        targets = F.pad(targets, (0, 1))[places.clamp_max(len(targets))]
    losses = ctc(scores, targets.long(), lengths, fitting, blank, zero_infinity)
    if reduction == "none":
        return losses if log_probs.ndim == 3 else losses.squeeze(0)
    return {"mean": lambda: (losses / counts.clamp_min(1)).mean(), "sum": losses.sum}[reduction]()
