"""A thread on each rank that ends a job which has stopped, and finds the rank at fault.

A rank whose time runs out raises an alarm in the job's store. Every thread that sees the alarm
writes down where its rank is. A rank that writes nothing is frozen or cut off. Failing that, the
fault is with those that are not waiting for others.

Slow work has a long time. So that a lost host is noticed sooner, each thread also leaves a pulse
in the store, and watches that of the next rank.
"""

import json
import math
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from meshwright._torch import has_unfinished_nccl_work, nccl_flight_record
from meshwright.backends import async_copies
from meshwright.backends.cpu import shared_memory
from meshwright.comm.transport import Transport
from meshwright.job import process_transport
from meshwright.train.launch.stopping import RunError

_LONG_SECONDS = 3600.0
_ANSWER_SECONDS = 3.0
_SILENT_SECONDS = 20.0
_GONE = b"done"
_WAITING_IN = (dist, process_transport, shared_memory, async_copies)
"""A rank whose innermost frame belongs to one of these modules is waiting for other ranks."""
_TRACES = "nccl-traces"
_NAMED = 8


class _Position(NamedTuple):
    waits: bool
    place: str


def long_timeout(timeout: float) -> float:
    """The time limit for work that is slow by nature: loading, compiling and saving."""
    return max(timeout, _LONG_SECONDS)


class Watchdog:
    """Every rank makes one, in its main thread. `abort` is called from another thread.

    On GPUs, each rank of a stalled job leaves NCCL's record of its last collectives in `folder`.
    """

    def __init__(
        self,
        transport: Transport,
        timeout: float,
        abort: Callable[[RunError], None],
        folder: Path | None = None,
    ) -> None:
        self._has_nccl = transport.device.type == "cuda" and transport.world_size > 1
        self._traces = (folder or Path("runs")) / _TRACES
        self._rank, self._timeout, self._abort = transport.rank, timeout, abort
        self._interval = min(max(timeout / 60, 0.2), 10)
        self._thread, self._closed = threading.get_ident(), threading.Event()
        self._alarm = threading.Event()
        self._answers: dict[int, _Position] | None = None
        self._heard = math.inf
        self.expect("the start", slow=True)
        # A restarted job may find the keys of its earlier self in the store.
        self._prefix = transport.broadcast_object(f"watchdog {time.time_ns()}")
        self._hosts = transport.broadcast_object(transport.gather_object(socket.gethostname()))
        self._asking = threading.Thread(target=self._ask, daemon=True)
        self._asking.start()
        threading.Thread(target=self._watch, daemon=True).start()

    def expect(self, task: str, slow: bool = False) -> None:
        """Say that the last piece of work is done, and start the clock for this one."""
        seconds = long_timeout(self._timeout) if slow else self._timeout
        self._task = (task, seconds, time.monotonic() + seconds)

    def close(self) -> None:
        self._closed.set()
        self._asking.join(_ANSWER_SECONDS)

    def _watch(self) -> None:
        """This thread never touches the store, which may be what has stalled."""
        while not self._closed.wait(self._interval):
            task, seconds, deadline = self._task
            if time.monotonic() > self._heard + max(self._timeout, _SILENT_SECONDS):
                seconds, deadline = self._timeout, 0
            if time.monotonic() > deadline or self._alarm.is_set():
                self._alarm.set()
                self._asking.join(4 * self._interval + 3 * _ANSWER_SECONDS)
                self._abort(
                    RunError(
                        f"the job stalled: {task} has taken over {seconds:g} s. {self._verdict()} "
                        "If it needs that long, raise the key timeout: --set timeout=SECONDS."
                        + f" For torchfrtrace, see {self._traces}."
                        * self._has_nccl
                    )
                )
                return

    def _ask(self) -> None:
        if len(self._hosts) == 1:
            while not self._alarm.is_set() and not self._closed.wait(self._interval):
                pass
            self._answers = {0: self._position()}
            return
        with suppress(RuntimeError, LookupError):  # The verdict says that the store is gone.
            address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            client = dist.TCPStore(*address, timeout=timedelta(seconds=60), wait_for_workers=False)
            store: Any = dist.PrefixStore(self._prefix, client)
            own, watched = (f"pulse {(self._rank + n) % len(self._hosts)}" for n in (0, 1))
            last = None
            while not (self._alarm.is_set() or store.check(["alarm"])):
                store.set(own, str(time.time_ns()))
                pulse = store.get(watched) if store.check([watched]) else b""
                if pulse != last or pulse == _GONE:
                    last, self._heard = pulse, time.monotonic()
                if self._closed.wait(self._interval):
                    store.set(own, _GONE)
                    return
            self._alarm.set()
            store.set("alarm", "")
            store.append("answers", json.dumps([self._rank, *self._position()]) + "\n")
            self._leave_trace()
            time.sleep(2 * self._interval + _ANSWER_SECONDS)
            answers = map(json.loads, store.get("answers").splitlines())
            self._answers = {rank: _Position(*position) for rank, *position in answers}

    def _position(self) -> _Position:
        frame = sys._current_frames().get(self._thread) or sys._getframe()
        module = f"{frame.f_globals.get('__name__')}."
        waits = any(module.startswith(f"{known.__name__}.") for known in _WAITING_IN)
        # A GPU's host does not wait in a collective. It runs on, until the GPU's queue is full.
        waits = waits or (self._has_nccl and has_unfinished_nccl_work())
        code = frame.f_code
        return _Position(waits, f"{code.co_name} ({code.co_filename}, line {frame.f_lineno})")

    def _leave_trace(self) -> None:
        """Torch would write it only at its own time limit, which is far longer than ours."""
        if self._has_nccl:
            with suppress(OSError):
                self._traces.mkdir(parents=True, exist_ok=True)
                (self._traces / f"rank_{self._rank}").write_bytes(nccl_flight_record())

    def _verdict(self) -> str:
        if self._answers is None:
            return f"The job's store does not answer: {self._named([0])} is frozen or cut off."
        if silent := [rank for rank in range(len(self._hosts)) if rank not in self._answers]:
            return f"There is no answer from {self._named(silent)}: frozen, killed or cut off."
        if busy := sorted(rank for rank, position in self._answers.items() if not position.waits):
            return f"It is held up by {self._named(busy)}, in {self._answers[busy[0]].place}."
        return "Every rank waits for another, so the network between them may be at fault."

    def _named(self, ranks: list[int]) -> str:
        more = f" and {len(ranks) - _NAMED} more" if len(ranks) > _NAMED else ""
        return ", ".join(f"rank {rank} on {self._hosts[rank]}" for rank in ranks[:_NAMED]) + more
