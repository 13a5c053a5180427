"""Which module and which line of the user's code is running, read off the Python stack."""

import os
import sys
from collections.abc import Iterator
from functools import cache
from types import FrameType

from torch import nn

_MODULE_CALL = nn.Module._call_impl.__code__

_CALLERS = ("meshwright.models.", "meshwright.train.")
"""Our own packages that use the library as a user's script does."""


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


@cache
def _is_library(module: str) -> bool:
    is_ours = module.startswith("meshwright.") and not module.startswith(_CALLERS)
    return is_ours or module.partition(".")[0] in ("torch", "contextlib")


def is_users_frame(frame: FrameType) -> bool:
    """Whether a frame runs the model's code or the script's, and not torch's or ours."""
    return not _is_library(str(frame.f_globals.get("__name__")))


def source_line() -> str:
    """`file:line` of the innermost frame of the user's code."""
    frame = next(filter(is_users_frame, _frames()), None)
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


def running_modules() -> list[nn.Module]:
    """The modules that are being called, outermost first."""
    return [frame.f_locals["self"] for frame in _frames() if frame.f_code is _MODULE_CALL][::-1]


def outermost_call() -> object:
    """An object that is the same for as long as the outermost module's call lasts."""
    calls = [frame for frame in _frames() if frame.f_code is _MODULE_CALL]
    return calls[-1].f_locals.setdefault("_meshwright_call", object()) if calls else object()


class Paths:
    """The names of the modules in `model`, or by default in the outermost one that is running."""

    def __init__(self, model: nn.Module | None = None) -> None:
        self._fixed = model is not None
        self._paths: dict[int, str] = {}
        self._models: list[nn.Module] = []  # held, so that their ids are not used again
        if model is not None:
            self._learn(model)

    def _learn(self, model: nn.Module) -> None:
        self._models.append(model)
        self._paths.update({id(module): path for path, module in model.named_modules()})

    def running(self) -> str:
        """The name of the innermost running module that has one."""
        for frame in _frames():
            if frame.f_code is _MODULE_CALL:
                module = id(frame.f_locals["self"])
                if module not in self._paths and not self._fixed:
                    outermost = running_modules()[0]
                    if id(outermost) not in self._paths:
                        self._learn(outermost)
                if module in self._paths:
                    return self._paths[module]
        return ""


def here() -> str:
    """The place, for an error message."""
    path, line = Paths().running(), source_line()
    return f"in {path} ({line})" if path else f"at {line}"
