"""Compiling for changing shapes, with no step that waits for the compiler.

A Program's local graphs run operation by operation until code for their form has arrived from
`compile_worker`. That code takes symbolic sizes, so it also serves the shapes still to come.

Compiled code rounds otherwise. Ranks that compute the same values must get the same bits, or their
copies of a weight drift apart. So all ranks change over in the same call, and a block is compiled
on all of them or on none.
"""

import os
import pickle
import subprocess
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.comm.transport import Transport
from meshwright.errors import warn
from meshwright.program.program import Compute, LocalGraph, Program
from meshwright.runtime.compile_worker import Job, Order, order_of, strides_in
from meshwright.runtime.inductor import Function, interpreted, is_worth_compiling
from meshwright.runtime.symbolic_sizes import Formulas, Numbers, form_and_numbers

_FORMS_KEPT, _SAMPLES_KEPT, _MOST_VERSIONS = 512, 8, 8
_WORKER = "from meshwright.runtime.compile_worker import main; main()"


class _Version(NamedTuple):
    formulas: Formulas
    orders: Sequence[Order]
    conditions: str
    code: Function

    def bound(self, graph: LocalGraph, numbers: Numbers) -> Function | None:
        """The function for a graph, if this code is right for its numbers."""
        free = [numbers[position] for position in self.formulas.free]
        sizes = [number for number in free if type(number) is int]
        if self.formulas.numbers(free) != numbers or not _torch.holds(self.conditions, sizes):
            return None
        free = [
            n if type(n) is int else torch.tensor(n, dtype=torch.float64, device="cpu")
            for n in free
        ]
        strides = [strides_in(order, v.shape) for order, v in zip(self.orders, graph.inputs)]
        return lambda *tensors: self.code(*free, *map(_laid_out, tensors, strides))


