"""Local graphs as Python functions: compiled by Inductor, or run operation by operation."""

import operator
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from meshwright._torch import (
    FakeTensorMode,
    compile_for_symbols,
    has_cpp_compiler,
    holds,
    inductor_compile,
)
from meshwright.backends.registry import backend_of
from meshwright.errors import MeshwrightError
from meshwright.ir.call import VIEWS, tensors_in
from meshwright.ir.kernels import layer_norm_backward
from meshwright.ir.local_function import LOCAL_MAP
from meshwright.ir.node import Node, Value
from meshwright.program.program import Compute, LocalGraph, Program

Function = Callable[..., Sequence[Tensor]]
Strides = tuple[int, ...] | None
"""None for those of a contiguous tensor."""
_NEVER_FUSED = ("mm", "bmm", "take", "grouped_mm", "grouped_outer", "sort_by_expert")


class Compiler:
    """Each distinct graph is compiled once. Inductor keeps the code on disk between runs."""

    def __init__(self, device: torch.device, compile: bool) -> None:
        self._device, self.compiles = device, compile
        self._versions: dict[Hashable, dict[Hashable, Function]] = defaultdict(dict)
        self._results: dict[Hashable, list[Strides]] = {}
        self._for_any_rows: dict[Hashable, tuple[Function, str]] = {}
        self.compilations = 0
        self.kernel = "aten"

    def function(self, graph: LocalGraph) -> Function:
        if not self.compiles or not is_worth_compiling(graph):
            interpret = interpreted(graph, self._device)
            return lambda *tensors: interpret(self.kernel, *tensors)
        if graph.rows:
            return self._on_routed_rows(graph)
        versions: dict[Hashable, Function] = {}

        def call(*tensors: Tensor) -> Sequence[Tensor]:
            # Inductor's CPU code assumes that its inputs are aligned.
            tensors = tuple(t.clone() if t.data_ptr() % 16 else t for t in tensors)
            strides = (self.kernel, *(tensor.stride() for tensor in tensors))
            if strides not in versions:
                versions[strides] = self._version(graph, list(map(_strides_of, tensors)))
            return versions[strides](*tensors)

        return call

    def _on_routed_rows(self, graph: LocalGraph) -> Function:
        """The numbers of rows are symbols, so this code also serves batches of other shapes."""
        interpret, firsts = interpreted(graph, self._device), _first_of_each_kind(graph)
        symbolic = cache(lambda kernel: self._symbolic(graph))

        def call(*tensors: Tensor) -> Sequence[Tensor]:
            (code, conditions), rows = symbolic(self.kernel), [len(tensors[at]) for at in firsts]
            if min(rows) < 2 or not holds(conditions, rows):
                return interpret(self.kernel, *tensors)
            dense = (t.clone() if t.data_ptr() % 16 else t for t in map(Tensor.contiguous, tensors))
            return code(*rows, *dense)

        return call

    def _symbolic(self, graph: LocalGraph) -> tuple[Function, str]:
        def shapes(rows: Sequence[Any]) -> list[tuple[Any, ...]]:
            pairs = zip(graph.inputs, graph.rows)
            return [v.shape if n is None else (rows[n], *v.shape[1:]) for v, n in pairs]

        def inputs(rows: Sequence[Any]) -> list[Tensor]:
            pairs = zip(shapes(rows), graph.inputs)
            return [torch.empty(s, dtype=v.type.dtype, device=self._device) for s, v in pairs]

        hints = [max(graph.inputs[at].shape[0], 2) for at in _first_of_each_kind(graph)]
        calls = [(node.call.op, node.call.args, node.call.kwargs) for node in graph.nodes]
        types, wiring, *ends = graph.key
        form = shapes([-1] * len(hints)), [t.dtype for t in types], [reads for _, reads in wiring]
        if (key := repr((self.kernel, form, calls, ends))) not in self._for_any_rows:
            self.compilations += 1
            module, options = self._module(graph), backend_of(self._device.type).inductor_options
            with _advice_on_failure():
                self._for_any_rows[key] = compile_for_symbols(
                    lambda *args: module(*args[len(hints) :]), hints, inputs, dict(options)
                )
        return self._for_any_rows[key]

    def functions(self, program: Program) -> dict[Compute, Function]:
        by_graph = {graph: self.function(graph) for graph in program.graphs()}
        return {compute: by_graph[compute.graph] for compute in program.computes()}

    def prepare(self, graph: LocalGraph, strides: Sequence[Strides]) -> list[Strides]:
        """Compile a graph for inputs with these strides. Gives those of its results."""
        if graph.rows and is_worth_compiling(graph):
            self._symbolic(graph)
        if graph.rows or _runs_as_it_is(graph):
            return [None] * len(graph.outputs)
        key = (graph, self.kernel, *strides)
        if key not in self._results:
            if is_worth_compiling(graph):
                self._version(graph, strides)
            with FakeTensorMode():
                results = self._module(graph)(*self._blank_inputs(graph, strides))
            self._results[key] = list(map(_strides_of, results))
        return self._results[key]

    def _version(self, graph: LocalGraph, strides: Sequence[Strides]) -> Function:
        """Compiled code is for one set of strides."""
        versions, key = self._versions[graph.key], (self.kernel, *strides)
        if key not in versions:
            self.compilations += 1
            options = dict(backend_of(self._device.type).inductor_options)
            module, inputs = self._module(graph), self._blank_inputs(graph, strides)
            with _advice_on_failure():
                versions[key] = inductor_compile(module, inputs, options)
        return versions[key]

    def _blank_inputs(self, graph: LocalGraph, strides: Sequence[Strides]) -> list[Tensor]:
        """Inductor must not see which inputs are views of one buffer, or where in it they lie."""
        types, devices = (value.type for value in graph.inputs), graph.devices(self._device)
        return [
            torch.empty(shape, dtype=dtype, device=device)
            if own is None
            else torch.empty_strided(shape, own, dtype=dtype, device=device)
            for (shape, dtype), own, device in zip(types, strides, devices)
        ]

    def _module(self, graph: LocalGraph) -> fx.GraphModule:
        code = fx.Graph()
        names: dict[Value, Any] = {v: code.placeholder(f"x{i}") for i, v in enumerate(graph.inputs)}
        for node in graph.nodes:
            args, kwargs = node.call.bind([names[value] for value in node.inputs], self._device)
            result = code.call_function(node.call.target_with(self.kernel), args, kwargs)
            if _gives_one_tensor(node.call.target, len(node.outputs)):
                names[node.outputs[0]] = result
                continue
            results = code.call_function(tensors_in, (result,))
            for index, value in enumerate(node.outputs):
                names[value] = code.call_function(operator.getitem, (results, index))
        code.output(tuple(names[value] for value in graph.outputs))
        return fx.GraphModule({}, code)


