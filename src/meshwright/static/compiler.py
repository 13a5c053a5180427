"""Local graphs as Python functions: compiled by Inductor, or run operation by operation."""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from meshwright._torch import inductor_compile
from meshwright.ir.call import VIEWS, tensors_in
from meshwright.ir.kernels import layer_norm_backward
from meshwright.ir.local_function import LOCAL_MAP, apply
from meshwright.ir.node import Value, structure
from meshwright.program.program import LocalGraph

Function = Callable[..., Sequence[Tensor]]
_WORTH_COMPILING = 4096
"""Elements. A graph that writes fewer takes longer to compile than it could ever save."""


class Compiler:
    """Each distinct graph is compiled once. Inductor keeps the code on disk between runs."""

    def __init__(self, device: torch.device, compile: bool) -> None:
        self._device, self._compile = device, compile
        self._functions: dict[Hashable, Function] = {}
        self.compilations = 0

    def function(self, graph: LocalGraph) -> Function:
        if any(node.call.op == LOCAL_MAP for node in graph.nodes):
            return self._module(graph).forward  # the user's code runs as it is
        order = {v: i for i, v in enumerate(v for node in graph.nodes for v in node.outputs)}
        types = tuple(value.type for value in graph.inputs)
        key = (types, structure(graph.nodes, graph.inputs), tuple(map(order.get, graph.outputs)))
        if key not in self._functions:
            compiled = self._compile and _is_worth_compiling(graph)
            self._functions[key] = (
                self._specialising(graph) if compiled else self._module(graph).forward
            )
        return self._functions[key]

    def _specialising(self, graph: LocalGraph) -> Function:
        """Compiled code is for one set of strides, which the first call shows."""
        versions: dict[Hashable, Function] = {}

        def call(*tensors: Tensor) -> Sequence[Tensor]:
            # Inductor's CPU code assumes that its inputs are aligned.
            tensors = tuple(t.clone() if t.data_ptr() % 16 else t for t in tensors)
            strides = tuple(tensor.stride() for tensor in tensors)
            if strides not in versions:
                self.compilations += 1
                examples = [_like(tensor) for tensor in tensors]
                versions[strides] = inductor_compile(self._module(graph), examples, {})
            return versions[strides](*tensors)

        return call

    def _module(self, graph: LocalGraph) -> fx.GraphModule:
        code = fx.Graph()
        names: dict[Value, Any] = {v: code.placeholder(f"x{i}") for i, v in enumerate(graph.inputs)}
        for node in graph.nodes:
            args, kwargs = node.call.bind([names[value] for value in node.inputs], self._device)
            target = node.call.target
            if node.call.op == LOCAL_MAP:
                target, args = _bound(target, args[0]), args[1:]
            result = code.call_function(target, args, kwargs)
            if _gives_one_tensor(node.call.target, len(node.outputs)):
                names[node.outputs[0]] = result
                continue
            results = code.call_function(tensors_in, (result,))
            for index, value in enumerate(node.outputs):
                names[value] = code.call_function(operator.getitem, (results, index))
        code.output(tuple(names[value] for value in graph.outputs))
        return fx.GraphModule({}, code)


def _bound(function: Callable[..., Any], first: object) -> Callable[..., Any]:
    def local_map(*tensors: Tensor) -> Any:
        return function(first, *tensors)

    return local_map


def _gives_one_tensor(target: Any, outputs: int) -> bool:
    schema = getattr(target, "_schema", None)
    if schema is None:
        return outputs == 1 and target not in (layer_norm_backward, apply)
    return [str(result.type) for result in schema.returns] == ["Tensor"]


def _like(tensor: Tensor) -> Tensor:
    """Inductor must not see which inputs are views of one buffer, or where in it they lie."""
    return torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    )


def _is_worth_compiling(graph: LocalGraph) -> bool:
    """There must be something to fuse: two operations that are not views or matrix products."""
    work = [node for node in graph.nodes if node.call.op not in VIEWS]
    fusible = [node for node in work if node.call.name not in ("mm", "bmm", "take")]
    touched = (value.type.numel for node in fusible for value in (*node.inputs, *node.outputs))
    return len(fusible) > 1 and max(touched) >= _WORTH_COMPILING
