"""Putting code of ours around a module's `forward` for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def wrapping_forward(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Inside, the module's hooks surround `wrapper(forward, *args, **kwargs)`."""
    own, forward = vars(module).get("forward"), module.forward
    vars(module)["forward"] = lambda *args, **kwargs: wrapper(forward, *args, **kwargs)
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own
