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
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait

from meshwright.errors import InputError, MeshwrightError
from meshwright.host import memory_bytes, threads_for
from meshwright.job.launcher import LOOPBACK, RankInfo, on_loopback
from meshwright.limits import MOST
from meshwright.train.events import Event, Reporter
from meshwright.train.launch.stopping import STOP_SIGNALS, RunError, on_stop_signals

RankFunction = Callable[[RankInfo, Reporter], None]
"""What each rank does. It is pickled, so it is a module's function or a `partial` of one."""

_POLL_SECONDS = 0.2
_GRACE_SECONDS = 0.5
_PROCESS_BYTES = 400 << 20
"""A rank's memory once it has imported torch."""


@dataclass(frozen=True)
class _Worker:
    rank: int
    process: subprocess.Popen[bytes]
    pipe: Connection

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS: the latter, for a zombie
            os.killpg(self.process.pid, number)


def launch(function: RankFunction, world_size: int, report: Reporter) -> None:
    """Run `function` on every rank, and pass their events to `report`.

    Raises:
        InputError: A rank raised one.
        RunError: A rank raised anything else, or died.
        SystemExit: A signal has stopped the ranks. The first is passed on, so that they can save.
    """
    check_processes(world_size)
    workers: list[_Worker] = []

    def leave(number: int) -> None:
        raise SystemExit(128 + number)

    def pass_on(number: int) -> None:
        if len(workers) < world_size:
            leave(number)
        for worker in workers:
            worker.process.send_signal(number)

    with on_stop_signals(pass_on, leave):
        try:
            # Left to itself, torch's store listens on every interface. Rank 0 inherits this one.
            with socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN) as store:
                for rank in range(world_size):
                    workers.append(
                        _start(function, RankInfo(rank, world_size, rank, world_size), store)
                    )
            _supervise(workers, report)
        finally:
            _stop(workers)


def check_processes(count: int) -> None:
    if count > (most := min(MOST["local processes"], max(memory_bytes() // _PROCESS_BYTES, 2))):
        raise InputError(
            f"the job has {count:,} ranks, and this machine can start {most} processes at most. "
            "Give a smaller --mesh or --devices, or start it on several hosts with torchrun. "
            "`meshwright plan` and `meshwright verify` take a large mesh on one machine."
        )


def _start(function: RankFunction, place: RankInfo, store: socket.socket) -> _Worker:
    host, port = store.getsockname()
    threads = str(threads_for(place.world_size))
    environment = {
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
            [sys.executable, "-P", "-m", "meshwright.train.launch.worker", *map(str, inherited)],
            env=environment,
            stdin=subprocess.DEVNULL,
            pass_fds=inherited,
            start_new_session=True,
        )
    with suppress(OSError):  # A worker that is dead already is found by `_supervise`.
        ours.send(function)
    return _Worker(place.rank, process, ours)


def _supervise(workers: list[_Worker], report: Reporter) -> None:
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
        if (number := -status if status < 0 else status - 128) in STOP_SIGNALS:
            raise SystemExit(128 + number)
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
