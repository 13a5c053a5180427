"""Telling an optimizer's own update, on shards, from the user's hooks, which see whole tensors."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar

from torch import optim

from meshwright import _torch

F = TypeVar("F", bound=Callable[..., Any])
_ON_SHARES = "_meshwright_on_shares"
_NOT_USERS = ("meshwright.", "torch.optim.lr_scheduler", "torch.profiler")


def on_shares(hook: F) -> F:
    """Mark a step hook that treats each element by itself, as part of the update."""
    setattr(hook, _ON_SHARES, True)
    return hook


def has_users_code(optimizer: optim.Optimizer) -> bool:
    """Whether `step` has hooks or a wrapper, other than ours and a scheduler's."""
    if not _torch.runs_step_hooks(optimizer):
        return False
    tables = (*_torch.step_hooks(optimizer), *_torch.global_step_hooks())
    code = [hook for table in tables for hook in table.values() if not hasattr(hook, _ON_SHARES)]
    code += [vars(optimizer)["step"]] if "step" in vars(optimizer) else []
    homes = (getattr(each, "__globals__", {}).get("__name__", "") for each in code)
    return not all(home.startswith(_NOT_USERS) for home in homes)


@contextmanager
def around_own_step(
    optimizer: optim.Optimizer, context: Callable[[], AbstractContextManager[None]]
) -> Iterator[None]:
    """Inside, `step` enters `context()` after the user's pre-hooks, until their post-hooks."""
    if not _torch.runs_step_hooks(optimizer):
        with context():
            yield
        return
    depth = 0  # A subclass's `step` that calls its parent's may run the hooks twice.

    @on_shares
    def enter(*_: Any) -> None:
        nonlocal depth
        if (depth := depth + 1) == 1:
            entered.enter_context(context())

    @on_shares
    def leave(*_: Any) -> None:
        nonlocal depth
        if not (depth := depth - 1):
            entered.close()

    before, after = _torch.step_hooks(optimizer)
    ours = [[key for key, hook in t.items() if hasattr(hook, _ON_SHARES)] for t in (before, after)]
    with (
        ExitStack() as entered,
        optimizer.register_step_pre_hook(enter),
        optimizer.register_step_post_hook(leave) as last,
    ):
        for key in ours[0]:
            before.move_to_end(key)
        for key in reversed([*ours[1], last.id]):
            after.move_to_end(key, last=False)
        yield