def _laid_out(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """Compiled code is for one order of the dimensions, and for aligned memory."""
    is_aligned, own = not tensor.data_ptr() % 16, tensor.stride()
    if own == strides and is_aligned:
        return tensor
    if is_aligned and all(a == b or n == 1 for a, b, n in zip(own, strides, tensor.shape)):
        return tensor.as_strided(tensor.shape, strides)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


@dataclass
class _Form:
    """`attempts` counts the compilations, and `runs` the calls that had to do without."""

    samples: dict[Numbers, None] = field(default_factory=dict)
    versions: list[_Version] = field(default_factory=list)
    attempts: int = 0
    runs: int = 0


class BackgroundCompiler:
    """Every rank makes the same calls of it.

    Attributes:
        generation: It goes up, on all ranks at once, when new code has arrived on some.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport, self.generation, self.kernel = transport, 0, "aten"
        self._forms: dict[Hashable, _Form] = {}
        self._wanted: dict[Hashable, tuple[LocalGraph, Numbers, list[Order]]] = {}
        self._jobs: list[tuple[_Form, Job]] = []
        self._worker: subprocess.Popen[bytes] | None = None

    def _form(self, key: Hashable) -> _Form:
        self._forms[key] = form = self._forms.pop(key, None) or _Form()
        if len(self._forms) > _FORMS_KEPT:
            del self._forms[next(iter(self._forms))]
        return form

    def sample(self, graph: LocalGraph) -> tuple[Hashable, Numbers]:
        """Note a graph's sizes. Gives its form's key and its numbers."""
        key, numbers = form_and_numbers(graph)
        samples = self._form(key).samples
        samples[numbers] = None
        if len(samples) > _SAMPLES_KEPT:
            del samples[list(samples)[_SAMPLES_KEPT // 2]]  # the first ones keep what has varied
        return key, numbers

    def functions(self, program: Program, blocks: Sequence[str]) -> dict[Compute, Function]:
        """The best that all ranks have for now. `blocks` has the blocks of the whole graph."""
        plain = {graph: self._interpreted(graph) for graph in program.graphs()}
        best, lacking = dict(plain), set()
        for graph in (g for g in plain if is_worth_compiling(g) and _is_portable(g) and not g.rows):
            key, numbers = self.sample(graph)
            found = (version.bound(graph, numbers) for version in self._form(key).versions)
            if compiled := next(filter(None, found), None):
                best[graph] = compiled
            else:
                lacking.add(graph)
                plain[graph] = self._asking(plain[graph], graph, key, numbers)
        block_of = {each: _block_of(each.block) for each in program.computes()}
        own = {block for each, block in block_of.items() if each.graph in lacking}
        is_plain = dict(zip(blocks, self._transport.largest(*(block in own for block in blocks))))
        return {e: (plain if is_plain[block] else best)[e.graph] for e, block in block_of.items()}

    def _interpreted(self, graph: LocalGraph) -> Function:
        function = interpreted(graph, self._transport.device)
        return lambda *tensors: function(self.kernel, *tensors)

    def _asking(
        self, function: Function, graph: LocalGraph, key: Hashable, numbers: Numbers
    ) -> Function:
        """Only a call shows how the inputs lie in memory."""

        def call(*tensors: Tensor) -> Sequence[Tensor]:
            if key not in self._wanted:
                self._wanted[key] = graph, numbers, list(map(order_of, tensors))
            return function(*tensors)

        return call

    def begin_call(self) -> Callable[[], None]:
        """Gives what to call after the passes. That takes new code in, and asks for more."""
        is_busy = self._worker is not None and self._worker.poll() is None
        answer = self._transport.start_largest(is_busy, bool(self._jobs))

        def end() -> None:
            some_are_busy, some_have_code = answer()
            if some_have_code and not some_are_busy:
                self._take_in()
            elif not some_have_code:
                self._ask()
            self._wanted.clear()

        return end

    def _ask(self) -> None:
        """For the forms that have come up in two calls. Others may never come again."""
        wanted = [(self._form(key), *rest) for key, rest in self._wanted.items()]
        for form, *_ in wanted:
            form.runs += 1
        wanted = [each for each in wanted if each[0].runs > 1 and each[0].attempts < _MOST_VERSIONS]
        try:
            if wanted:
                self._start(wanted)
        except Exception as error:  # The host may lack the memory for a process, or disk space.
            self._jobs = []
            for form, *_ in wanted:
                _give_up(form, error)

    def _start(self, wanted: Sequence[tuple[_Form, LocalGraph, Numbers, list[Order]]]) -> None:
        self._folder = TemporaryDirectory(prefix="meshwright-", ignore_cleanup_errors=True)
        for number, (form, graph, numbers, orders) in enumerate(wanted):
            form.attempts += 1
            formulas = Formulas.fitted([*form.samples, numbers])
            path = Path(self._folder.name, str(number))
            self._jobs.append((form, Job(graph, formulas, orders, self.kernel, path)))
        settings = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
        with TemporaryFile() as jobs:
            pickle.dump(([job for _, job in self._jobs], self._transport.device, *settings), jobs)
            jobs.seek(0)
            self._worker = subprocess.Popen(
                [sys.executable, "-c", _WORKER],
                stdin=jobs,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        self._stop = weakref.finalize(self, _stop, self._worker, self._folder)

    def _take_in(self) -> None:
        self.generation += 1
        for form, job in self._jobs:
            try:
                if not job.conditions.exists():
                    raise RuntimeError(job.error.read_text() if job.error.exists() else "it ended")
                code = _torch.load_compiled(job.path)
            except Exception as error:
                _give_up(form, error)
            else:
                version = _Version(job.formulas, job.orders, job.conditions.read_text(), code)
                form.versions.insert(0, version)
        if self._jobs:
            self._stop()
        self._jobs, self._worker = [], None


def _give_up(form: _Form, error: Exception) -> None:
    """Nothing may end the training on one rank alone."""
    form.attempts = _MOST_VERSIONS
    warn(f"a part of the step stays uncompiled, since the compiler failed: {error}")


def _stop(worker: "subprocess.Popen[bytes]", folder: TemporaryDirectory[str]) -> None:
    worker.kill()
    worker.wait()
    folder.cleanup()


def _block_of(name: str) -> str:
    """A `Compute` is named after its phase and its block."""
    return name.removeprefix("weight ").partition(" ")[2]


def _is_portable(graph: LocalGraph) -> bool:
    """Another process does not know the operations that the user's script has defined."""
    return all(node.call.op.startswith(("aten.", "mw.", "meshwright.")) for node in graph.nodes)
