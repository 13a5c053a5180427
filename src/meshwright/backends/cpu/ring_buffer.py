"""A stream of tensors between two processes of one host, through shared memory.

Each direction is a ring of slots. A sender fills a slot and says so over a socket, and the
receiver answers when it has emptied it. The socket also orders their memory, and shows a death.
"""

import ctypes
import mmap
import socket
import struct
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

_SLOT_BYTES = 1 << 19
_SLOTS = 4
RING_BYTES = _SLOTS * _SLOT_BYTES
_NOTICE = struct.Struct("q")
"""The bytes of a tensor from this slot on, or 0 for "I have emptied a slot"."""
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)

Fold = Callable[..., Tensor]


@dataclass(eq=False)
class Parcel:
    """A contiguous tensor that is being sent or filled. It is let go of at the end.

    Attributes:
        own: This rank's term. `fold` combines it with what arrives, the lower rank's first. Both
            may be of a narrower type than `tensor`.
        size: The bytes that travel.
        behind: Is being sent from the same memory, so it must not be overtaken.
    """

    tensor: Tensor
    own: Tensor | None = None
    fold: Fold = torch.add
    behind: "Parcel | None" = None
    moved: int = 0

    def __post_init__(self) -> None:
        assert self.tensor.is_contiguous() and self.tensor.is_cpu
        self.size = (self.tensor if self.own is None else self.own).nbytes

    @property
    def left(self) -> int:
        return self.size - self.moved


class Link:
    """Tensors arrive in the order in which they were sent. Nothing here blocks."""

    def __init__(self, rank: int, peer: int, connection: socket.socket, memory: int) -> None:
        """`memory` is the descriptor of a file of two rings."""
        self.peer, self.connection, self._is_lower = peer, connection, rank < peer
        connection.setblocking(False)
        shared = mmap.mmap(memory, 2 * RING_BYTES)
        rings = torch.frombuffer(shared, dtype=torch.uint8).view(2, _SLOTS, _SLOT_BYTES)
        self._outgoing, self._incoming = (
            rings[int(i)].unbind() for i in (rank < peer, rank > peer)
        )
        self.sends: deque[Parcel] = deque()
        self.receives: deque[Parcel] = deque()
        self.is_closed = False
        self._filled = self._emptied = self._answered = 0
        self._arrived: deque[int] = deque()
        self._unread = b""

    def advance(self) -> bool:
        """Move all that can be moved now. Says whether there was anything."""
        before = self._filled + self._emptied
        while True:
            self._listen()
            if not self._fill() | self._empty():
                return self._filled + self._emptied > before

    def _listen(self) -> None:
        try:
            heard = self.connection.recv(4096)
        except BlockingIOError:
            return
        except ConnectionError:
            heard = b""
        self.is_closed, self._unread = not heard, self._unread + heard
        whole = len(self._unread) // _NOTICE.size * _NOTICE.size
        for (size,) in _NOTICE.iter_unpack(self._unread[:whole]):
            if size:
                self._arrived.append(size)
            else:
                self._answered += 1
        self._unread = self._unread[whole:]

    def _tell(self, size: int) -> None:
        with suppress(ConnectionError):  # `_listen` finds it
            self.connection.send(_NOTICE.pack(size), _NO_SIGNAL)

    def _fill(self) -> bool:
        if not self.sends or self._filled - self._answered == _SLOTS:
            return False
        parcel, slot = self.sends[0], self._outgoing[self._filled % _SLOTS]
        size = min(parcel.left, _SLOT_BYTES)
        ctypes.memmove(slot.data_ptr(), parcel.tensor.data_ptr() + parcel.moved, size)
        self._tell(parcel.left)
        self._filled += 1
        _note(self.sends, size)
        return True

    def _empty(self) -> bool:
        if not self.receives or not self._arrived:
            return False
        parcel, slot = self.receives[0], self._incoming[self._emptied % _SLOTS]
        size = min(parcel.left, _SLOT_BYTES)
        if self._arrived[0] != parcel.left:
            raise RuntimeError(
                f"rank {self.peer} sent {self._arrived[0]} bytes where {parcel.left} were "
                "expected. Make the same calls on every rank, in the same order."
            )
        if parcel.behind is not None and parcel.behind.moved < parcel.moved + size:
            return False
        if parcel.own is None:
            ctypes.memmove(parcel.tensor.data_ptr() + parcel.moved, slot.data_ptr(), size)
        else:
            width = parcel.own.itemsize
            part = slice(parcel.moved // width, (parcel.moved + size) // width)
            terms = parcel.own.view(-1)[part], slot[:size].view(parcel.own.dtype)
            first, second = terms if self._is_lower else terms[::-1]
            total = parcel.tensor.view(-1)[part]
            if total.dtype != first.dtype:
                first = total.copy_(first)
            parcel.fold(first, second, out=total)
        self._arrived.popleft()
        self._tell(0)
        self._emptied += 1
        _note(self.receives, size)
        return True


def _note(queue: deque[Parcel], size: int) -> None:
    queue[0].moved += size
    if not queue[0].left:
        done = queue.popleft()
        done.tensor, done.own = done.tensor.new_empty(0), None
