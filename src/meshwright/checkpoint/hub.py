"""Downloads from the Hugging Face hub once for each host, and not once for each rank."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from meshwright.comm.transport import Transport

T = TypeVar("T")


def once_a_host(load: Callable[[], T], uses_hub: bool, transport: Transport) -> T:
    """Every rank calls `load`, which does not communicate. If one fails, all raise.

    Rank 0 goes first, and fills its cache. Then comes the first rank of each other host, which may
    share that cache or not. The rest follow offline, and read what their host has fetched.
    """
    if not transport.largest(uses_hub)[0]:
        with transport.failing_together():
            return load()
    from huggingface_hub import constants

    caches = transport.gather_object((socket.gethostname(), constants.HF_HUB_CACHE))
    firsts = transport.broadcast_object(
        {*{cache: r for r, cache in reversed([*enumerate(caches)])}.values()}
    )
    own, results = (transport.rank > 0) + (transport.rank not in firsts), []
    for turn in range(3):
        with transport.failing_together():
            if turn == own:
                with _offline(transport.rank not in firsts):
                    results.append(load())
    return results[0]


@contextmanager
def _offline(wanted: bool) -> Iterator[None]:
    """The hub's client, transformers and diffusers all ask this one switch."""
    from huggingface_hub import constants

    before = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = before or wanted
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before
