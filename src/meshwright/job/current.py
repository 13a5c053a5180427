"""The job that the user's script runs in: the real one, or that of `meshwright.simulate`."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from meshwright.comm.transport import Transport
from meshwright.job.process_transport import job_size, join_job

_simulated: ContextVar[Transport | None] = ContextVar("simulated rank", default=None)


def current_transport() -> Transport:
    """This rank's transport. The first call under a launcher starts the process group."""
    return _simulated.get() or join_job()


def current_size() -> int:
    """The number of ranks, known before any of them is contacted."""
    simulated = _simulated.get()
    return job_size() if simulated is None else simulated.world_size


@contextmanager
def as_rank(transport: Transport) -> Iterator[None]:
    """Inside, the meshes that this thread makes belong to the job of `transport`."""
    token = _simulated.set(transport)
    try:
        yield
    finally:
        _simulated.reset(token)
