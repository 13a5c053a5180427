"""How a job fails."""

import signal
import traceback

from meshwright.errors import InputError, MeshwrightError

STOPPED = 128 + signal.SIGTERM
"""The exit status of a run that SIGTERM has stopped."""


class RunError(MeshwrightError):
    """A run that had good input could not go on."""


def blame(rank: int, error: BaseException) -> MeshwrightError:
    """The error that the user sees for an exception on `rank`. Only a surprise has a traceback."""
    if isinstance(error, InputError):
        return InputError(str(error))
    if isinstance(error, RunError):
        return RunError(str(error))
    return RunError(f"rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")
