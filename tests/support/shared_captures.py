"""One capture for all the ranks of a simulation, where each would make the same one."""

import threading
from collections import Counter
from contextlib import contextmanager
from unittest import mock


class _Captures:
    """A rank's n-th capture for some inputs is the n-th that any rank has made for them."""

    def __init__(self):
        self._found, self._counts = {}, Counter()

    def clear(self):
        self._found.clear()
        self._counts.clear()

    def get(self, inputs, make, is_shareable):
        rank = threading.current_thread()
        if rank is threading.main_thread():
            return make()
        self._counts[rank, inputs] += 1
        key = inputs, self._counts[rank, inputs]
        if key in self._found:
            return self._found[key]
        made = make()
        if is_shareable(made):
            self._found[key] = made
        return made


@contextmanager
def between_simulated_ranks():
    """Ranks whose models differ then go unnoticed, so tests of those are marked `own_captures`."""
    from meshwright.api import initialiser, planning
    from meshwright.ir.local_function import LOCAL_MAP
    from meshwright.static import simulator

    captures = _Captures()
    of_call, of_initialiser, network = planning._capture, initialiser._captured, simulator._Network

    def is_detached(made):
        """Effects, and the functions of `local_map`, refer to one rank's own objects."""
        captured, _ = made
        return not captured.effects and all(n.call.op != LOCAL_MAP for n in captured.graph.nodes)

    def capture_call(task, call, nesting):
        def make():
            return of_call(task, call, trees := []), trees

        inputs = call.outline(), repr(task.specs(call)), task.model.training
        captured, trees = captures.get(inputs, make, is_detached)
        nesting += trees
        return captured

    def capture_initialiser(task):
        return captures.get(repr(task.shapes), lambda: of_initialiser(task), lambda graph: True)

    def new_network(*arguments):
        captures.clear()
        return network(*arguments)

    with (
        mock.patch.object(planning, "_capture", capture_call),
        mock.patch.object(initialiser, "_captured", capture_initialiser),
        mock.patch.object(simulator, "_Network", new_network),
    ):
        yield
