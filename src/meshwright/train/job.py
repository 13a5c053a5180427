"""A process's place in a job, and how a job fails."""

import os
import signal
import traceback
from dataclasses import dataclass

from meshwright.errors import InputError, MeshwrightError

STOPPED = 128 + signal.SIGTERM
"""The exit status of a run that SIGTERM has stopped."""


class RunError(MeshwrightError):
    """A run that had good input could not go on."""


@dataclass(frozen=True)
class Place:
    """One process among the ranks of a job, and among those of its host."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int

    @classmethod
    def from_environment(cls) -> "Place | None":
        """What torchrun or our own launcher says. None outside a job."""
        if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
            return None
        rank, world_size = _number("RANK"), _number("WORLD_SIZE")
        return cls(rank, world_size, _number("LOCAL_RANK", rank), _number("LOCAL_WORLD_SIZE", 1))

    def environment(self) -> dict[str, str]:
        return {name.upper(): str(value) for name, value in vars(self).items()}


def blame(rank: int, error: BaseException) -> MeshwrightError:
    """The error that the user sees for an exception on `rank`. Only a surprise has a traceback."""
    if isinstance(error, InputError):
        return InputError(str(error))
    if isinstance(error, RunError):
        return RunError(str(error))
    return RunError(f"rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")


def _number(name: str, default: int = 0) -> int:
    text = os.environ.get(name, str(default))
    if not text.isdecimal():
        raise InputError(f'the variable {name} is "{text}". Set it to a number, or unset it.')
    return int(text)
