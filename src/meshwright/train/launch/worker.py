"""The program of one rank that `launch` has started. Its arguments are file descriptors."""

import os
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from meshwright.job.launcher import RankInfo
from meshwright.train.events import reporting_warnings
from meshwright.train.launch.stopping import blame


def main(pipe_descriptor: int, store_descriptor: int | None = None) -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # with no traceback
    place = RankInfo.from_environment()
    assert place is not None
    os.set_inheritable(pipe_descriptor, False)
    pipe = Connection(pipe_descriptor)
    function = pipe.recv()
    lifeline = threading.Thread(target=_end_with_launcher, args=(pipe,), daemon=True)
    lifeline.start()
    try:
        from meshwright.job.process_groups import serve_store  # This loads torch.

        _store = None if store_descriptor is None else serve_store(store_descriptor)
        with reporting_warnings(pipe.send):
            function(place, pipe.send)
    except Exception as error:
        with suppress(OSError):
            pipe.send(blame(place.rank, error))
        # Wait to be ended. Leaving would break the other ranks' connections, and their errors
        # would bury this one.
        lifeline.join()


def _end_with_launcher(pipe: Connection) -> None:
    with suppress(OSError):
        pipe.poll(None)  # Nothing follows the function, so this returns when the pipe closes.
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
