"""One capture for all the ranks of a simulation, where each would make the same one."""

import threading
from contextlib import contextmanager
from unittest import mock


@contextmanager
def between_simulated_ranks():
    """The ranks follow each other's traces, as a later step follows an earlier one's.

    A number that differs between ranks then looks like one that changes, and the ranks' graphs
    have one order. So tests of those are marked `own_captures`.
    """
    from meshwright.api import planning
    from meshwright.api.state import initialization
    from meshwright.job import simulator

    shared = {}
    trace_call, of_initialiser, network = (
        planning.trace_call,
        initialization._captured,
        simulator._Network,
    )

    def is_simulated():
        return threading.current_thread() is not threading.main_thread()

    def trace_example(task, call, traces, on_start=None):
        if is_simulated() and on_start is None and not traces._paths:
            counts = shared.setdefault("runs", {})
            number = counts[threading.get_ident()] = counts.get(threading.get_ident(), 0) + 1
            first = shared.setdefault((number, repr(task.strategy), type(task.model)), traces)
            traces._starts = first._starts
        return trace_call(task, call, traces, on_start)

    def capture_initialiser(task):
        if not is_simulated():
            return of_initialiser(task)
        counts = shared.setdefault(repr(task.shapes), {})
        number = counts[threading.get_ident()] = counts.get(threading.get_ident(), 0) + 1
        if (key := (repr(task.shapes), number)) not in shared:
            shared[key] = of_initialiser(task)
        return shared[key]

    def new_network(*arguments):
        shared.clear()
        return network(*arguments)

    with (
        mock.patch.object(planning, "trace_call", trace_example),
        mock.patch.object(initialization, "_captured", capture_initialiser),
        mock.patch.object(simulator, "_Network", new_network),
    ):
        yield
