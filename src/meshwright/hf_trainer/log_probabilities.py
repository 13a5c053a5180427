"""TRL's log-probabilities, written with plain operations so that a mesh can split them.

TRL computes them in tiles of tokens and of the vocabulary, to save one device's memory. Those tiles
cut across the shards of `dp` and `tp`, and across micro-batches, so every rank would compute all of
them. The formulas here are the same, and the mesh divides the logits instead.
"""

import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_MODULE, _NAME = "trl.trainer.utils", "_ChunkedLogProbFunction"
_step = threading.local()


@contextmanager
def without_tiles() -> Iterator[None]:
    """It acts on this thread alone, and only where TRL has been imported."""
    names = vars(sys.modules[_MODULE]) if _MODULE in sys.modules else {}
    if _NAME in names and not isinstance(names[_NAME], _Switch):
        names[_NAME] = _Switch(names[_NAME])
    _step.is_on = True
    try:
        yield
    finally:
        _step.is_on = False


class _Switch:
    def __init__(self, tiled: Any) -> None:
        self._tiled = tiled

    def apply(self, *args: Any) -> Any:
        """The arguments after the ninth choose among the vocabulary, and those keep their tiles."""
        if getattr(_step, "is_on", False) and len(args) >= 9 and all(a is None for a in args[9:]):
            return _per_token(*args[:9])
        return self._tiled.apply(*args)


def _per_token(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    _tile: int,
    cap: float | None,
    scale: float,
    wanted: Collection[str],
) -> tuple[Tensor | None, ...]:
    logits = F.linear(hidden, weight.to(hidden.dtype), bias).float() * scale
    logits = (logits if cap is None else cap * torch.tanh(logits / cap)) / temperature
    log_p = logits.log_softmax(-1)
    optional = {
        "entropy": lambda: -(log_p.exp() * log_p).sum(-1),
        "log_sum_sq_probs": lambda: (2 * log_p.detach()).logsumexp(-1),
        "mean_logits": lambda: logits.detach().mean(-1),
        "is_top1": lambda: logits.argmax(-1) == targets,
    }
    others = (compute() if name in wanted else None for name, compute in optional.items())
    return -F.nll_loss(log_p, targets, reduction="none"), *others, None