@cache
def what_compiling_lacks(device_type: str) -> str:
    """What Inductor needs for this kind of device, and this host does not have; or ""."""
    if not has_cpp_compiler():
        return "a C++ compiler, such as g++"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers (python3-dev)"
    return backend_of(device_type).lacks_for_compiling()


def _first_of_each_kind(graph: LocalGraph) -> list[int]:
    return [graph.rows.index(kind) for kind in range(len({*graph.rows} - {None}))]


@contextmanager
def _advice_on_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise MeshwrightError(
            f"Inductor cannot compile a local graph: {cause}. It needs a C++ compiler, and Triton "
            "on a GPU. To run without it, give Strategy(compile=False) or --no-compile."
        ) from error


def interpreted(graph: LocalGraph, device: torch.device) -> Function:
    last_use = {value: node for node in graph.nodes for value in (*node.outputs, *node.inputs)}
    frees: dict[Node, list[Value]] = {node: [] for node in graph.nodes}
    for value in last_use.keys() - {*graph.outputs}:
        frees[last_use[value]].append(value)

    def call(kernel: str, *tensors: Tensor) -> Sequence[Tensor]:
        known = dict(zip(graph.inputs, tensors))
        for node, freed in frees.items():
            results = node.call.evaluate([known[v] for v in node.inputs], device, kernel)
            known.update(zip(node.outputs, results))
            del results
            for value in freed:
                del known[value]
        return [known[value] for value in graph.outputs]

    return call


def _gives_one_tensor(target: Any, outputs: int) -> bool:
    schema = getattr(target, "_schema", None)
    if schema is None:
        return outputs == 1 and target is not layer_norm_backward
    return [str(result.type) for result in schema.returns] == ["Tensor"]


def _strides_of(tensor: Tensor) -> Strides:
    """That of a dimension of size 1 means nothing, so it gets a value that any layout allows."""
    if tensor.is_contiguous():
        return None
    span = max(size * stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1)
    return tuple(step if size > 1 else span for size, step in zip(tensor.shape, tensor.stride()))


def _runs_as_it_is(graph: LocalGraph) -> bool:
    """A loop's graphs of any size have nothing to fuse, and the user's own code is left alone."""
    return (graph.varies and not graph.rows) or any(
        node.call.op == LOCAL_MAP for node in graph.nodes
    )


def is_worth_compiling(graph: LocalGraph) -> bool:
    """There must be something to fuse: two operations, not just views, products or scalars."""
    if _runs_as_it_is(graph) or not graph.fusible:
        return False
    work = [node for node in graph.nodes if node.call.op not in VIEWS]
    fusible = [node for node in work if node.call.name not in _NEVER_FUSED]
    touched = (value.type.numel for node in fusible for value in (*node.inputs, *node.outputs))
    return len(fusible) > 1 and max(touched) > 1


def compile_ahead(program: Program, compiler: Compiler) -> None:
    """Compile a Program's graphs before its first step.

    Inside the step, the stages of a pipeline would compile one after another, and the compiler's
    own buffers would come on top of the activations. Compiled code is for one set of strides, so
    the Program is walked with strides in place of tensors.
    """
    strides: dict[int, Strides] = {}
    for instruction in dict.fromkeys(step.instruction for step in program.steps):
        if isinstance(instruction, Compute):
            # Weights, inputs and all that arrives from other ranks are contiguous.
            given = [strides.get(slot) for slot in instruction.reads]
            strides.update(zip(instruction.writes, compiler.prepare(instruction.graph, given)))
