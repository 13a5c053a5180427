"""The processes of a CPU job that share a Linux host exchange tensors without the network.

A rank moves data when it begins an exchange or waits for one. So that no peer waits for a rank
that is busy or blocked elsewhere, a thread looks in on what is unfinished.
"""

import os
import secrets
import select
import socket
import struct
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from torch import Tensor

from meshwright import _torch
from meshwright.backends.cpu.ring_buffer import RING_BYTES, Link, Parcel
from meshwright.comm.transport import Collective, Transport, Wait
from meshwright.layout.pieces import FOLDS

Channel = tuple[int, bool]
"""A peer, and whether it is for all-reduces. As in gloo, those may overtake sends."""

_LOOK_IN_SECONDS = 0.02
_QUIET_MILLISECONDS = 1
_GREETING = struct.Struct("16sq?")


class SharedMemory:
    """This rank's links to others on its host.

    Attributes:
        sent: How many tensors have been sent, and their bytes.
    """

    def __init__(self, rank: int, links: Mapping[Channel, Link], seconds: float) -> None:
        self._rank, self._links, self._seconds = rank, links, seconds
        self._lock, self._unfinished = threading.Lock(), threading.Event()
        self.sent = (0, 0)
        if links:
            threading.Thread(target=self._look_in, daemon=True).start()

    @property
    def own_bytes(self) -> int:
        """This rank's half of the shared memory."""
        return len(self._links) * RING_BYTES

    def __contains__(self, rank: int) -> bool:
        return (rank, False) in self._links

    def close(self) -> None:
        """Drop what is unfinished, and free the memory and the thread."""
        with self._lock:
            for link in self._links.values():
                link.connection.close()
            self._links = {}
            self._unfinished.set()

    def partner(self, collective: Collective) -> int | None:
        """The other rank, for a reduction between two neighbours."""
        others = [rank for rank in collective.to if rank != self._rank]
        return others[0] if collective.reduces and len(others) == 1 and others[0] in self else None

    def reduce(self, collective: Collective, tensors: Sequence[Tensor], total: Tensor) -> Wait:
        """With its `partner`. `total` may be this rank's own term."""
        peer, terms = self.partner(collective), collective.outgoing(tensors)
        assert peer is not None
        link, sent = self._links[peer, collective.kind == "all_reduce"], Parcel(terms[peer])
        behind = sent if sent.tensor.data_ptr() == total.data_ptr() else None
        folded = Parcel(total, terms[self._rank], FOLDS[collective.reduction], behind)
        return self._begin([(link, sent)], [(link, folded)], [total])

    def exchange(self, outgoing: Mapping[int, Tensor], arriving: Mapping[int, Tensor]) -> Wait:
        """The part that concerns neighbours."""
        sends, receives = (
            [(self._links[peer, False], Parcel(t)) for peer, t in side.items() if peer in self]
            for side in (outgoing, arriving)
        )
        return self._begin(sends, receives, []) if sends or receives else list

    def _begin(
        self,
        sends: Sequence[tuple[Link, Parcel]],
        receives: Sequence[tuple[Link, Parcel]],
        results: list[Tensor],
    ) -> Wait:
        with self._lock, _torch.on_plain_tensors():
            for link, parcel in (pair for pair in sends if pair[1].left):
                link.sends.append(parcel)
                self.sent = (self.sent[0] + 1, self.sent[1] + parcel.left)
            for link, parcel in (pair for pair in receives if pair[1].left):
                link.receives.append(parcel)
            self._advance()
            self._unfinished.set()

        def wait() -> list[Tensor]:
            with self._lock, _torch.on_plain_tensors():
                for link, parcel in (*sends, *receives):
                    self._finish(link, parcel)
            return results

        return wait

    def _busy(self) -> list[Link]:
        return [link for link in self._links.values() if link.sends or link.receives]

    def _advance(self) -> bool:
        return sum(link.advance() for link in self._busy()) > 0

    def _hears_within(self, milliseconds: float) -> bool:
        watched = select.poll()
        for link in (link for link in self._busy() if not link.is_closed):
            watched.register(link.connection, select.POLLIN)
        return bool(watched.poll(milliseconds))

    def _finish(self, link: Link, parcel: Parcel) -> None:
        deadline = time.monotonic() + self._seconds
        while parcel.left:
            if self._advance():
                continue
            if link.is_closed:
                raise RuntimeError(f"the connection to rank {link.peer} is closed: it has ended.")
            if time.monotonic() > deadline:
                raise RuntimeError(f"rank {link.peer} has not answered for {self._seconds:g} s.")
            self._hears_within(1000)

    def _look_in(self) -> None:
        while self._links and self._unfinished.wait():
            time.sleep(_LOOK_IN_SECONDS)
            # Whoever waits for the exchange meets the same error.
            with self._lock, _torch.on_plain_tensors(), suppress(RuntimeError):
                while self._advance() and self._busy() and self._hears_within(_QUIET_MILLISECONDS):
                    pass
                if not self._busy():
                    self._unfinished.clear()


def find_links(transport: Transport) -> dict[Channel, Link]:
    """Every rank calls this. A pair that cannot be joined, for whatever reason, has no link.

    The sockets have no files, and belong to the network namespace. Only the job knows their keys.
    """
    rank, listener, key = transport.rank, None, secrets.token_bytes(16)
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        with suppress(OSError):
            name = f"\0meshwright {secrets.token_hex(16)}"
            listener = socket.create_server(name, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
    door = listener.getsockname() if listener else b""
    doors = transport.all_gather_object((socket.gethostname(), door, key))
    links: dict[Channel, Link] = {}
    for peer, (host, address, their_key) in enumerate(doors[:rank]):
        for reduces in (False, True) if listener and address and host == doors[rank][0] else ():
            with suppress(OSError):
                greeting = _GREETING.pack(their_key, rank, reduces)
                links[peer, reduces] = _call(rank, peer, address, greeting)
    transport.all_gather_object(None)  # by now every call is in its listener's queue
    if listener is not None:
        with listener, suppress(OSError):
            listener.setblocking(False)
            while True:
                links |= _answer(rank, listener.accept()[0], key)
    made = transport.all_gather_object(set(links))
    return {
        (peer, reduces): link
        for (peer, reduces), link in links.items()
        if all((peer, kind) in links and (rank, kind) in made[peer] for kind in (False, True))
    }


def _call(rank: int, peer: int, address: bytes, greeting: bytes) -> Link:
    connection = socket.socket(socket.AF_UNIX)
    connection.setblocking(False)
    with open(os.memfd_create("meshwright"), "wb") as memory:
        try:
            memory.truncate(2 * RING_BYTES)
            connection.connect(address)
            socket.send_fds(connection, [greeting], [memory.fileno()])
            return Link(rank, peer, connection, memory.fileno())
        except OSError:
            connection.close()
            raise


def _answer(rank: int, connection: socket.socket, key: bytes) -> dict[Channel, Link]:
    connection.setblocking(False)
    files: list[int] = []
    try:
        with suppress(OSError, struct.error):
            greeting, files, *_ = socket.recv_fds(connection, _GREETING.size, 1)
            given, peer, reduces = _GREETING.unpack(greeting)
            if secrets.compare_digest(given, key) and files:
                return {(peer, reduces): Link(rank, peer, connection, files[0])}
        connection.close()
        return {}
    finally:
        for file in files:
            os.close(file)
