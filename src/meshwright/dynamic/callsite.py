"""Which module and which line of the user's code is running, read off the Python stack."""

import os
import sys
from collections.abc import Iterator
from types import FrameType

import torch
from torch import nn

_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.join(os.path.dirname(os.__file__), "contextlib.py"),
)
_MODULE_CALL = nn.Module._call_impl.__code__


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def source_line() -> str:
    """`file:line` of the innermost code that is neither torch's nor ours."""
    for frame in _frames():
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
    return ""


def running_modules() -> list[nn.Module]:
    """The modules that are being called, outermost first."""
    return [f.f_locals["self"] for f in _frames() if f.f_code is _MODULE_CALL][::-1]


def module_path(model: nn.Module | None = None) -> str:
    """The innermost running module's name in `model`, which defaults to the outermost one."""
    running = running_modules()
    if not running:
        return ""
    paths = {id(m): path for path, m in (running[0] if model is None else model).named_modules()}
    return next((paths[id(module)] for module in reversed(running) if id(module) in paths), "")


def here() -> str:
    """The place, for an error message."""
    path, line = module_path(), source_line()
    return f"in {path} ({line})" if path else f"at {line}"
