"""`recompute`: activation checkpointing that keeps the results of the operations that you name."""

import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from meshwright import _torch
from meshwright.capture.marks import capturing
from meshwright.comm.transport import Transport
from meshwright.dynamic.scope import KeptMatmuls, Scope, entered, scope_of, settle_checks
from meshwright.dynamic.tensors import MeshTensor, shards_of
from meshwright.errors import InputError, UnsupportedError
from meshwright.job.current import current_transport

_OPERATIONS = ("mm", "attention", "convolution")


def recompute(
    function: Callable[..., Any], /, *args: Any, keep: Collection[str] = (), **kwargs: Any
) -> Any:
    """`function(*args, **kwargs)`, which saves no activation, and runs again in the backward pass.

    Args:
        function: A module or a function, which computes with distributed tensors.
        args: Its arguments, as are `kwargs`.
        keep: The operations whose results are saved and not computed again: any of "mm", which
            covers linear layers, "attention" and "convolution".
    """
    if isinstance(keep, str) or not set(keep) <= set(_OPERATIONS):
        raise InputError(f"keep is {keep!r}. Give a list with any of {list(_OPERATIONS)}.")
    if keep and capturing():
        raise UnsupportedError(
            "recompute with `keep` is for your own training loop. "
            'Leave it out, and give the run Strategy(recompute="selective").'
        )
    weights = function.parameters() if isinstance(function, nn.Module) else ()
    tensors = itertools.chain(_torch.tree_leaves((args, kwargs)), weights)
    marked = next((shards_of(t) for t in tensors if isinstance(t, MeshTensor)), None)
    matmuls, runs = KeptMatmuls(deque(), names=frozenset(keep)), itertools.count()
    structure = _torch.tree_flatten((args, kwargs))[1]

    def run(*leaves: Any) -> Any:
        given, named = structure.unflatten(leaves)
        if not keep:
            return function(*given, **named)
        transport = current_transport() if marked is None else marked.transport
        with _keeping(matmuls.taken() if next(runs) else matmuls, transport):
            return function(*given, **named)

    return checkpoint(run, *_torch.tree_leaves((args, kwargs)), use_reentrant=False)


@contextmanager
def _keeping(matmuls: KeptMatmuls, transport: Transport) -> Iterator[None]:
    with ExitStack() as stack:
        present = scope_of(transport)
        if (scope := present) is None:
            stack.enter_context(entered(scope := Scope(None), transport))
        outer, scope.matmuls = scope.matmuls, matmuls
        try:
            yield
        finally:
            scope.matmuls = outer
    if present is None and not matmuls.reuses:
        settle_checks(scope.checks, transport)
