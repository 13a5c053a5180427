"""The file lock that keeps two processes from writing to one folder."""

import fcntl
from typing import IO, Any


def try_lock(file: int | IO[Any]) -> bool:
    """Lock an open file until it is closed. This gives False if another process has the lock.

    Some cluster file systems have no locks. That is no reason to refuse work, so it gives True.
    """
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True
