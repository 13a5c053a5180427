"""Marks turned off, so that a marked model can be built and run as the plain one on one device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from inspect import signature
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

_off: ContextVar[bool] = ContextVar("marks are off", default=False)


def marks_are_off() -> bool:
    return _off.get()


@contextmanager
def unmarked() -> Iterator[None]:
    token = _off.set(True)
    try:
        yield
    finally:
        _off.reset(token)


def on_one_device(plain: Callable[..., Any] = lambda first, *_: first) -> Callable[[F], F]:
    """What a mark is while marks are off. `plain` gets all of its arguments, in their order."""

    def decorate(mark: F) -> F:
        @wraps(mark)
        def either(*args: Any, **kwargs: Any) -> Any:
            if not _off.get():
                return mark(*args, **kwargs)
            bound = signature(mark).bind(*args, **kwargs)
            bound.apply_defaults()
            return plain(*bound.arguments.values())

        return cast(F, either)

    return decorate
