"""Start the ranks of a job on this machine, and see that none outlives it.

Each worker leads a process group of its own, so one signal also ends the compilers that it has
started, and holds one pipe to this process. Events and errors come up the pipe. If this process
is killed, the pipe closes and the worker ends itself.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from types import FrameType

from meshwright.errors import InputError, MeshwrightError
from meshwright.host import threads_for
from meshwright.layout.place import LOOPBACK, Place, on_loopback
from meshwright.train.events import Event, Report
from meshwright.train.job import STOPPED, RunError

Task = Callable[[Place, Report], None]
"""What each rank does. It is pickled, so it is a module's function or a `partial` of one."""

_POLL_SECONDS = 0.2
_GRACE_SECONDS = 0.5


@dataclass(frozen=True)
class _Worker:
    rank: int
    process: subprocess.Popen[bytes]
    pipe: Connection

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS: the latter, for a zombie
            os.killpg(self.process.pid, number)


def launch(task: Task, world_size: int, report: Report) -> None:
    """Run `task` on every rank, and pass their events to `report`.

    Raises:
        InputError: A rank raised one.
        RunError: A rank raised anything else, or died.
        SystemExit: The ranks were stopped by SIGTERM.
    """
    workers: list[_Worker] = []
    with _handling_signals(workers):
        try:
            # Left to itself, torch's store listens on every interface. Rank 0 inherits this one.
            with socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN) as store:
                for rank in range(world_size):
                    workers.append(_start(task, Place(rank, world_size, rank, world_size), store))
            _supervise(workers, report)
        finally:
            _stop(workers)


def _start(task: Task, place: Place, store: socket.socket) -> _Worker:
    host, port = store.getsockname()
    threads = str(threads_for(place.world_size))
    environment = {
        "RAYON_NUM_THREADS": threads,  # the tokenizer's
        # Or glibc returns each step's memory to the system, and the next step faults it in again.
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
        "PYTHONHASHSEED": "0",  # so that a loop over a set has one order, on all ranks and runs
        **os.environ,
        **place.environment(),
        "OMP_NUM_THREADS": threads,
        "MASTER_ADDR": host,
        "MASTER_PORT": str(port),
        **on_loopback(),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    ours, theirs = Pipe()
    with theirs:
        inherited = [theirs.fileno(), store.fileno()] if place.rank == 0 else [theirs.fileno()]
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "meshwright.train.worker", *map(str, inherited)],
            env=environment,
            stdin=subprocess.DEVNULL,
            pass_fds=inherited,
            start_new_session=True,
        )
    with suppress(OSError):  # A worker that is dead already is found by `_supervise`.
        ours.send(task)
    return _Worker(place.rank, process, ours)


def _supervise(workers: list[_Worker], report: Report) -> None:
    pipes = [worker.pipe for worker in workers]
    while True:
        done = all(worker.process.poll() is not None for worker in workers)
        for message in _receive(pipes):
            if not isinstance(message, MeshwrightError):
                report(message)
                continue
            if not isinstance(message, InputError):
                # A rank's death shows in the others as a broken connection. Name the cause.
                time.sleep(_POLL_SECONDS)
                _check_alive(workers)
            raise message
        _check_alive(workers)
        if done:
            return


def _receive(pipes: list[Connection]) -> Iterator[Event | MeshwrightError]:
    """Wait briefly for messages, and give all that have come. A closed pipe leaves `pipes`."""
    ready = wait(pipes, _POLL_SECONDS)
    for pipe in [pipe for pipe in pipes if pipe in ready]:
        try:
            while pipe.poll():
                yield pipe.recv()
        except (EOFError, OSError):
            pipes.remove(pipe)


def _check_alive(workers: list[_Worker]) -> None:
    for worker in workers:
        status = worker.process.poll() or 0
        if status in (STOPPED, -signal.SIGTERM):
            raise SystemExit(STOPPED)
        if status > 0:
            raise RunError(f"rank {worker.rank} exited with status {status}.")
        if status < 0:
            hint = " If nobody killed it, memory ran out." if status == -signal.SIGKILL else ""
            cause = f"signal {-status} ({signal.strsignal(-status)})"
            raise RunError(f"rank {worker.rank} was ended by {cause}.{hint}")


def _stop(workers: list[_Worker]) -> None:
    for worker in workers:
        worker.signal(signal.SIGTERM)  # A compiler then removes its half-written output.
    deadline = time.monotonic() + _GRACE_SECONDS
    for worker in workers:
        with suppress(subprocess.TimeoutExpired):
            worker.process.wait(max(deadline - time.monotonic(), 0))
    for worker in workers:
        worker.signal(signal.SIGKILL)
        worker.process.wait()
        worker.pipe.close()


@contextmanager
def _handling_signals(workers: list[_Worker]) -> Iterator[None]:
    """The first SIGTERM is passed on, so that the ranks can save. Others run the clean-up."""
    passed_on = False

    def leave(number: int, frame: FrameType | None) -> None:
        nonlocal passed_on
        if number != signal.SIGTERM or passed_on or not workers:
            raise SystemExit(128 + number)
        passed_on = True
        for worker in workers:
            worker.process.send_signal(number)

    previous = {
        number: signal.signal(number, leave)
        for number in (signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) != signal.SIG_IGN  # as nohup leaves it
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
